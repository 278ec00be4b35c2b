package bufpool

import (
	"sync"

	"github.com/pureverbs/pureverbs/internal/kernel"
)

// By default, receive windows and pools are small enough for many connections to fit under the usual limit on locked
// memory. A fast link needs larger ones. That extra memory comes out of one allowance for the whole process, so that the
// first connections cannot take the memory that later ones need.
const (
	usualLockLimit = 8 << 20
	// The allowance is at most an eighth of the limit on locked memory, and a sixteenth of the machine's memory.
	lockLimitShare, memoryShare = 8, 16
	maxAllowance                = 256 << 20
)

var granted = struct {
	sync.Mutex
	bytes map[kernel.System]uint64
}{bytes: map[kernel.System]uint64{}}

// Allowance returns the size of the process's allowance on a machine, in bytes.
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

// Reserve takes bytes out of the allowance. It returns nil if too little is left.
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
