package rendezvous

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

// limitRetransmission is needed because Linux sends no keep-alive probes while
// data is unacknowledged, and would go on resending that for a quarter of an hour.
func limitRetransmission(conn *net.TCPConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(SilenceLimit.Milliseconds()))
	})
	return errors.Join(controlErr, err)
}
