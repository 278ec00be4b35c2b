package sendq

import (
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// Holds work around two faults of Linux's rxe.
//
// The responder of rxe remembers one length for all reads and writes. If a read request arrives
// again, as it does after its answer was lost, and the last write was empty, it answers without looking
// up the key: it warns, and fails the connection. The faulty device is the peer's, so on every device an
// empty write stays staged, with all that follows it, until the reads before it have completed.
//
// When a send or a write arrives again, the responder acknowledges the newest request that it has run. If
// that is an atomic, rxe's requester completes it without its result. So on rxe an atomic stays staged
// until the sends and writes before it have completed, after which none of them is sent again.

// A hold keeps a staged request, and all that follow it, from being posted.
type hold struct {
	request    Ticket // the held request's ID
	until      Ticket // the request that has to complete first
	unattended bool   // whether no caller is polling for that completion
}

var atomics = provider.Ops(work.OpFetchAdd, work.OpCompareSwap)

func isEmptyWrite(r *work.Send) bool {
	return (r.Op == work.OpWrite || r.Op == work.OpWriteImm) && Length(r) == 0
}

// mayHold is a cheap test of whether a request with op may have an obstacle. This and the following methods expect mu to
// be held.
func (q *Queue) mayHold(op work.Op) bool {
	return q.lastRead > q.retired && op != work.OpRead || q.holdsAtomics
}

// obstacle returns the last request that has to complete before r is posted, or 0.
func (q *Queue) obstacle(r *work.Send) Ticket {
	if isEmptyWrite(r) {
		return q.lastRead
	}
	if !q.holdsAtomics || !atomics.Has(r.Op) {
		return 0
	}
	for t := q.staged; t > q.retired; t-- {
		switch op := q.slot(t - 1).op(); {
		case atomics.Has(op): // an earlier atomic has already waited for the requests before it
			return 0
		case op != work.OpRead:
			return t
		}
	}
	return 0
}

// addHold holds back the request that is about to be staged.
func (q *Queue) addHold(r *work.Send, mode Mode) {
	h := hold{request: q.staged, until: q.obstacle(r), unattended: mode&awaited == 0}
	if h.unattended {
		q.countUnattended(1)
	}
	q.holds.Push(h)
}

func (q *Queue) liftHold() {
	h := q.holds.Pop()
	if h.unattended {
		q.countUnattended(-1)
	}
}

// postable returns how many of the staged requests may go to the device now.
func (q *Queue) postable() int {
	for q.holds.Len() > 0 {
		if first := q.holds.At(0); first.until > q.retired {
			return len(q.next) - int(q.staged-first.request)
		}
		q.liftHold()
	}
	return len(q.next)
}
