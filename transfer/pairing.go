package transfer

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A pair is a port of each side, by their indices.
type pair struct{ own, theirs int }

type candidate struct {
	pair
	way session.Way
}

// A slot keeps one link up for a port. Each local port has a slot. So does each of the peer's ports that is the first
// choice of no local port.
type slot struct {
	changed chan struct{}
	// The peer's mu guards these.
	candidates []candidate // the best first
	running    bool
	exhausted  bool // it has no link, and has tried every candidate since the peer last had any
}

// The pause between attempts doubles from firstPause to longestPause.
const (
	firstPause   = 50 * time.Millisecond
	longestPause = 2 * time.Second
)

func wake(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (p *Peer) takePorts(body []byte) error {
	var m portsMessage
	if err := decode(body, &m); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.theirs == nil {
		p.pulls = !p.engine.writes || slices.ContainsFunc(m.ports, func(port peerPort) bool { return !port.writes })
		p.workers.Go(p.keepPlanned)
	} else if len(m.ports) != len(p.theirs) {
		return protocolError("it has %d ports, and had %d", len(m.ports), len(p.theirs))
	}
	p.theirs = m.ports
	p.theirTimeout.Store(int64(time.Duration(m.timeout) * time.Millisecond))
	for _, l := range slices.Clone(p.up) {
		if port := &m.ports[l.rail.theirs]; len(port.advert) == 0 {
			l.fail(portDown(port.err()))
		}
	}
	wake(p.replan)
	return nil
}

// portChanged is told of a change to a local port. cause is why the port is down, or nil if it is up.
func (p *Peer) portChanged(changed *port, cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range slices.Clone(p.up) {
		if cause != nil && l.rail.own == changed.index {
			l.fail(portDown(cause))
		}
	}
	wake(p.replan)
}

// wantRails starts the making of links, which a side that only serves never needs. The caller holds mu.
func (p *Peer) wantRails() {
	if !p.railsWanted {
		p.railsWanted = true
		wake(p.replan)
	}
}

// keepPlanned gives the slots their candidates, whenever a port of either side has changed.
func (p *Peer) keepPlanned() {
	// Routes change without an event, so a peer that lacks a rail is looked at again.
	const replanInterval = 5 * time.Second
	var again <-chan time.Time
	for {
		select {
		case <-p.replan:
		case <-again:
		case <-p.ctx.Done():
			return
		}
		p.mu.Lock()
		theirs, wanted := p.theirs, p.railsWanted
		p.mu.Unlock()
		if !wanted {
			continue
		}
		usable, err := p.engine.candidates(theirs)
		if err != nil {
			p.end(err)
			return
		}
		plan := arrange(usable, len(p.engine.ports), len(theirs))
		p.assign(plan)
		again = nil
		if slices.ContainsFunc(plan[:len(p.engine.ports)], func(c []candidate) bool { return len(c) == 0 }) {
			again = time.After(replanInterval)
		}
	}
}

// candidates returns the pairs of ports that may reach each other. It includes the pairs that are mere guesses only if
// there are no others.
func (e *Engine) candidates(theirs []peerPort) (all []candidate, err error) {
	for i, own := range e.ports {
		offer := own.offer.Load()
		for j, port := range theirs {
			if offer.err != nil || len(port.advert) == 0 || port.unordered != (own.transport == uverbs.SRD) {
				continue
			}
			way, err := offer.WayTo(port.advert)
			if err != nil {
				return nil, err
			}
			if way.Rating > 0 {
				all = append(all, candidate{pair{i, j}, way})
			}
		}
	}
	if slices.ContainsFunc(all, func(c candidate) bool { return !c.way.IsGuess() }) {
		all = slices.DeleteFunc(all, func(c candidate) bool { return c.way.IsGuess() })
	}
	return all, nil
}

// arrange returns the candidates of each local port's slot, and then of each of the peer's.
// Among equals a port prefers the one in the same position, since clusters cable those to the same rail.
func arrange(all []candidate, own, theirs int) [][]candidate {
	plan := make([][]candidate, own+theirs)
	for _, c := range all {
		plan[c.own], plan[own+c.theirs] = append(plan[c.own], c), append(plan[own+c.theirs], c)
	}
	for i, candidates := range plan {
		offset := func(c candidate) int {
			if i < own {
				return (c.theirs + theirs - c.own%theirs) % theirs
			}
			return (c.own + own - c.theirs%own) % own
		}
		slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Or(cmp.Compare(b.way.Rating, a.way.Rating), offset(a)-offset(b)) })
		if i < own && len(candidates) > 0 {
			plan[own+candidates[0].theirs] = nil
		}
	}
	return plan
}

func (p *Peer) assign(plan [][]candidate) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.slots) < len(plan) {
		p.slots = append(p.slots, &slot{changed: make(chan struct{}, 1)})
	}
	for i, s := range p.slots {
		if slices.Equal(s.candidates, plan[i]) {
			continue
		}
		s.candidates, s.exhausted = plan[i], false
		if s.running {
			wake(s.changed)
		} else {
			s.running = true
			p.workers.Go(func() { p.keepLinked(s) })
		}
	}
	p.railsChanged.Broadcast()
	p.pump()
}

// tryAllAgain is called when the last link is lost, since a rail that failed earlier may have recovered. The caller
// holds mu.
func (p *Peer) tryAllAgain() {
	p.outages++
	for _, s := range p.slots {
		if s.exhausted {
			s.exhausted = false
			wake(s.changed)
		}
	}
}

// stranded reports whether every way to the peer has been tried in vain. The caller holds mu.
func (p *Peer) stranded() bool {
	return p.slots != nil && !slices.ContainsFunc(p.slots, func(s *slot) bool { return len(s.candidates) > 0 && !s.exhausted })
}

// keepLinked connects a slot's best candidate that works, and goes on trying the better ones.
func (p *Peer) keepLinked(s *slot) {
	var current *link
	for pause := firstPause; p.ctx.Err() == nil; {
		p.mu.Lock()
		candidates, outages := s.candidates, p.outages
		p.mu.Unlock()
		current = p.improve(current, candidates)

		p.mu.Lock()
		s.exhausted = current == nil && outages == p.outages && slices.Equal(candidates, s.candidates)
		p.railsChanged.Broadcast()
		p.pump()
		p.mu.Unlock()

		var retry <-chan time.Time
		if len(candidates) > 0 && (current == nil || current.rail.pair != candidates[0].pair) {
			retry, pause = time.After(pause), min(2*pause, longestPause)
		}
		failed := p.ctx.Done()
		if current != nil {
			failed = current.retired
		}
		select {
		case <-retry:
		case <-s.changed:
			pause = firstPause
		case <-failed:
			// A link that comes up and fails without having worked must not do so in a tight loop.
			if current != nil && current.worked {
				pause = firstPause
			} else {
				sleep(p.ctx, pause)
				pause = min(2*pause, longestPause)
			}
			current = nil
		}
	}
	if current != nil {
		<-current.retired
	}
}

// improve returns a link for the first candidate that works, which may be the current one, or nil.
func (p *Peer) improve(current *link, candidates []candidate) (best *link) {
	for _, c := range candidates {
		if current != nil && current.ctx.Err() == nil && current.rail.pair == c.pair && current.way == c.way {
			return current
		}
		if p.ctx.Err() != nil {
			break
		}
		best = p.connect(c)
		if best != nil {
			break
		}
	}
	if current != nil {
		current.drain()
	}
	return best
}

func sleep(ctx context.Context, pause time.Duration) {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
}
