// Package spin has the lock of the data path.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/memorder"
)

// A Lock guards critical sections of a few nanoseconds. It costs one atomic
// instruction where sync.Mutex costs two, because Unlock wakes nobody: a
// contender spins, then yields, then sleeps. The zero value is unlocked.
type Lock struct {
	held uint32
}

const (
	spinTries  = 64
	yieldTries = spinTries + 128
	// nap is for a holder that was descheduled or is in a long system call.
	nap = 50 * time.Microsecond
)

// Lock takes the lock.
func (l *Lock) Lock() {
	if atomic.SwapUint32(&l.held, 1) != 0 {
		l.contend()
	}
}

// TryLock takes the lock if it is free, and reports whether it was.
func (l *Lock) TryLock() bool { return atomic.SwapUint32(&l.held, 1) == 0 }

// Unlock releases the lock.
func (l *Lock) Unlock() { memorder.StoreRelease(&l.held, 0) }

func (l *Lock) contend() {
	var wait BackOff
	for atomic.LoadUint32(&l.held) != 0 || atomic.SwapUint32(&l.held, 1) != 0 {
		wait.Step()
	}
}

// A BackOff paces the attempts to take something that is held only briefly. The zero value has made none.
type BackOff struct {
	tries int
	began time.Time
}

// Step follows an attempt that has failed: it spins, then yields, then sleeps.
func (b *BackOff) Step() {
	b.tries++
	switch {
	case b.tries == yieldTries:
		b.began = time.Now()
	case b.tries > yieldTries && time.Since(b.began) > 0:
		// In a synctest bubble no time passes, and a nap would not end while anybody waits for a mutex.
		time.Sleep(nap)
	case b.tries > spinTries:
		runtime.Gosched()
	}
}
