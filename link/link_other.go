//go:build !linux

package link

import (
	"errors"
	"runtime"

	"github.com/pureverbs/pureverbs/internal/fault"
)

var errNotLinux = fault.Explain(errors.ErrUnsupported,
	"Soft-RoCE is a Linux driver and this is %s: use Linux, or the in-process devices of package rdmatest", runtime.GOOS)

func add(_, _ string) error { return errNotLinux }
func remove(string) error   { return errNotLinux }
