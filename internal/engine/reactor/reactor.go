// Package reactor polls completion queues (CQs), and lets goroutines wait for completions.
//
// A goroutine that waits also polls, and delivers the completions of every queue pair that shares its poller. It first
// spins, if spinning has recently succeeded. It then parks, and the goroutine that reads the CQ's events polls for it. So
// completions are delivered promptly only while some goroutine waits or has called [Set.Hold]. Otherwise they are
// delivered at the next tick.
package reactor

import (
	"cmp"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()

// TickInterval is how often a reactor polls its CQs when nobody else does. It is also the unit of Sink.Tick.
const TickInterval = 250 * time.Millisecond

// A Sink receives the completions of one queue pair.
//
// Complete and Fail run in whichever goroutine is polling. For each Poller only one such call runs at a time, and no lock
// is held. They may post, poll and signal, but must not block. A goroutine that polls must not hold any lock that they
// take.
type Sink interface {
	// Complete is given completions in their order. The slice is valid during the call.
	Complete(completions []work.Completion)
	// Fail says that the CQ or the device is dead, and that no more completions will come.
	Fail(cause error)
	// Tick is called from the reactor's own goroutine. It returns the number of ticks until it wants to be called again.
	Tick() (ticks int)
}

// Config configures a Reactor. The zero value works.
type Config struct {
	// Pollers is the number of goroutines that can deliver completions at once; 1 by default.
	Pollers int
	// Spin is how long a waiter polls before it parks. If it is negative, waiters park at once. By default a waiter spins for
	// spin.Default, but only while spinning succeeds and the process has CPUs to spare.
	Spin time.Duration
	// SharedReceives is the depth of an SRQ that the queue pairs use. Each CQ has room for all of it.
	SharedReceives int
	// Stray, if set, takes the completions of queue pairs that are not attached.
	Stray func(*work.Completion)
	// Tick, if set, is called at every tick.
	Tick func()
}

// A Reactor has the pollers of one device, and one goroutine that calls them every TickInterval.
type Reactor struct {
	device    *uverbs.Device
	config    Config
	maxCQSize int
	software  bool
	pollers   []*Poller
	assigned  atomic.Uint32

	stop   chan struct{}
	ticker sync.WaitGroup
}

// New returns a reactor, which creates CQs as they are needed. The caller remains responsible for closing the device.
func New(device *uverbs.Device, config Config) (*Reactor, error) {
	attr, err := device.Attr()
	if err != nil {
		return nil, err
	}
	procs.Store(int32(runtime.GOMAXPROCS(0)))
	r := &Reactor{device: device, config: config, maxCQSize: attr.MaxCQSize, software: verbs.Caps(device).Software, stop: make(chan struct{})}
	for range cmp.Or(config.Pollers, 1) {
		r.pollers = append(r.pollers, newPoller(r))
	}
	r.ticker.Go(r.tick)
	return r, nil
}

// Pollers returns all the pollers.
func (r *Reactor) Pollers() []*Poller { return r.pollers }

// NextPoller returns each poller in turn.
func (r *Reactor) NextPoller() *Poller {
	return r.pollers[(r.assigned.Add(1)-1)%uint32(len(r.pollers))]
}

func (r *Reactor) spinLimit() time.Duration { return cmp.Or(r.config.Spin, spin.Default) }

// Flush delivers every completion that is ready. A Sink must not call Flush, Fail or Close, which would deadlock.
func (r *Reactor) Flush() {
	for _, p := range r.pollers {
		p.Flush()
	}
}

// Fail delivers the completions that are ready, passes cause to every Sink, and refuses new attachments.
func (r *Reactor) Fail(cause error) {
	for _, p := range r.pollers {
		p.Exclusively(func() {
			p.deliverAll()
			p.breakDown(cause)
		})
	}
}

// Close fails the Sinks that are left, and closes the CQs and with them their queue pairs.
func (r *Reactor) Close() error {
	close(r.stop)
	r.ticker.Wait()
	r.Fail(uverbs.ErrClosed)
	var errs []error
	for _, p := range r.pollers {
		errs = append(errs, p.closeCQs())
	}
	return errors.Join(errs...)
}

func (r *Reactor) tick() {
	ticker := time.NewTicker(TickInterval)
	defer ticker.Stop()
	var due []*Attachment
	for now := uint64(1); ; now++ {
		select {
		case <-ticker.C:
		case <-r.stop:
			return
		}
		for _, p := range r.pollers {
			due = p.appendDue(due[:0], now)
			for _, a := range due {
				a.nextTick = now + uint64(a.sink.Tick())
			}
			clear(due)
		}
		if r.config.Tick != nil {
			r.config.Tick()
		}
	}
}

func (p *Poller) appendDue(due []*Attachment, now uint64) []*Attachment {
	p.Exclusively(func() {
		p.deliverAll()
		for _, a := range p.attached {
			if a.nextTick <= now {
				due = append(due, a)
			}
		}
	})
	return due
}
