package reactor

import (
	"context"
	"runtime"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/spin"
)

var (
	// procs is GOMAXPROCS as of the newest reactor, since asking for it takes a lock of the scheduler's.
	procs atomic.Int32
	// busyCPUs counts the goroutines of the process that have been spinning for a while under the default setting.
	busyCPUs atomic.Int32
	// wakes counts the parked waiters that were woken.
	wakes atomic.Uint32
)

const (
	// spinnersPerPoller lets a sender and a receiver both poll, while a crowd parks.
	spinnersPerPoller = 2
	// freeLooks take about one round trip. Counting so short a spin for the process would cost more than the spin.
	freeLooks = 64
	// From so many parked waiters on, a poller whose waiters are being woken has better uses for a CPU than to spin.
	parkedCrowd = 4
	// longestRest is the most waits that go without spinning after one that spun in vain.
	longestRest = 255
)

// takeCPU reports whether the process can afford one more spinner: it can a quarter of its CPUs, or two.
func takeCPU() bool {
	if busyCPUs.Add(1) > max(procs.Load()/4, 2) {
		returnCPU()
		return false
	}
	return true
}

func returnCPU() { busyCPUs.Add(-1) }

// A Spinner remembers whether spinning has paid for one kind of wait. Each spin that
// runs out of time doubles the number of waits that go without, and each success halves it.
type Spinner struct {
	rest, resting atomic.Int32
}

// Until polls, and goes on for as long as that is likely to pay. It reports whether counter has reached target.
func (s *Spinner) Until(ctx context.Context, set *Set, counter *atomic.Uint64, target uint64) bool {
	set.Poll()
	if counter.Load() >= target {
		return true
	}
	if set == nil || set.spinLimit < 0 {
		return false
	}
	if resting := s.resting.Load(); resting > 0 {
		s.resting.Store(resting - 1)
		return false
	}
	if set.pollers[0].spinners.Load()%standInWeight >= int32(spinnersPerPoller*len(set.pollers)) {
		return false
	}

	for _, p := range set.pollers {
		p.spinners.Add(1)
	}
	expired := set.spin(ctx, counter, target)
	for _, p := range set.pollers {
		p.spinners.Add(-1)
		p.armIfWanted()
	}
	if rest := s.rest.Load(); expired && set.adaptive {
		s.rest.Store(min(2*rest+1, longestRest))
		s.resting.Store(s.rest.Load())
	} else if rest > 0 {
		s.rest.Store(rest / 2)
	}
	return counter.Load() >= target
}

// spin reports whether it gave up for want of time or of a CPU.
func (s *Set) spin(ctx context.Context, counter *atomic.Uint64, target uint64) (expired bool) {
	pace, counted, wakesAtStart := spin.Pace{Hardware: !s.software}, false, wakes.Load()
	for looks := 1; !expired && ctx.Err() == nil; looks++ {
		if looks == freeLooks && s.adaptive {
			counted = takeCPU()
			if !counted {
				return true
			}
		}
		expired = !pace.Again(s.spinLimit)
		before := wakes.Load()
		found := s.Poll()
		if counter.Load() >= target {
			break
		}
		if s.adaptive && wakes.Load() != wakesAtStart && s.pollers[0].demand.Load() >= parkedCrowd {
			expired = true
		} else if found && wakes.Load() != before {
			runtime.Gosched() // those whom the poll woke may be queued behind this goroutine
		}
	}
	if counted {
		returnCPU()
	}
	return expired
}
