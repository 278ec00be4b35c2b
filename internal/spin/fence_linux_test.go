package spin

import (
	"errors"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

// refuseFences has the kernel refuse the calling thread one command of one system call: the
// membarrier that fences the process's other threads. The numbers are those of linux/membarrier.h.
func refuseFences() error {
	const (
		commandPrivateExpedited = 8
		load                    = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		skipUnless              = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		answer                  = unix.BPF_RET | unix.BPF_K
	)
	callOffset, commandOffset := uint32(0), uint32(16) // in struct seccomp_data
	if cpu.IsBigEndian {
		commandOffset += 4
	}
	filter := []unix.SockFilter{
		{Code: load, K: callOffset},
		{Code: skipUnless, K: unix.SYS_MEMBARRIER, Jf: 3},
		{Code: load, K: commandOffset},
		{Code: skipUnless, K: commandPrivateExpedited, Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}

// A missing fence loses a race too seldom to test for. But a visitor that really asks the kernel
// for one must notice when the kernel refuses, and only then stop the world.
func TestVisitorAsksTheKernelForTheFence(t *testing.T) {
	const commandQuery = 0
	offered, _, errno := unix.Syscall(unix.SYS_MEMBARRIER, commandQuery, 0, 0)
	if errno != 0 || offered&privateExpedited == 0 {
		t.Skipf("this kernel or sandbox has no expedited membarrier: commands %#x, error %d", offered, errno)
	}
	var (
		lock             Biased
		granted, refused uint64
	)
	lock.Bias()
	filtered := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the filter ends with the thread
		granted = stopsOfAVisit(&lock)
		err := refuseFences()
		refused = stopsOfAVisit(&lock)
		filtered <- err
	}()
	err := <-filtered
	switch {
	case errors.Is(err, unix.EINVAL):
		t.Skip("this kernel or emulator has no seccomp filters")
	case err != nil:
		t.Fatal(err)
	case granted != 0:
		t.Errorf("a visit stopped the world %d times, although the kernel offers the fence", granted)
	case refused != 1:
		t.Errorf("with the fence refused, a visit stopped the world %d times, want 1: it does not call membarrier", refused)
	}
}
