package reactor

import "time"

// A Set is the pollers that a waiter serves, which may be of several devices. A nil Set has none.
type Set struct {
	pollers []*Poller
	// These follow the first poller's reactor.
	spinLimit          time.Duration
	adaptive, software bool
}

// NewSet returns the set of some pollers, or nil for none.
func NewSet(pollers ...*Poller) *Set {
	if len(pollers) == 0 {
		return nil
	}
	r := pollers[0].reactor
	return &Set{pollers: pollers, spinLimit: r.spinLimit(), adaptive: r.config.Spin == 0, software: r.software}
}

func (s *Set) all() []*Poller {
	if s == nil {
		return nil
	}
	return s.pollers
}

// First returns the first poller, which is quicker to call if it is the only one.
func (s *Set) First() *Poller { return s.pollers[0] }

// Poll gives each poller one try, and reports whether any had completions.
func (s *Set) Poll() (found bool) {
	for _, p := range s.all() {
		found = p.Poll() || found
	}
	return found
}

// Hold has completions delivered as they come, as if a waiter were parked, until Release.
// It polls only in another goroutine, so any lock may be held.
func (s *Set) Hold() {
	for _, p := range s.all() {
		p.demand.Add(1)
		if p.claimArming() {
			go p.startArm()
		}
	}
}

// Release undoes one Hold.
func (s *Set) Release() {
	for _, p := range s.all() {
		p.demand.Add(-1)
	}
}
