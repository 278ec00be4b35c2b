package uverbs

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/work"
)

const maxQueuedEvents = 1024

// A subject is a queue that events can name.
type subject interface {
	// react handles an event about the queue, and names the queue in it.
	react(*Event)
	// kill fails the queue for good.
	kill(reason error)
}

// An eventHub leads a device's events to their subjects and to the listeners.
type eventHub struct {
	reader sync.WaitGroup
	closed atomic.Bool

	// mu is taken under a CQ's lock, so nothing else is locked under it.
	mu        sync.Mutex
	listeners map[*listener]struct{}
	ended     bool
	// Handles are never reused, so a late event about a closed queue finds nothing.
	lastHandle uint64
	subjects   map[uint64]subject
	qps        map[uint32]*QP
}

type listener struct {
	changed sync.Cond
	queue   []Event
	missed  int
	ended   bool
}

// newHandle returns the number by which the kernel is to name a queue in events.
func (h *eventHub) newHandle() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastHandle++
	return h.lastHandle
}

// adopt starts to route events to a queue that is ready for them.
func (d *Device) adopt(handle uint64, s subject) {
	h := &d.events
	h.mu.Lock()
	if h.subjects == nil {
		h.subjects, h.qps = map[uint64]subject{}, map[uint32]*QP{}
	}
	h.subjects[handle] = s
	if q, isQP := s.(*QP); isQP {
		h.qps[q.number] = q
	}
	h.mu.Unlock()
	if err := d.lostErr(); err != nil {
		s.kill(err)
	}
}

func (h *eventHub) disown(handle uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if q, isQP := h.subjects[handle].(*QP); isQP && h.qps[q.number] == q {
		delete(h.qps, q.number)
	}
	delete(h.subjects, handle)
}

// requestFailed tells a queue pair of one of its failed completions.
func (h *eventHub) requestFailed(c work.Completion) {
	h.mu.Lock()
	q := h.qps[c.QPN]
	h.mu.Unlock()
	if q != nil {
		q.requestFailed(&c)
	}
}

func (d *Device) readEvents() {
	var desc abi.AsyncEventDesc
	for {
		if _, err := d.kernel.Async.Read(kernel.Bytes(&desc)); err != nil {
			if !d.events.closed.Load() {
				d.lose(eventsEnded(err))
			}
			return
		}
		event := Event{Type: EventType(1 + desc.EventType)}
		switch event.Type {
		case EventDeviceLost:
			d.lose(errDeviceFailed)
			return
		case EventPortActive, EventPortDown, EventGIDChange, EventLIDChange, EventPKeyChange, EventSMChange, EventClientReregister:
			event.Port = int(desc.Element)
			d.forgetPartitions()
		default:
			d.events.mu.Lock()
			s := d.events.subjects[desc.Element]
			d.events.mu.Unlock()
			if s == nil {
				continue
			}
			s.react(&event)
		}
		d.events.publish(event)
	}
}

func eventsEnded(err error) error {
	return fmt.Errorf("%w: its events ended (%w); close it, and see the kernel log", ErrDeviceLost, err)
}

var errDeviceFailed = fault.Explain(ErrDeviceLost,
	"RDMA device lost: it failed, was unplugged or deleted, or its driver was unloaded; close it, see the kernel log, and open it again when it is back")

func (d *Device) removed() {
	d.lose(fault.Explain(ErrDeviceLost, "RDMA device lost: it is being deleted, which may wait for this process; close it"))
}

// lose fails every queue, because the device will complete nothing more and wake nobody.
func (d *Device) lose(reason error) {
	if !d.lost.CompareAndSwap(nil, &reason) {
		return
	}
	d.events.mu.Lock()
	subjects := slices.Collect(maps.Values(d.events.subjects))
	d.events.mu.Unlock()
	// The CQs come last, so that a goroutine that they wake finds its posts refused.
	for _, cqs := range [...]bool{false, true} {
		for _, s := range subjects {
			if _, isCQ := s.(*CQ); isCQ == cqs {
				s.kill(reason)
			}
		}
	}
	d.events.publish(Event{Type: EventDeviceLost})
	d.events.endListeners()
}

func (h *eventHub) publish(event Event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for l := range h.listeners {
		if len(l.queue) >= maxQueuedEvents && event.Type != EventDeviceLost {
			l.missed++
			continue
		}
		event.Missed, l.missed = l.missed, 0
		l.queue = append(l.queue, event)
		l.changed.Signal()
	}
}

func (h *eventHub) listen() *listener {
	h.mu.Lock()
	defer h.mu.Unlock()
	l := &listener{changed: sync.Cond{L: &h.mu}, ended: h.ended}
	if h.listeners == nil {
		h.listeners = map[*listener]struct{}{}
	}
	h.listeners[l] = struct{}{}
	return l
}

// next waits for l's next event. Those that are queued still come after the end.
func (h *eventHub) next(l *listener) (Event, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for len(l.queue) == 0 {
		if l.ended {
			return Event{}, false
		}
		l.changed.Wait()
	}
	event := l.queue[0]
	l.queue = l.queue[1:]
	return event, true
}

func (h *eventHub) forget(l *listener) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.listeners, l)
	l.ended = true
	l.changed.Broadcast()
}

func (h *eventHub) endListeners() {
	h.mu.Lock()
	h.ended = true
	listeners := slices.Collect(maps.Keys(h.listeners))
	h.mu.Unlock()
	for _, l := range listeners {
		h.forget(l)
	}
}

// end is called once the event stream is closed.
func (h *eventHub) end() {
	h.reader.Wait()
	h.endListeners()
}
