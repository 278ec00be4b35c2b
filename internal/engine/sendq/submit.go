package sendq

import (
	"errors"
	"math"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Mode changes how a request is treated. The queue always sets a request's ID and its flag work.Unsignaled itself.
type Mode uint16

// The modes. Their low five bits go into the request's slot (see slotFor).
const (
	// Control is for the protocol's own requests, which need no credit and go ahead of all that wait.
	Control = isControl | slotControl
	// Last is for the request that ends this side's messages. It counts as a message and follows all the others, but needs no credit.
	Last = isLast | slotLast
	// Copied says, for the statistics, that the request's SGEs name a copy of the program's memory.
	Copied Mode = 0x10
)

const (
	// More postpones the doorbell, until the caller submits another request or calls Ring.
	More Mode = slotKinds << iota
	// Reserved uses up the credit that Reserve has set aside.
	Reserved

	isControl
	isLast
	counted // the request is one of the program's messages, or has the mode Last
	charged // the request needs a credit
	inOrder // the request must not overtake the uncredited requests
	partial // more requests of the same submission follow
	shared  // the caller will ring the doorbell later, unless another caller has
	awaited // the caller waits for the request, and so polls
)

// notStaged stands in for the ticket of a request that is still in the backlog. HasSucceeded is never true for it.
const notStaged = Ticket(math.MaxUint64)

// A submission records who must be told when the requests of one call end.
type submission struct {
	to          Completer // or nil
	id          uint64
	op          *Op    // or nil; an awaited submission gets one when a request has to wait
	last        Ticket // the newest of its staged requests
	untilStaged bool   // the setting for its Op
}

// ErrSealed is the error for a message that is submitted after Seal.
var ErrSealed = fault.Explain(uverbs.ErrClosed, "no message can follow Shutdown")

const messageOps = 1<<work.OpSend | 1<<work.OpSendImm | 1<<work.OpWriteImm | 1<<work.OpSendInvalidate

// IsMessage reports whether op uses up a receive at the peer.
func IsMessage(op work.Op) bool { return uint64(messageOps)>>(op%64)&1 != 0 }

// Length returns the bytes that r moves.
func Length(r *work.Send) uint64 {
	n := uint64(len(r.Inline))
	for i := range r.Local {
		n += uint64(r.Local[i].Len)
	}
	return n
}

// Submit submits a request without blocking, and may modify it. If Submit returns nil and to is not nil, to is called
// exactly once, with id.
func (q *Queue) Submit(r *work.Send, to Completer, id uint64, mode Mode) (err error) {
	q.mu.Lock()
	if !q.tryPost(r, mode) {
		err = q.submit(r, &submission{to: to, id: id}, mode)
	} else if to != nil {
		*q.notices.Extend() = notice{ticket: q.staged, to: to, id: id}
	}
	q.mu.Unlock()
	return err
}

// tryPost is the fast path: it posts a request that has nothing to wait for, without copying it, and leaves the checks to
// the provider. If it returns false, which it also does for a malformed request, the caller must use submit. This and the
// following methods expect mu to be held.
func (q *Queue) tryPost(r *work.Send, mode Mode) bool {
	if mode&(More|isLast|shared) != 0 || !q.isIdle() {
		return false
	}
	if q.mayHold(r.Op) {
		if q.obstacle(r) > q.retired {
			return false
		}
	}
	if IsMessage(r.Op) && mode&isControl == 0 {
		// An empty message may need an escape.
		if Length(r)-1 >= uint64(q.terms.MaxMessage) || q.sealed || q.lacksCredit() {
			return false
		}
		mode |= q.messageMode
	}
	r.ID = uint64(q.staged)
	r.Flags &^= work.Unsignaled
	if _, err := q.qp.PostSend((*[1]work.Send)(unsafe.Pointer(r))[:]...); err != nil {
		q.takeRefusal(err)
		return false
	}
	if mode&charged != 0 {
		q.credits--
	}
	q.takeSlot(r.Op, slotFor(r.Op, mode)).add(r)
	return true
}

// takeRefusal handles an error from PostSend. A malformed request leaves the queue working, and any other error stops it.
func (q *Queue) takeRefusal(err error) {
	if !errors.Is(err, uverbs.ErrInvalid) && !errors.Is(err, uverbs.ErrUnsupported) {
		q.breakDown(err)
	}
}

// isIdle reports whether a request can go straight to the device. It need not look at overflow, which has entries only
// while no slot is free.
func (q *Queue) isIdle() bool {
	return q.state == running && q.hasRoom() && !q.ringing && len(q.next) == 0
}

// submit checks a request, and then posts it, stages it, or adds it to the backlog.
func (q *Queue) submit(r *work.Send, s *submission, mode Mode) error {
	if q.state == ended {
		return q.err
	}
	checked, err := q.rules.Check(r)
	if err != nil {
		return err
	}
	if mode&isLast != 0 {
		mode, q.hasLast = mode|counted|inOrder, true
	} else if IsMessage(r.Op) && mode&isControl == 0 {
		if err := q.admitMessage(r.Op, uint64(checked.Len)); err != nil {
			return err
		}
		mode |= q.messageMode
	}
	// If the request has to wait, ring even with More: only posted requests complete and free their slots.
	if waits := q.enqueue(r, checked.Len, s, mode) != nil; waits || mode&(More|shared) == 0 {
		q.ring()
	}
	return nil
}
