package bufpool

import (
	"sync"

	"github.com/pureverbs/pureverbs/internal/kernel"
)

// The least sizes of windows and pools are chosen to fit many connections under the usual limit on locked
// memory. What makes them large enough for a fast link comes out of one allowance for the process, so that
// the first connections cannot take the memory that later ones need.
const (
	usualLockLimit = 8 << 20
	// The allowance is at most these fractions of that limit and of the machine's memory.
	lockLimitShare, memoryShare = 8, 16
	maxAllowance                = 256 << 20
)

var granted = struct {
	sync.Mutex
	bytes map[kernel.System]uint64
}{bytes: map[kernel.System]uint64{}}

// Allowance returns the whole of a machine's allowance, in bytes.
func Allowance(system kernel.System) uint64 {
	memory := system.Memory()
	if memory.LockLimit <= usualLockLimit {
		return 0
	}
	return min(memory.LockLimit/lockLimitShare, memory.Physical/memoryShare, maxAllowance)
}

// A Grant is a part of the allowance.
type Grant struct {
	system kernel.System
	bytes  uint64
}

// Reserve returns a grant of so many bytes, or nil if they are not left.
func Reserve(system kernel.System, bytes int) *Grant {
	allowance := Allowance(system)
	granted.Lock()
	defer granted.Unlock()
	total := granted.bytes[system] + uint64(bytes)
	if total > allowance {
		return nil
	}
	granted.bytes[system] = total
	return &Grant{system, uint64(bytes)}
}

// Release gives the bytes back. It does nothing the second time.
func (g *Grant) Release() {
	granted.Lock()
	defer granted.Unlock()
	granted.bytes[g.system] -= g.bytes
	g.bytes = 0
	if granted.bytes[g.system] == 0 {
		delete(granted.bytes, g.system)
	}
}
