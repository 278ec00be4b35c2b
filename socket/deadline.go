package socket

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// A deadline is the context.Context with which one direction of a stream waits in the engine.
//
// Unlike other contexts, it can become live again after it has expired, without allocating. Its Done channel is therefore
// never closed, but gets a token, which may be stale. That works for one waiter at a time, if the waiter checks Err after
// waking, as the engine's waiters do.
type deadline struct {
	wake chan struct{}
	err  atomic.Pointer[error]

	mu    sync.Mutex
	when  time.Time // zero for none
	timer *time.Timer
	ended bool
}

func newDeadline() *deadline { return &deadline{wake: make(chan struct{}, 1)} }

func (*deadline) Deadline() (time.Time, bool) { return time.Time{}, false }
func (*deadline) Value(any) any               { return nil }
func (d *deadline) Done() <-chan struct{}     { return d.wake }

func (d *deadline) Err() error {
	if err := d.err.Load(); err != nil {
		return *err
	}
	return nil
}

func (d *deadline) set(when time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.when = when
	d.update()
}

// update brings the error and the timer in line with when. mu is held.
func (d *deadline) update() {
	if d.ended {
		return
	}
	if d.when.IsZero() {
		d.stopTimer()
		d.err.Store(nil)
		return
	}
	left := time.Until(d.when)
	if left <= 0 {
		d.interrupt(&os.ErrDeadlineExceeded)
		return
	}
	d.err.Store(nil)
	if d.timer == nil {
		d.timer = time.AfterFunc(left, d.expire)
	} else {
		d.timer.Reset(left)
	}
}

// expire looks at the clock again, since the deadline may have moved as the timer fired.
func (d *deadline) expire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.update()
}

// end makes all waits fail with err from now on. A later call replaces that error only with net.ErrClosed.
func (d *deadline) end(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.ended || err == net.ErrClosed {
		d.ended = true
		d.interrupt(&err)
	}
}

func (d *deadline) interrupt(err *error) {
	d.stopTimer()
	d.err.Store(err)
	poke(d.wake)
}

func (d *deadline) stopTimer() {
	if d.timer != nil {
		d.timer.Stop()
	}
}

func poke(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
