package socket

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// seesAcks says whether querySendQueue works on this system.
const seesAcks = true

// querySendQueue returns the zero sendQueue for a closed socket. shut says that the socket was shut down for writing: the
// kernel then counts the FIN as a byte.
func querySendQueue(conn syscall.Conn, shut bool) (q sendQueue) {
	withDescriptor(conn, func(fd int) {
		_, err := unix.Getpeername(fd)
		q.ended = err != nil
		q.unacknowledged, _ = unix.IoctlGetInt(fd, unix.SIOCOUTQ) // which fails only for a listener
	})
	if shut && q.unacknowledged > 0 {
		q.unacknowledged--
	}
	return q
}

// shutDownWriting returns false if the connection has ended.
func shutDownWriting(conn syscall.Conn) (done bool) {
	withDescriptor(conn, func(fd int) { done = unix.Shutdown(fd, unix.SHUT_WR) == nil })
	return done
}

func withDescriptor(conn syscall.Conn, use func(fd int)) {
	raw, err := conn.SyscallConn()
	if err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) }) // it fails only once conn is closed
	}
}
