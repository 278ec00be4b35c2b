package transfer

import (
	"cmp"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// A span is a run of a batch's bytes, which starts at an offset in one request and may go on through the next ones.
type span struct {
	request       int
	offset, bytes uint64
}

// take removes length bytes from the start of the span. whole is the length of the span's first request.
func (s *span) take(length, whole uint64) {
	s.bytes -= length
	s.offset += length
	if s.offset == whole {
		s.request, s.offset = s.request+1, 0
	}
}

// taken ends a batch's turn in its queue. before is the batch's last span as it was when the turn began, and the result
// is the part of it that the turn has used.
func (b *Batch) taken(before span) span {
	last := len(b.todo) - 1
	before.bytes -= b.todo[last].bytes
	if b.todo[last].bytes == 0 {
		b.todo = b.todo[:last]
	}
	b.leaveQueue()
	return before
}

// A flight is a span that a link has posted with one doorbell. On RC only its last request is signaled.
type flight struct {
	batch    *Batch // nil for a probe
	span     span
	requests int // 0 while the flight is free
	pending  int // completions that have yet to come
	strikes  int // its batch's strikes when it was posted
	failed   bool
}

const (
	maxBurst = 32 // requests in a flight
	minSlice = 16 << 10
	// A link's window holds so many flights, so that it still has work while one completion is on its way.
	flightsPerWindow = 8
	leastShare       = 1.0 / 32
)

// setShare sets the link's window, depth and slice size to a fraction of the configured ones.
func (l *link) setShare(share float64) {
	share = min(max(share, leastShare), 1)
	l.window = uint64(share * float64(l.peer.engine.config.Window))
	l.depth = max(int(share*float64(l.queue.linkDepth)), len(l.sends))
	l.slice = max(l.window/flightsPerWindow&^(minSlice-1), minSlice)
}

func (l *link) hasRoom() bool { return l.bytes < l.window && l.requests+len(l.sends) <= l.depth }

// post sends the next flight of a batch, and puts the batch at the back of its lane.
func (l *link) post(b *Batch) {
	next := &b.todo[len(b.todo)-1]
	taken := *next
	count := l.fill(b, next)
	if count == 0 { // as when a segment is registered while the device is being lost
		cause := fault.Explain(ErrRefused, "a segment has no keys for this rail")
		l.fail(cause)
		l.strike(b, strikesForRefusal, cause)
		return
	}
	taken = b.taken(taken)
	b.flights++
	l.launch(b, taken, count)
	b.advance()
}

// nextID returns the ID for the requests of the next flight.
func (l *link) nextID() uint64 {
	if len(l.free) == 0 {
		l.free, l.flights = append(l.free, len(l.flights)), append(l.flights, flight{})
	}
	return uint64(l.seat)<<32 | uint64(l.free[len(l.free)-1])
}

// launch posts the first count requests of l.sends as one flight. They must carry the ID that nextID returned.
func (l *link) launch(b *Batch, s span, count int) {
	f := &l.flights[l.free[len(l.free)-1]]
	l.free = l.free[:len(l.free)-1]
	*f = flight{batch: b, span: s, requests: count, pending: 1}
	if b != nil {
		f.strikes = b.strikes
	}
	l.flying++
	l.peer.flights++
	l.requests += count
	l.bytes += s.bytes
	l.used = true
	l.holdPoller()

	sends := l.sends[:count]
	last := &sends[count-1]
	flags := last.Flags
	last.Flags = 0
	posted, err := l.queue.qp.PostSend(sends...)
	last.Flags = flags
	if l.unordered() {
		f.pending = posted
	}
	l.pending += f.pending
	if err != nil {
		f.failed = true
		l.fail(err)
	}
}

// holdPoller keeps the CQ polled for as long as the link has flights, even if no goroutine waits for a batch.
func (l *link) holdPoller() {
	switch wanted := l.flying > 0; {
	case wanted && !l.holding:
		l.adapter.set.Hold()
	case !wanted && l.holding:
		l.adapter.set.Release()
	}
	l.holding = l.flying > 0
}

// complete takes completions of the link, and reports whether any has failed.
func (l *link) complete(completions []work.Completion) (failed bool) {
	p := l.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.stopped {
		return false
	}
	for i := range completions {
		c := &completions[i]
		index := int(uint32(c.ID))
		f := &l.flights[index]
		if c.Status != work.StatusSuccess {
			failed, f.failed = true, true
			l.blame(f, c)
		}
		f.pending--
		l.pending--
		if f.pending == 0 && !f.failed {
			l.land(index)
		}
	}
	p.pump()
	l.holdPoller()
	if l.flying == 0 || l.err != nil {
		l.quiet.Broadcast()
	}
	return failed
}

// land ends a flight that has succeeded.
func (l *link) land(index int) {
	f := l.remove(index)
	if b := f.batch; b != nil {
		l.worked = true
		l.rail.bytes += f.span.bytes
		l.peer.rebalance(l, f.span.bytes)
		b.flights--
		b.strikes = 0
		b.advance()
	}
}

func (l *link) remove(index int) flight {
	f := l.flights[index]
	l.flights[index], l.free = flight{}, append(l.free, index)
	l.flying--
	l.peer.flights--
	l.requests -= f.requests
	l.bytes -= f.span.bytes
	return f
}

const (
	// A batch gets strikes when its requests make links fail, and fails at mostStrikes. Even a refusal is retried,
	// since a device that is being removed refuses valid requests, and Soft-RoCE can do so after a lost packet.
	mostStrikes       = 9
	strikesForRefusal = 3
)

// blame fails the link at its first failed request, and gives the request's batch strikes if it may be the cause.
func (l *link) blame(f *flight, c *work.Completion) {
	if l.err != nil {
		return
	}
	cause := c.Err()
	if c.Status == work.StatusFlushed || c.Status == work.StatusRetryExceeded {
		cause = cmp.Or(l.queue.qp.Err(), cause)
	}
	l.fail(cause)
	switch {
	case f.batch == nil, f.strikes != f.batch.strikes: // flights that fail together count as one try
	case c.Status == work.StatusRemoteAccess || c.Status == work.StatusRemoteInvalid || c.Status == work.StatusRemoteOperation:
		l.strike(f.batch, strikesForRefusal, fmt.Errorf("%w: %w", ErrRefused, cause))
	case !l.worked && l.id > f.batch.lastOldLink: // a link from before the batch may have died unnoticed
		l.strike(f.batch, 1, cause)
	}
}

func (l *link) strike(b *Batch, strikes int, cause error) {
	b.strikes += strikes
	if b.strikes >= mostStrikes {
		b.abort(fmt.Errorf("its requests keep failing, last on the rail %v: %w", l.rail, cause))
	}
}
