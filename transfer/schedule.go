package transfer

import "math"

// A scheduler hands the work of a peer's batches to its links, a flight at a time and as they have room.
// Batches take turns, so a new one waits only for what is in flight, and for one flight of each other batch.
type scheduler struct {
	batches        []*Batch // all that are not idle
	lanes          []*lane
	nextLane       int
	flights        int    // on all links
	sinceRebalance uint64 // bytes since the links' windows were last set
}

// A lane is the batches whose next requests prefer the same links. Without lanes, a link that finishes
// a flight would take whichever batch is next, and under load no memory would keep its nearest link.
type lane struct {
	batchQueue
	placement
}

type placement struct{ local, remote distances }

func (r route) placement() placement { return placement{*r.local.distances.Load(), r.remote.distances} }

func (p *Peer) laneFor(r route) *batchQueue {
	if p.pulls && !r.read {
		return &p.unpulled
	}
	placement := r.placement()
	var empty *lane
	for _, l := range p.lanes {
		if l.placement == placement {
			return &l.batchQueue
		}
		if l.first == nil {
			empty = l
		}
	}
	if empty == nil {
		empty = new(lane)
		p.lanes = append(p.lanes, empty)
	}
	empty.placement = placement
	return &empty.batchQueue
}

// pump posts as much of the batches' work as the links have room for. The caller holds mu.
func (p *Peer) pump() {
	for again := true; again; {
		p.serveLanes(false)
		if len(p.up) > 1 && !p.engine.config.NearestOnly {
			p.serveLanes(true)
		}
		if len(p.up) == 0 && p.stranded() {
			p.failLanes()
		}
		again = p.pulls && p.sendPulls() // which may leave a batch with reads to do
	}
}

// serveLanes goes round the lanes until none can post.
func (p *Peer) serveLanes(anyDistance bool) {
	for unserved := 0; unserved < len(p.lanes); unserved++ {
		p.nextLane++
		if p.nextLane >= len(p.lanes) {
			p.nextLane = 0
		}
		if lane := p.lanes[p.nextLane]; lane.first != nil {
			if l := p.choose(&lane.placement, anyDistance); l != nil {
				l.post(lane.first)
				unserved = -1
			}
		}
	}
}

// choose returns the nearest link that has room, and among equals the one that is likely to finish first. Unless
// anyDistance is set, it returns nil if a nearer link is up but full.
func (p *Peer) choose(from *placement, anyDistance bool) (best *link) {
	nearest, bestDistance := math.MaxInt, math.MaxInt
	for _, l := range p.up {
		distance := int(from.local[l.rail.own]) + int(from.remote[l.rail.theirs])
		nearest = min(nearest, distance)
		if l.hasRoom() && (distance < bestDistance || distance == bestDistance && (l.bytes+minSlice)*best.window < (best.bytes+minSlice)*l.window) {
			best, bestDistance = l, distance
		}
	}
	if bestDistance > nearest && !anyDistance {
		return nil
	}
	return best
}

func (p *Peer) failLanes() {
	var cause error
	for _, lane := range p.lanes {
		for lane.first != nil {
			if cause == nil {
				cause = p.withRails(ErrNoRail)
			}
			lane.first.abort(cause)
		}
	}
}

// rebalance notes that l has moved the given bytes. While links compete, it sets each one's window by its share of the
// traffic. All then need about the same time for what they have in flight, so a slow link does not finish last.
func (p *Peer) rebalance(l *link, bytes uint64) {
	if p.flights == l.flying {
		return
	}
	l.moved += bytes
	p.sinceRebalance += bytes
	if p.sinceRebalance < uint64(len(p.up))*uint64(p.engine.config.Window) {
		return
	}
	p.sinceRebalance = 0
	var most uint64
	for _, l := range p.up {
		most = max(most, l.moved)
	}
	for _, l := range p.up {
		if l.used && most > 0 {
			const headroom = 1.25 // lets a link show that it has become faster
			l.setShare(headroom * float64(l.moved) / float64(most))
		}
		l.moved, l.used = l.moved/2, l.flying > 0
	}
}
