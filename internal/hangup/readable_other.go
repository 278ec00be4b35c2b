//go:build !linux

package hangup

import "net"

// whenReadable lets read wait by itself, where every device is in process.
func whenReadable(_ net.Conn, read func()) (stop func()) {
	go read()
	return func() {}
}
