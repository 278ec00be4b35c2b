// Package hangup tells when the peer of an idle TCP connection closes it, without a goroutine for each connection.
package hangup

import (
	"io"
	"net"
)

// Watch calls ended once the peer has closed conn in an orderly way. Nobody else may read conn, and stop must come before its Close.
// A reset does not count, since it may come from a firewall that forgets idle connections.
func Watch(conn net.Conn, ended func()) (stop func()) {
	return whenReadable(conn, func() {
		var b [1]byte
		if _, err := conn.Read(b[:]); err == io.EOF {
			ended()
		}
	})
}
