package sendq

import (
	"math"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A notice records who must be told when a ticket's request ends.
type notice struct {
	ticket Ticket
	to     Completer // or nil
	id     uint64
	op     *Op // or nil
}

// addNotice inserts a notice in the order of tickets, for a request that was staged earlier. mu is held.
func (q *Queue) addNotice(n notice) {
	q.notices.Push(n)
	for i := q.notices.Len() - 1; i > 0 && q.notices.At(i-1).ticket > n.ticket; i-- {
		*q.notices.At(i), *q.notices.At(i - 1) = *q.notices.At(i - 1), n
	}
}

// tell delivers a notice. It releases mu while it calls the Completer.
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

// Succeeded records that the request with the given ID has succeeded, and with it all earlier requests. Only the queue
// pair's Sink may call Succeeded and Failed.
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
	if !q.overflow.IsEmpty() || q.holds.Len() > 0 {
		q.advance()
	}
	for q.notices.Len() > 0 && q.notices.At(0).ticket <= end {
		q.tell(q.notices.Pop(), nil)
	}
	q.progress.Store(uint64(end))
}

// Failed records that the request with the given ID has failed, and reports whether this is the queue's first failure. All
// earlier requests have succeeded. This request and the later ones get their error from End, once the cause is known.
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

// Stop keeps the queue from posting any more requests.
func (q *Queue) Stop() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.state = max(q.state, stopped)
}

// fetching has the operations that need a response, and so are not over when the peer has received them.
var fetching = provider.Ops(work.OpRead, work.OpFetchAdd, work.OpCompareSwap, work.OpFlush)

// Received is given the number of messages, modulo 65,536, that a closing peer says it has received. Those messages count
// as successful, even if the peer closed before its device acknowledged them. Received is called just before End.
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

// End fails every remaining request with err. The device must no longer be using their memory. End must be called under
// the rules for the queue pair's Sink.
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
		for e := l.First(); e != nil; e = l.First() {
			s, mode := e.Value.to, e.Value.mode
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

// Outcome reports whether a ticket's request has ended, and if so its error.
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

// Notify calls to when a ticket's request ends, or at once if the request has ended already.
func (q *Queue) Notify(t Ticket, to Completer) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if known, err := q.outcome(t); known {
		q.tell(notice{to: to}, err)
	} else {
		q.addNotice(notice{ticket: t, to: to})
	}
}
