package uverbs

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// The errors of every package of this module match one of these values under [errors.Is], where one applies. An
// error that comes from the kernel also matches its errno.
var (
	// ErrNoDevice means that no usable device fits the request.
	ErrNoDevice = fault.ErrNoDevice
	// ErrUnsupported means that the device, kernel or transport lacks a feature.
	// It matches errors.ErrUnsupported.
	ErrUnsupported = fault.ErrUnsupported
	// ErrMemlock means that the process has reached its limit on locked memory, RLIMIT_MEMLOCK.
	ErrMemlock = fault.ErrMemlock
	// ErrQueueFull means that a queue has no room until completions are polled.
	ErrQueueFull = fault.ErrQueueFull
	// ErrUnsignaled means that a request must ask for a completion. Otherwise the send queue would fill with
	// requests that have none, and stay full for ever.
	ErrUnsignaled = fault.ErrUnsignaled
	// ErrClosed means that the object, or one that it depends on, was closed.
	ErrClosed = fault.ErrClosed
	// ErrRejected means that a listener refused a connection.
	ErrRejected = fault.ErrRejected
	// ErrInvalid means that an argument is malformed or beyond a limit.
	ErrInvalid = fault.ErrInvalid
	// ErrState means that the queue pair's state does not allow the operation.
	ErrState = fault.ErrState
	// ErrOverrun means that a completion queue overflowed and lost completions.
	ErrOverrun = fault.ErrOverrun
	// ErrDeviceLost means that the device has failed or is being removed. The program must close it. One queue can
	// report it before the others: until EventDeviceLost has come, they may still accept a post, which never completes.
	ErrDeviceLost = fault.ErrDeviceLost
)

// explain adds the sentinel and the remedy to an errno that means the same for every command.
func explain(device string, err error) error {
	var errno syscall.Errno
	if !errors.As(err, &errno) || errors.Is(err, ErrMemlock) || errors.Is(err, ErrUnsupported) || errors.Is(err, ErrDeviceLost) {
		return err
	}
	_, hasRemedy := errors.AsType[*kernel.SetupError](err)
	switch errno {
	case syscall.EIO:
		return fmt.Errorf("%w (%w): it failed or was deleted, or its driver was unloaded; close it, and see the kernel log", ErrDeviceLost, err)
	case syscall.EOPNOTSUPP, syscall.EPROTONOSUPPORT, syscall.ENOTTY:
		return fmt.Errorf("%w by this device or kernel (%w)", ErrUnsupported, err)
	case syscall.EMFILE:
		return fmt.Errorf("%w: each device and CQ takes descriptors; close some, or raise the limit (ulimit -n)", err)
	case syscall.ENOMEM:
		if !hasRemedy {
			return fmt.Errorf("%w: the kernel or the device is out of resources; close what is unused", err)
		}
	case syscall.EAGAIN:
		return explainCgroup(err, kernel.CgroupLimits(device))
	}
	return err
}

// explainCgroup is for the errno with which the RDMA controller refuses a device or an object.
// The count may have fallen since, so the limit with the least room is the one to name.
func explainCgroup(err error, limits []kernel.CgroupLimit) error {
	if len(limits) == 0 {
		return &kernel.SetupError{
			Cause:  fmt.Errorf("%w: probably the limit rdma.max of a cgroup that this process cannot see; if not, the device is busy or out of resources", err),
			Remedy: "look at rdma.max and rdma.current in the process's cgroups on the host, and at the kernel's log (dmesg)",
		}
	}
	return &kernel.SetupError{Cause: fmt.Errorf("%w: %v", err, limits[0]), Remedy: limits[0].Remedy()}
}

// explainPinning is for commands that lock memory. what names that memory.
func (d *Device) explainPinning(err error, what string) error {
	if !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) {
		return err
	}
	limit := d.kernel.System.Memory().LockLimit
	if limit == kernel.Unlimited {
		return err
	}
	return fmt.Errorf("%w (%w): %s, with all that is registered already, is over the limit of %d bytes; "+
		"raise it with `ulimit -l`, systemd's LimitMEMLOCK or Docker's --ulimit memlock, or grant CAP_IPC_LOCK", ErrMemlock, err, what, limit)
}

// explainRings is explainPinning for a queue, whose rings count on some devices only.
func (d *Device) explainRings(err error) error {
	if !d.caps.LockedRings {
		return err
	}
	return d.explainPinning(err, "the queue's ring")
}

// inRange returns an error that names the field and its limit, unless value is from 1 to limit.
func inRange(field string, value, limit int) error {
	if value < 1 || value > limit {
		return fault.OutOfRange(field, value, limit, "%s is %d, but must be between 1 and the device's limit of %d", field, value, limit)
	}
	return nil
}

// withinLimit is inRange for a field of a config, where 0 stands for fallback.
func withinLimit(field string, value, fallback, limit int) (uint32, error) {
	if value == 0 {
		return uint32(min(fallback, limit)), nil
	}
	return uint32(value), inRange(field, value, limit)
}
