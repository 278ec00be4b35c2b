//go:build !linux

package guest

import (
	"errors"
	"io"
	"os"
	"syscall"
)

// These are never reached: checkHost refuses other systems than Linux.

func dieWithParent() *syscall.SysProcAttr { return nil }

func socketPair() (io.ReadWriteCloser, *os.File, error) { return nil, nil, errors.ErrUnsupported }
