package sendq

import (
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// MaxBacklog limits the backlog: Start refuses new requests while this many are waiting.
const MaxBacklog = 1 << 16

var errBacklogFull = fault.ExceededAs(uverbs.ErrQueueFull, "backlog", MaxBacklog+1, MaxBacklog,
	"%d requests that were started still wait for room or for the peer; wait for some of them first", MaxBacklog)

// keptEntries limits how many unused entries are kept for reuse, so that a burst does not hold its memory for ever.
const keptEntries = 1024

// backlog holds the requests that are not staged yet. Every function in this file expects the queue's lock to be held.
type backlog struct {
	// uncredited has entries only while its first request needs a credit and there is none. overflow has entries only while
	// the queue has no free slot.
	uncredited, overflow list
	waiting              int
	unstagedMessages     int // messages in the backlog; after End, those that were never staged
	// unattended counts the entries and holds for which no caller is waiting, and so polling. While there are any, the queue
	// has its pollers deliver completions by themselves (see reactor.Set.Hold).
	unattended int

	spareEntries *entry
	spareCount   int
}

type entry struct {
	request    work.Send
	mode       Mode
	to         submission
	prev, next *entry
}

type list struct{ first, last *entry }

// insert puts e before another entry, or at the end for nil.
func (l *list) insert(e, before *entry) {
	e.next = before
	if before != nil {
		e.prev, before.prev = before.prev, e
	} else {
		e.prev, l.last = l.last, e
	}
	if e.prev != nil {
		e.prev.next = e
	} else {
		l.first = e
	}
}

func (l *list) remove(e *entry) {
	if e.prev != nil {
		e.prev.next = e.next
	} else {
		l.first = e.next
	}
	if e.next != nil {
		e.next.prev = e.prev
	} else {
		l.last = e.prev
	}
}

// enqueue stages a valid request, or else adds it to the backlog. It does not ring the doorbell. It returns the list in
// which the request waits, or nil if the request was staged.
func (q *Queue) enqueue(r *work.Send, size uint32, s *submission, mode Mode) *list {
	if mode&(charged|inOrder) != 0 {
		if q.uncredited.first != nil || mode&charged != 0 && q.credits == 0 {
			q.uncredited.insert(q.newEntry(r, s, mode), nil)
			q.stall.begin()
			q.creditFreed.Broadcast() // callers that wait for a credit now queue behind this request
			return &q.uncredited
		}
		if mode&charged != 0 {
			q.credits--
		}
	}
	if q.state == running && q.hasRoom() {
		q.stage(r, size, mode)
		q.noteStaged(s, mode)
		return nil
	}
	var before *entry
	if mode&Control != 0 {
		before = q.overflow.first
	}
	q.overflow.insert(q.newEntry(r, s, mode), before)
	return &q.overflow
}

// noteStaged is called after a request was staged. It records who must be told when the request ends.
func (q *Queue) noteStaged(s *submission, mode Mode) {
	s.last = q.staged
	if s.to != nil || s.op != nil {
		q.noteListeners(s, mode)
	}
}

func (q *Queue) noteListeners(s *submission, mode Mode) {
	if s.op != nil {
		s.op.last = q.staged
	}
	if mode&partial != 0 {
		return
	}
	n := notice{ticket: q.staged, to: s.to, id: s.id, op: s.op}
	if s.op != nil && s.op.untilStaged {
		s.op.finish(nil)
		n.op = nil
	}
	if n.to != nil || n.op != nil {
		q.notices.Push(n)
	}
}

func (q *Queue) newEntry(r *work.Send, s *submission, mode Mode) *entry {
	e := q.spareEntries
	if e != nil {
		q.spareEntries = e.next
		q.spareCount--
	} else {
		e = new(entry)
	}
	if s.op == nil && mode&awaited != 0 {
		s.op = q.newOp()
		s.op.last, s.op.untilStaged = s.last, s.untilStaged
	}
	copyRequest(&e.request, r)
	e.mode, e.to = mode, *s
	q.count(e, 1)
	return e
}

// count adds an entry to the backlog's counters if sign is 1, and removes it if sign is -1.
func (q *Queue) count(e *entry, sign int) {
	q.waiting += sign
	if e.mode&counted != 0 {
		q.unstagedMessages += sign
	}
	if e.to.op != nil {
		e.to.op.waiting += sign
	}
	if e.mode&awaited == 0 {
		q.countUnattended(sign)
	}
}

func (q *Queue) countUnattended(sign int) {
	q.unattended += sign
	if q.unattended == 0 {
		q.set.Release()
	} else if q.unattended == 1 && sign > 0 {
		q.set.Hold()
	}
}

func (q *Queue) discard(l *list, e *entry) {
	l.remove(e)
	if l == &q.uncredited {
		q.stall.end()
	}
	q.count(e, -1)
	if q.spareCount < keptEntries {
		e.to, e.next, q.spareEntries = submission{}, q.spareEntries, e
		q.spareCount++
	}
}

// advance stages and posts the waiting requests for which there now are credits and slots.
func (q *Queue) advance() {
	for e := q.uncredited.first; e != nil && (e.mode&charged == 0 || q.credits > 0); e = q.uncredited.first {
		if e.mode&charged != 0 {
			q.credits--
		}
		q.uncredited.remove(e)
		q.stall.end()
		q.overflow.insert(e, nil)
	}
	for e := q.overflow.first; e != nil && q.state == running && q.hasRoom(); e = q.overflow.first {
		q.stage(&e.request, uint32(Length(&e.request)), e.mode)
		q.noteStaged(&e.to, e.mode)
		q.discard(&q.overflow, e)
	}
	q.ring()
}

// withdraw drops those requests of op that are not staged.
func (q *Queue) withdraw(op *Op) {
	for _, l := range [...]*list{&q.overflow, &q.uncredited} {
		for e := l.first; e != nil && op.waiting > 0; {
			next := e.next
			if e.to.op == op {
				if l == &q.overflow && e.mode&charged != 0 {
					q.credits++
				}
				q.discard(l, e)
			}
			e = next
		}
	}
	q.advance()
	q.announceCredits()
}
