//go:build !linux

package rendezvous

import "net"

// limitRetransmission has nothing to do on a system without real devices.
func limitRetransmission(*net.TCPConn) error { return nil }
