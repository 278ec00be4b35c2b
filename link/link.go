// Package link adds and deletes Soft-RoCE (rxe) devices, as `rdma link add` and `rdma link delete` do. Soft-RoCE is
// Linux's implementation of RDMA in software, and gives an RDMA device to an ordinary network interface. Choose
// this package to get a real kernel device on a machine without an RDMA card. For tests that need neither Linux nor
// privileges, use package rdmatest.
//
// Both operations need Linux and CAP_NET_ADMIN. Under [errors.Is], their errors match [fs.ErrPermission],
// [fs.ErrExist], [fs.ErrNotExist], [fs.ErrInvalid] or [syscall.EBUSY]. On other systems, and on kernels without the
// driver, they match [errors.ErrUnsupported].
package link

import (
	"fmt"
	"io/fs"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// Add creates an rxe device called name on the network interface netdev. The device lasts until it is deleted, the
// interface is removed, or the machine restarts.
//
// An interface can have only one rxe device, and must not be a VLAN. It should be in the initial network namespace,
// because Linux 6.12 and earlier route all rxe traffic there.
func Add(name, netdev string) error {
	err := checkName(name)
	if err == nil {
		err = add(name, netdev)
	}
	if err != nil {
		return fmt.Errorf("add rxe device %q on %q: %w", name, netdev, err)
	}
	return nil
}

// Delete removes the rxe device called name. It refuses any other kind of device.
//
// Linux 6.12 blocks a deletion until every process has closed the device. Not even SIGKILL ends that wait, and the
// kernel does not tell those processes. So on every kernel Delete refuses a device that is in use, with an error that matches
// [syscall.EBUSY] and names the processes. It blocks only if a process is opening the device at that very moment,
// or has the device's file open without a verbs context.
func Delete(name string) error {
	if err := remove(name); err != nil {
		return fmt.Errorf("delete rxe device %q: %w", name, err)
	}
	return nil
}

// checkName refuses what the kernel would truncate, rewrite or fail on without
// a reason, and what could not be told apart in a listing.
func checkName(name string) error {
	unfit := func(r rune) bool { return r == '/' || r == '%' || r == ' ' || !unicode.IsPrint(r) }
	switch {
	case name == "" || name == "." || name == "..":
		return fault.Explain(fs.ErrInvalid, "that is not a device name: choose one such as rxe0")
	case len(name) >= abi.DeviceNameMax:
		return fault.Explain(fs.ErrInvalid, "the name has %d bytes: shorten it to %d", len(name), abi.DeviceNameMax-1)
	case strings.ContainsFunc(name, unfit) || !utf8.ValidString(name):
		return fault.Explain(fs.ErrInvalid, "a name cannot hold '/', '%%', spaces or unprintable characters: choose one such as rxe0")
	}
	return nil
}
