package sim

import (
	"math/rand/v2"
	"runtime"
	"time"
)

// A schedule runs steps in the background, in random order. That is an EFA's only source of disorder.
type schedule struct {
	fabric  *Fabric
	random  *rand.Rand
	steps   []func()
	running bool
}

const (
	// One step in so many is held back, so that even what is posted later overtakes it.
	stragglers     = 16
	stragglerDelay = 100 * time.Microsecond
)

// soon adds a step, which will run with the fabric's lock.
func (s *schedule) soon(step func()) {
	if s.random.IntN(stragglers) == 0 {
		s.after(stragglerDelay, step)
		return
	}
	s.steps = append(s.steps, step)
	if !s.running {
		s.running = true
		go s.run()
	}
}

func (s *schedule) after(delay time.Duration, step func()) {
	time.AfterFunc(delay, func() {
		s.fabric.mu.Lock()
		defer s.fabric.mu.Unlock()
		step()
	})
}

func (s *schedule) run() {
	for s.runOne() {
		runtime.Gosched()
	}
}

func (s *schedule) runOne() (more bool) {
	s.fabric.mu.Lock()
	defer s.fabric.mu.Unlock()
	chosen, last := s.random.IntN(len(s.steps)), len(s.steps)-1
	step := s.steps[chosen]
	s.steps[chosen], s.steps[last] = s.steps[last], nil
	s.steps = s.steps[:last]
	step()
	s.running = len(s.steps) > 0
	return s.running
}
