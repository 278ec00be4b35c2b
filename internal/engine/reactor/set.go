package reactor

import "time"

// A Set is the group of pollers that a waiting goroutine polls. They may belong to several devices. A nil Set has no
// pollers.
type Set struct {
	pollers []*Poller
	// These settings are those of the first poller's reactor.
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

// First returns the first poller. If the set has only one, calling it directly is quicker than Poll.
func (s *Set) First() *Poller { return s.pollers[0] }

// Poll gives each poller one try, and reports whether any had completions.
func (s *Set) Poll() (found bool) {
	for _, p := range s.all() {
		found = p.Poll() || found
	}
	return found
}

// Hold makes the pollers deliver completions as they arrive, as if a waiter were parked, until Release is called. Hold
// never polls in the calling goroutine, so the caller may hold any lock.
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
