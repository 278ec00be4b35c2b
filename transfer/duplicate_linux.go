package transfer

import (
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// duplicate returns another descriptor for fd's file, and the function that closes it.
func duplicate(fd int) (own int, release func() error, err error) {
	own, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err == unix.EBADF {
		err = fault.Invalid("descriptor %d is not open", fd)
	}
	return own, func() error { return unix.Close(own) }, err
}
