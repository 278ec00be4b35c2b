package reactor

import (
	"context"
	"sync"
	"sync/atomic"
)

// A Cond is a condition variable whose waiters poll, and can be cancelled. Its owner's mutex guards it, and the zero value works.
//
// Only ctx.Err ends a wait, never Done alone: the deadlines of a stream rely on that.
type Cond struct {
	waiting int // spinners that no signal is meant for yet, and parked waiters
	// A spinner watches signals, and needs no waiter. unclaimed counts the spinners that a signal is meant for.
	spinning, unclaimed int
	signals             atomic.Uint64
	spinner             Spinner

	first, last *waiter // the parked ones
	spare       *waiter // not a global pool, because a channel must stay within its synctest bubble
}

type waiter struct {
	wake       chan struct{}
	set        *Set
	parked     bool
	prev, next *waiter
}

// Wait unlocks mu, waits for Signal, Broadcast or the end of ctx, and locks mu again. It may return
// nil without a reason. It returns an error only if it was not woken, so no Signal is lost.
func (c *Cond) Wait(ctx context.Context, set *Set, mu *sync.Mutex) error {
	if set != nil {
		target := c.signals.Load() + 1
		c.spinning++
		c.waiting++
		mu.Unlock()
		if !set.pollers[0].Poll() || c.signals.Load() < target {
			c.spinner.Until(ctx, set, &c.signals, target)
		}
		mu.Lock()
		if c.unclaimed > 0 {
			c.unclaimed--
			return nil
		}
		c.spinning--
		c.waiting--
		if c.signals.Load() >= target {
			return nil
		}
	}
	return c.Park(ctx, set, mu)
}

// Park is Wait without the spinning.
func (c *Cond) Park(ctx context.Context, set *Set, mu *sync.Mutex) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	w := c.enqueue(set)
	mu.Unlock()
	for _, p := range set.all() {
		p.armIfWanted()
	}
	err = w.await(ctx)
	mu.Lock()
	if w.parked {
		c.dequeue(w)
	} else if err != nil {
		<-w.wake
		err = nil
	}
	w.set, w.next, c.spare = nil, c.spare, w
	return err
}

func (w *waiter) await(ctx context.Context) error {
	done := ctx.Done()
	if done == nil {
		<-w.wake
		return nil
	}
	for {
		select {
		case <-w.wake:
			return nil
		case <-done:
			if err := ctx.Err(); err != nil {
				return err
			}
		}
	}
}

func (c *Cond) enqueue(set *Set) *waiter {
	w := c.spare
	if w == nil {
		w = &waiter{wake: make(chan struct{}, 1)}
	}
	c.spare, w.next = w.next, nil
	w.set, w.parked, w.prev = set, true, c.last
	if c.last != nil {
		c.last.next = w
	} else {
		c.first = w
	}
	c.last = w
	c.waiting++
	for _, p := range set.all() {
		p.demand.Add(1)
	}
	return w
}

// dequeue ends the waiter's demand at once, so that the poll which wakes the last one does not arm again.
func (c *Cond) dequeue(w *waiter) {
	if w.prev != nil {
		w.prev.next = w.next
	} else {
		c.first = w.next
	}
	if w.next != nil {
		w.next.prev = w.prev
	} else {
		c.last = w.prev
	}
	w.parked, w.prev, w.next = false, nil, nil
	c.waiting--
	w.set.Release()
}

// Signal wakes one waiter: a spinner if there is one, and else the one that has been parked longest.
func (c *Cond) Signal() {
	if c.waiting > 0 {
		c.wakeOne()
	}
}

// Broadcast wakes every waiter.
func (c *Cond) Broadcast() {
	for c.waiting > 0 {
		c.wakeOne()
	}
}

func (c *Cond) wakeOne() {
	if c.spinning > 0 {
		c.spinning--
		c.waiting--
		c.unclaimed++
		c.signals.Add(1)
		return
	}
	w := c.first
	c.dequeue(w)
	wakes.Add(1)
	w.wake <- struct{}{}
}
