package sendq

import (
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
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

	spareEntries list
	spareCount   int
}

// An unstaged is a request in the backlog.
type unstaged struct {
	request work.Send
	mode    Mode
	to      submission
}

type (
	entry = fifo.Node[unstaged]
	list  = fifo.List[unstaged]
)

// enqueue stages a valid request, or else adds it to the backlog. It does not ring the doorbell. It returns the list in
// which the request waits, or nil if the request was staged.
func (q *Queue) enqueue(r *work.Send, size uint32, s *submission, mode Mode) *list {
	if mode&(charged|inOrder) != 0 {
		if !q.uncredited.IsEmpty() || mode&charged != 0 && q.credits == 0 {
			q.uncredited.PushBack(q.newEntry(r, s, mode))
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
	e := q.newEntry(r, s, mode)
	if mode&isControl != 0 {
		q.overflow.PushFront(e)
	} else {
		q.overflow.PushBack(e)
	}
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
	e := q.spareEntries.PopFront()
	if e != nil {
		q.spareCount--
	} else {
		e = new(entry)
	}
	if s.op == nil && mode&awaited != 0 {
		s.op = q.newOp()
		s.op.last, s.op.untilStaged = s.last, s.untilStaged
	}
	copyRequest(&e.Value.request, r)
	e.Value.mode, e.Value.to = mode, *s
	q.count(e, 1)
	return e
}

// count adds an entry to the backlog's counters if sign is 1, and removes it if sign is -1.
func (q *Queue) count(e *entry, sign int) {
	q.waiting += sign
	if e.Value.mode&counted != 0 {
		q.unstagedMessages += sign
	}
	if e.Value.to.op != nil {
		e.Value.to.op.waiting += sign
	}
	if e.Value.mode&awaited == 0 {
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
	l.Remove(e)
	if l == &q.uncredited {
		q.stall.end()
	}
	q.count(e, -1)
	if q.spareCount < keptEntries {
		e.Value.to = submission{}
		q.spareEntries.PushFront(e)
		q.spareCount++
	}
}

// advance stages and posts the waiting requests for which there now are credits and slots.
func (q *Queue) advance() {
	for e := q.uncredited.First(); e != nil && (e.Value.mode&charged == 0 || q.credits > 0); e = q.uncredited.First() {
		if e.Value.mode&charged != 0 {
			q.credits--
		}
		q.uncredited.Remove(e)
		q.stall.end()
		q.overflow.PushBack(e)
	}
	for e := q.overflow.First(); e != nil && q.state == running && q.hasRoom(); e = q.overflow.First() {
		q.stage(&e.Value.request, uint32(Length(&e.Value.request)), e.Value.mode)
		q.noteStaged(&e.Value.to, e.Value.mode)
		q.discard(&q.overflow, e)
	}
	q.ring()
}

// withdraw drops those requests of op that are not staged.
func (q *Queue) withdraw(op *Op) {
	for _, l := range [...]*list{&q.overflow, &q.uncredited} {
		for e := l.First(); e != nil && op.waiting > 0; {
			next := e.Next()
			if e.Value.to.op == op {
				if l == &q.overflow && e.Value.mode&charged != 0 {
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
