package reactor

import (
	"errors"
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A sharedCQ is a CQ, and a count of its entries that are reserved for queue pairs. Every request that can be pending has
// an entry reserved, so the CQ never overruns.
type sharedCQ struct {
	cq             *uverbs.CQ
	size, reserved int
	next           *sharedCQ // in the poller's list; only the goroutine with the poller's turn uses it
}

// An Attachment is one queue pair's share of a Poller. Reserve creates it, Attach connects it to a Sink, and Detach ends
// it.
type Attachment struct {
	number   uint32
	sink     Sink
	nextTick uint64 // only the ticking goroutine uses it
	index    int    // in the poller's list

	poller *Poller
	queue  *sharedCQ
	size   int
}

// Reserve sets aside CQ entries for the given number of completions, for a queue pair that is about to be created.
func (p *Poller) Reserve(completions int) (*Attachment, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if cause := p.broken.Load(); cause != nil {
		return nil, *cause
	}
	queue := p.findCQ(completions)
	if queue == nil {
		var err error
		if queue, err = p.addCQ(completions); err != nil {
			return nil, err
		}
	}
	queue.reserved += completions
	return &Attachment{poller: p, queue: queue, size: completions}, nil
}

// findCQ returns a CQ that has enough unreserved entries, and enlarges the last CQ if necessary. It returns nil if that
// fails.
func (p *Poller) findCQ(completions int) *sharedCQ {
	largest := p.reactor.maxCQSize
	for i, queue := range p.queues {
		wanted := queue.reserved + completions
		// Doubling keeps the total cost of resizing linear. If it fails, the caller tries a new CQ, and reports that error.
		if wanted > queue.size && wanted <= largest && i == len(p.queues)-1 && queue.cq.Resize(min(max(2*queue.size, wanted), largest)) == nil {
			queue.size = queue.cq.Config().Size
		}
		if wanted <= queue.size {
			return queue
		}
	}
	return nil
}

func (p *Poller) addCQ(completions int) (*sharedCQ, error) {
	r := p.reactor
	size := completions + r.config.SharedReceives
	if size > r.maxCQSize {
		return nil, fault.Exceeded("Size", size, r.maxCQSize, "the connection needs room for %d completions, and the device's CQs hold %d; lower its depths", size, r.maxCQSize)
	}
	cq, err := r.device.NewCQ(uverbs.CQConfig{Size: size})
	if err != nil {
		return nil, fmt.Errorf("make room for completions: %w", err)
	}
	queue := &sharedCQ{cq: cq, size: cq.Config().Size, reserved: r.config.SharedReceives}
	p.queues = append(p.queues, queue)
	verbs.OnEvent(cq, p.takeEvent)
	p.Exclusively(func() {
		if p.broken.Load() == nil {
			p.polled, queue.next = queue, p.polled
			p.cqs.Store(new(append(slices.Clone(*p.cqs.Load()), cq)))
		}
	})
	p.armed.Store(false)
	p.armIfWanted()
	return queue, nil
}

func (p *Poller) closeCQs() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	var errs []error
	for _, queue := range p.queues {
		errs = append(errs, queue.cq.Close())
	}
	return errors.Join(errs...)
}

// CQ returns the queue for the queue pair's sends and receives.
func (a *Attachment) CQ() *uverbs.CQ { return a.queue.cq }

// Poller returns the poller.
func (a *Attachment) Poller() *Poller { return a.poller }

// Attach routes the completions of the queue pair with the given number to sink. A Sink must not call Attach or Detach.
func (a *Attachment) Attach(number uint32, sink Sink) (err error) {
	p := a.poller
	p.Exclusively(func() {
		// An earlier queue pair with the same number may have left completions, which must not go to the new sink.
		p.deliverAll()
		if cause := p.broken.Load(); cause != nil {
			err = *cause
			return
		}
		a.number, a.sink, a.index = number, sink, len(p.attached)
		p.byNumber[number], p.recent[number%recentSize], p.attached = a, a, append(p.attached, a)
	})
	return err
}

// Detach is called after the queue pair was closed, and frees its CQ entries. It delivers the remaining completions. It
// then calls last, if that is not nil, under the rules for a Sink. The Sink may still get one more Tick.
func (a *Attachment) Detach(last func()) {
	p := a.poller
	p.Exclusively(func() {
		if a.sink != nil {
			p.deliverAll()
			p.forget(a)
		}
		if last != nil {
			last()
		}
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	a.queue.reserved -= a.size
}

func (p *Poller) forget(a *Attachment) {
	if p.byNumber[a.number] == a { // a new queue pair may have the number by now
		delete(p.byNumber, a.number)
	}
	p.recent[a.number%recentSize] = nil
	end := len(p.attached) - 1
	moved := p.attached[end]
	p.attached[a.index], moved.index = moved, a.index
	p.attached = slices.Delete(p.attached, end, end+1)
}
