package reactor

import (
	"context"
	"runtime"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/spin"
)

var (
	// procs caches GOMAXPROCS as of the creation of the newest reactor, because runtime.GOMAXPROCS takes the scheduler's lock.
	procs atomic.Int32
	// busyCPUs counts the goroutines of the process that have been spinning for more than freeLooks polls, with the default
	// Config.Spin.
	busyCPUs atomic.Int32
	// wakes counts the parked waiters that were woken.
	wakes atomic.Uint32
)

const (
	// spinnersPerPoller lets one sender and one receiver both spin. Further waiters park.
	spinnersPerPoller = 2
	// freeLooks is the number of polls that take about one round trip. A shorter spin is not counted in busyCPUs, because the
	// shared counter would cost more than the spin.
	freeLooks = 64
	// parkedCrowd is the number of parked waiters at which a spinner stops if any of them is woken, because they need the CPU.
	parkedCrowd = 4
	// longestRest is the largest number of waits that skip spinning after a spin has timed out.
	longestRest = 255
)

// takeCPU counts one more spinner, and reports whether the process can afford it. Spinners may use a quarter of the CPUs,
// or two if that is more.
func takeCPU() bool {
	if busyCPUs.Add(1) > max(procs.Load()/4, 2) {
		returnCPU()
		return false
	}
	return true
}

func returnCPU() { busyCPUs.Add(-1) }

// A Spinner remembers whether spinning has succeeded for one kind of wait. Each spin that times out doubles the number of
// following waits that do not spin, and each success halves that number.
type Spinner struct {
	rest, resting atomic.Int32
}

// Until polls until counter reaches target, or until further spinning is unlikely to help. It reports whether counter has
// reached target.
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

// spin polls until counter reaches target or ctx ends. It reports whether it gave up earlier, because its time was over or
// the CPU is needed.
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
			runtime.Gosched() // the goroutines that this poll woke may be waiting for this CPU
		}
	}
	if counted {
		returnCPU()
	}
	return expired
}
