package reactor

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/fifo"
)

// A Cond is a condition variable whose waiters poll for completions, and can be canceled. The mutex of the Cond's owner
// guards it. The zero value is ready to use.
//
// When a context's Done channel fires, a waiter checks Err, and keeps waiting if that is nil. The deadlines of package
// socket's streams rely on this, because they can be moved after they have passed.
type Cond struct {
	waiting int // goroutines that are spinning or parked, and have not been signaled
	// A spinning goroutine watches the counter signals, and needs no waiter struct. spinning counts those that have not been
	// signaled, and unclaimed counts the signals that such goroutines have yet to consume.
	spinning, unclaimed int
	signals             atomic.Uint64
	spinner             Spinner

	parked fifo.List[parking]
	spare  *waiter // not a global pool, because a channel must stay within its synctest bubble
}

// A waiter is a parked goroutine.
type waiter = fifo.Node[parking]

type parking struct {
	wake      chan struct{}
	set       *Set
	parked    bool
	nextSpare *waiter
}

// Wait unlocks mu, waits for Signal, Broadcast or the end of ctx, and locks mu again. It may wake spuriously. It returns
// an error only if it has consumed no signal, so a Signal is never lost.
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
	err = w.Value.await(ctx)
	mu.Lock()
	if w.Value.parked {
		c.dequeue(w)
	} else if err != nil {
		<-w.Value.wake
		err = nil
	}
	w.Value.set, w.Value.nextSpare, c.spare = nil, c.spare, w
	return err
}

func (w *parking) await(ctx context.Context) error {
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
		w = &waiter{Value: parking{wake: make(chan struct{}, 1)}}
	}
	c.spare, w.Value.set, w.Value.parked = w.Value.nextSpare, set, true
	c.parked.PushBack(w)
	c.waiting++
	for _, p := range set.all() {
		p.demand.Add(1)
	}
	return w
}

// dequeue removes a parked waiter. It withdraws the waiter's demand for polling at once, so that the poll which wakes the
// last waiter does not arm the CQ again.
func (c *Cond) dequeue(w *waiter) {
	c.parked.Remove(w)
	w.Value.parked = false
	c.waiting--
	w.Value.set.Release()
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
	w := c.parked.First()
	c.dequeue(w)
	wakes.Add(1)
	w.Value.wake <- struct{}{}
}
