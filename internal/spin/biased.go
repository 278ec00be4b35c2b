package spin

import (
	"runtime"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/memorder"
)

// A Biased is a Lock that can favour a resident: one goroutine at a time, which
// enters without an atomic instruction. Each side sets its flag and then looks at
// the other's. That needs a fence on both, and the visitor pays for the resident's too.
//
// A resident calls Enter, then Wait if that fails, and at the end Leave. A visitor
// calls Lock and Unlock. Without a bias, there may be any number of residents.
type Biased struct {
	resident Lock // with a bias, only the resident's flag
	visitors Lock
	biased   bool
}

// Bias lets the resident in without a lock. It must come before any other call.
func (b *Biased) Bias() {
	prepareFence()
	b.biased = true
}

// Enter reports whether the resident got in at once. It is apart from Wait so that it is inlined.
func (b *Biased) Enter() bool {
	var other uint32
	if b.biased {
		memorder.StoreRelease(&b.resident.held, 1)
		other = atomic.LoadUint32(&b.visitors.held)
	} else {
		other = atomic.SwapUint32(&b.resident.held, 1)
	}
	return other == 0
}

// Wait gets the resident in after Enter has failed.
func (b *Biased) Wait() {
	if !b.biased {
		b.resident.contend()
		return
	}
	b.Leave()
	b.visitors.Lock()
	memorder.StoreRelease(&b.resident.held, 1)
	b.visitors.Unlock()
}

// Leave ends the resident's turn.
func (b *Biased) Leave() { memorder.StoreRelease(&b.resident.held, 0) }

// Lock takes the lock for a visitor. With a bias, that takes microseconds.
func (b *Biased) Lock() {
	if !b.biased {
		b.resident.Lock()
		return
	}
	b.visitors.Lock()
	if !fenceThreads() {
		stopTheWorld()
	}
	var wait BackOff
	for atomic.LoadUint32(&b.resident.held) != 0 {
		wait.Step()
	}
}

// stopTheWorld is a fence for every goroutine: a thread reports that it has stopped, or entered
// a system call, with an atomic instruction, and learns by another that it may go on.
//
//go:noinline
func stopTheWorld() {
	var unused runtime.MemStats // 6 KiB, which must stay out of the frame of Lock
	runtime.ReadMemStats(&unused)
}

// Unlock releases a visitor's lock.
func (b *Biased) Unlock() {
	if b.biased {
		b.visitors.Unlock()
	} else {
		b.resident.Unlock()
	}
}
