package session

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// stalledAfter is how long a dialer may stay silent while another dialer is waiting for its slot.
const stalledAfter = 3 * time.Second

// A quota limits how many handshakes hold a scarce resource at once. It serves the newest waiter first, so that a long
// queue of dialers that will stall does not keep out a healthy one.
type quota struct {
	mu      sync.Mutex
	free    int
	silent  list.List // of the *grant whose handshake waits for its dialer, oldest first
	waiting list.List // of chan struct{}, newest last
	// progress is the last time that a handshake released its slot without being evicted. While handshakes keep finishing, the
	// slow ones are probably slow because this host is busy, so none is evicted.
	progress time.Time
}

// A grant is one handshake's slot of a quota.
type grant struct {
	of      *quota
	evict   func()
	since   time.Time
	entry   *list.Element // in silent, or nil
	evicted bool
}

// take waits for a slot. If the slot's dialer later stalls while others wait, the quota calls evict, which must cause the
// slot's release.
func (q *quota) take(ctx context.Context, evict func()) (*grant, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.free > 0 {
		q.free--
	} else if err := q.awaitTurn(ctx); err != nil {
		return nil, err
	}
	return &grant{of: q, evict: evict}, nil
}

func (q *quota) awaitTurn(ctx context.Context) error {
	turn := make(chan struct{})
	defer q.waiting.Remove(q.waiting.PushBack(turn))
	for ctx.Err() == nil {
		q.evictStalled()
		q.mu.Unlock()
		select {
		case <-turn:
		case <-ctx.Done():
		case <-time.After(reactor.TickInterval):
		}
		q.mu.Lock()
		select {
		case <-turn:
			return nil
		default:
		}
	}
	return ctx.Err()
}

func (q *quota) evictStalled() {
	if q.silent.Len() == 0 {
		return
	}
	if g := q.silent.Front().Value.(*grant); min(time.Since(g.since), time.Since(q.progress)) > stalledAfter {
		g.unlist()
		g.evicted = true
		g.evict()
	}
}

// unlist expects the lock to be held.
func (g *grant) unlist() {
	if g.entry != nil {
		g.of.silent.Remove(g.entry)
		g.entry = nil
	}
}

// setAwaiting says whether the handshake waits for its dialer.
func (g *grant) setAwaiting(awaiting bool) {
	g.of.mu.Lock()
	defer g.of.mu.Unlock()
	g.unlist()
	if awaiting {
		g.since, g.entry = time.Now(), g.of.silent.PushBack(g)
	}
}

func (g *grant) release() {
	q := g.of
	q.mu.Lock()
	defer q.mu.Unlock()
	g.unlist()
	if !g.evicted {
		q.progress = time.Now()
	}
	if newest := q.waiting.Back(); newest != nil {
		close(q.waiting.Remove(newest).(chan struct{}))
	} else {
		q.free++
	}
}

// A dialerClock times out a handshake. It runs only while the listener waits for the dialer, so the listener's own
// slowness never counts against the dialer. Its methods do nothing on a nil pointer.
type dialerClock struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	limit   time.Duration
	timer   *time.Timer
	backlog *grant
	memory  *grant // or nil
}

var errEvicted = fault.Explain(context.DeadlineExceeded, "the dialer was silent for %v while others waited for its slot", stalledAfter)

func (c *dialerClock) evict() { c.cancel(errEvicted) }

func (c *dialerClock) start() {
	if c == nil {
		return
	}
	c.stop()
	c.timer = time.AfterFunc(c.limit, func() {
		c.cancel(fmt.Errorf("%w: the dialer was silent for the HandshakeTimeout of %v", context.DeadlineExceeded, c.limit))
	})
	c.setAwaiting(true)
}

func (c *dialerClock) stop() {
	if c != nil && c.timer != nil {
		c.timer.Stop()
		c.setAwaiting(false)
	}
}

func (c *dialerClock) setAwaiting(awaiting bool) {
	c.backlog.setAwaiting(awaiting)
	if c.memory != nil {
		c.memory.setAwaiting(awaiting)
	}
}

// greeted is called once the dialer has sent its user data. It releases the handshake's slot of the memory quota, which
// only limits what unknown dialers can tie up.
func (c *dialerClock) greeted() {
	if c != nil && c.memory != nil {
		c.memory.release()
		c.memory = nil
	}
}

// explain replaces context.Canceled with the reason why the handshake was canceled.
func (c *dialerClock) explain(err error) error {
	if errors.Is(err, context.Canceled) && c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	return err
}
