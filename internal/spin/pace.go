package spin

import (
	"runtime"
	"time"
)

// Default is how long a waiter polls before it parks: about the cost of parking
// and being woken by an interrupt, and many round trips of a network.
const Default = 50 * time.Microsecond

const (
	looksBetweenClockReads = 16
	// With one CPU, so many looks are left to the device before others get a turn.
	softwareLooks, hardwareLooks = 8, 2
	// In a synctest bubble the clock stands still for as long as anybody spins.
	readsOfStoppedClock = 256
)

var oneCPU = runtime.NumCPU() == 1

// A Pace times one wait by polling. The zero value is a wait that has just begun.
//
// It seldom yields: a goroutine that does so while every P is busy waits out
// another's time slice of 10 ms, for a completion that takes microseconds.
type Pace struct {
	// Hardware says that the device works without a CPU.
	Hardware bool

	looks, stoppedReads int
	began               time.Time
	yieldedAt           time.Duration
}

// Again follows a look that found nothing, and reports whether there is time for another.
func (p *Pace) Again(limit time.Duration) bool {
	if limit < 0 {
		return false
	}
	p.looks++
	if oneCPU {
		p.shareCPU()
		return p.looks <= softwareLooks || p.inTime(limit)
	}
	return p.looks%looksBetweenClockReads != 0 || p.inTime(limit)
}

// Restart starts the time anew.
func (p *Pace) Restart() { *p = Pace{Hardware: p.Hardware} }

// shareCPU lets whatever is waited for run: a software device's worker, another goroutine, or a peer in another process.
// The device comes first, because goroutines that wait for the same batch would park if they ran before it is done.
func (p *Pace) shareCPU() {
	if p.looks > softwareLooks || p.Hardware && p.looks > hardwareLooks {
		runtime.Gosched()
	}
	if p.looks > softwareLooks || !p.Hardware {
		yieldThread()
	}
}

// inTime comes late, so that most waits never read the clock.
func (p *Pace) inTime(limit time.Duration) bool {
	if p.began.IsZero() {
		p.began = time.Now()
	}
	spent := time.Since(p.began)
	if spent == 0 {
		p.stoppedReads++
	}
	if spent >= limit || p.stoppedReads > readsOfStoppedClock {
		return false
	}
	if spent-p.yieldedAt > Default {
		runtime.Gosched()
		p.yieldedAt = time.Since(p.began)
	}
	return true
}
