package kernel

import (
	"math"
	"os"

	"golang.org/x/sys/unix"
)

func (host) Memory() Memory {
	memory := Memory{Physical: Unlimited, LockLimit: Unlimited}
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) == nil {
		memory.Physical = uint64(info.Totalram) * uint64(info.Unit) //nolint:unconvert // 32 bits on some processors
	}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != Unlimited && !mayLockMoreThan(limit.Cur) {
		memory.LockLimit = limit.Cur
	}
	return memory
}

// mayLockMoreThan finds out whether the process has CAP_IPC_LOCK in the initial
// user namespace, the only one where it counts. capget cannot tell namespaces
// apart, but a locked mapping meets the same test as a registration does, and
// an inaccessible one takes no memory.
func mayLockMoreThan(limit uint64) bool {
	if limit > math.MaxInt/2 {
		return false
	}
	probe, err := unix.Mmap(-1, 0, int(limit)+os.Getpagesize(), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_LOCKED)
	return err == nil && unix.Munmap(probe) == nil
}

func (host) AdviseHugePages(b []byte) {
	// madvise takes whole pages, and the partial ones belong to others too.
	page := os.Getpagesize()
	b = b[min(int(-Address(b)%uint64(page)), len(b)):]
	b = b[:len(b)-len(b)%page]
	if len(b) > 0 {
		_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // fails where the kernel has no huge pages
	}
}
