package kernel

import "golang.org/x/sys/unix"

// AwaitPacketHandlers returns once the kernel has finished with every packet that it was receiving. That takes some
// milliseconds. It returns at once where membarrier(2) is refused, as it is on a kernel with nohz_full.
func AwaitPacketHandlers() {
	const global = 1 // waits for an RCU grace period, which outlasts every soft interrupt that is under way
	_, _, _ = unix.Syscall(unix.SYS_MEMBARRIER, global, 0, 0)
}
