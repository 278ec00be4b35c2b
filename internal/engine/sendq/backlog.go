package sendq

import (
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// MaxBacklog is the number of waiting requests from which Start refuses more.
const MaxBacklog = 1 << 16

var errBacklogFull = fault.ExceededAs(uverbs.ErrQueueFull, "backlog", MaxBacklog+1, MaxBacklog,
	"%d requests that were started still wait for room or for the peer; wait for some of them first", MaxBacklog)

// keptEntries bounds the memory that a burst leaves behind.
const keptEntries = 1024

// backlog holds the requests that are not staged yet. The queue's lock is held in all of this file.
type backlog struct {
	// uncredited is empty unless its first request needs a credit, and there is none. overflow is empty while there is room.
	uncredited, overflow list
	waiting              int
	unstagedMessages     int // after the end, those that never were
	// unattended counts the entries and holds for which nobody waits. While there are any, the queue holds its pollers.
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

// enqueue takes a valid request as far as it can go without a doorbell. It returns the list in which that waits, or nil if it is staged.
func (q *Queue) enqueue(r *work.Send, size uint32, s *submission, mode Mode) *list {
	if mode&(charged|inOrder) != 0 {
		if q.uncredited.first != nil || mode&charged != 0 && q.credits == 0 {
			q.uncredited.insert(q.newEntry(r, s, mode), nil)
			q.stall.begin()
			q.creditFreed.Broadcast() // they line up behind it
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

// noteStaged follows the staging of a request, and notes who is to hear of its end.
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

// count adds an entry to the totals, or with -1 takes it out.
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

// advance moves on the requests for which there are credits and room now, and posts them.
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
