package sendq

import (
	"math"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A notice is who is to hear that a ticket's request has ended.
type notice struct {
	ticket Ticket
	to     Completer // or nil
	id     uint64
	op     *Op // or nil
}

// addNotice keeps the order for a notice that comes after its request was staged. mu is held.
func (q *Queue) addNotice(n notice) {
	q.notices.Push(n)
	for i := q.notices.Len() - 1; i > 0 && q.notices.At(i-1).ticket > n.ticket; i-- {
		*q.notices.At(i), *q.notices.At(i - 1) = *q.notices.At(i - 1), n
	}
}

// tell lets go of mu around a Completer.
func (q *Queue) tell(n notice, err error) {
	if n.to != nil {
		q.mu.Unlock()
		n.to.Complete(n.id, err)
		q.mu.Lock()
	}
	if n.op != nil {
		n.op.finish(err)
	}
}

// Succeeded takes the completion of a request that has succeeded, as all before it have. Only the queue pair's Sink may call it, or Failed.
func (q *Queue) Succeeded(id uint64) {
	q.mu.Lock()
	switch {
	case q.state >= failed:
	case q.waiting+q.holds.Len()+q.notices.Len() > 0:
		q.retire(Ticket(id + 1))
	default:
		q.retired = Ticket(id + 1)
		q.progress.Store(id + 1)
	}
	q.mu.Unlock()
}

func (q *Queue) retire(end Ticket) {
	q.retired = end
	if q.overflow.first != nil || q.holds.Len() > 0 {
		q.advance()
	}
	for q.notices.Len() > 0 && q.notices.At(0).ticket <= end {
		q.tell(q.notices.Pop(), nil)
	}
	q.progress.Store(uint64(end))
}

// Failed takes the completion of a request that has failed, and reports whether it is the first.
// Those before it have succeeded. It and the rest wait for End, when the cause is known.
func (q *Queue) Failed(id uint64) (first bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.state >= failed {
		return false
	}
	q.state = failed
	q.retire(max(Ticket(id), q.retired))
	return true
}

// Stop posts nothing more.
func (q *Queue) Stop() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.state = max(q.state, stopped)
}

// fetching is the operations that are not over when the peer has received them.
var fetching = provider.Ops(work.OpRead, work.OpFetchAdd, work.OpCompareSwap, work.OpFlush)

// Received takes a closing peer's count of the messages that it has, modulo 65,536. They have
// succeeded, although the peer may have gone before its acknowledgement. It comes just before End.
func (q *Queue) Received(messages uint16) {
	q.mu.Lock()
	defer q.mu.Unlock()
	total, pending := q.stagedMessages()
	number := uint16(total) - uint16(pending)
	for id := q.retired; id < q.staged && !fetching.Has(q.slot(id).op()); id++ {
		if !q.slot(id).isNumbered() {
			continue
		}
		number++
		if number == messages {
			q.retire(id + 1)
			return
		}
	}
}

// End fails all that is left, once the device has let go of its memory. It runs as the queue pair's Sink would.
func (q *Queue) End(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.state, q.err = ended, err
	for q.holds.Len() > 0 {
		q.liftHold()
	}
	for q.notices.Len() > 0 {
		q.tell(q.notices.Pop(), err)
	}
	for _, l := range [...]*list{&q.overflow, &q.uncredited} {
		for e := l.first; e != nil; e = l.first {
			s, mode := e.to, e.mode
			q.discard(l, e)
			if mode&counted != 0 {
				q.unstagedMessages++
			}
			if s.op != nil {
				s.op.cutShort = true
			}
			if mode&partial == 0 {
				q.tell(notice{to: s.to, id: s.id, op: s.op}, err)
			}
		}
	}
	q.takeOnCredits()
	q.progress.Store(math.MaxUint64)
	q.creditFreed.Broadcast()
	q.creditsRose.Broadcast()
}

// Outcome returns what became of a ticket's request, if anything has.
func (q *Queue) Outcome(t Ticket) (known bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.outcome(t)
}

func (q *Queue) outcome(t Ticket) (known bool, err error) {
	switch {
	case q.state == ended && t > q.retired:
		return true, q.err
	case q.state == ended:
		return true, nil
	}
	return q.HasSucceeded(t), nil
}

// Notify has to hear of the end of a ticket's request, at once if that has been.
func (q *Queue) Notify(t Ticket, to Completer) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if known, err := q.outcome(t); known {
		q.tell(notice{to: to}, err)
	} else {
		q.addNotice(notice{ticket: t, to: to})
	}
}
