package kernel

import (
	"time"

	"golang.org/x/sys/unix"
)

// AwaitPacketHandlers returns once the kernel has finished with every packet that it was receiving from an interface.
// That takes some milliseconds. For the packets that a software device sends to itself, and where membarrier(2) is
// refused, as with nohz_full, it is only a delay far longer than the handling of a packet.
func AwaitPacketHandlers() {
	const global = 1 // waits for an RCU grace period, which outlasts every soft interrupt that is under way
	start := time.Now()
	_, _, _ = unix.Syscall(unix.SYS_MEMBARRIER, global, 0, 0)
	// The call returns at once if it is refused, and with a single CPU.
	time.Sleep(10*time.Millisecond - time.Since(start))
}
