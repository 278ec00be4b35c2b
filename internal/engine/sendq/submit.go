package sendq

import (
	"errors"
	"math"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Mode changes how a request is treated. IDs and the flag work.Unsignaled are the queue's, whatever the caller has set.
type Mode uint16

// The modes.
const (
	// More leaves the doorbell to a later request of the caller's, or to Ring.
	More Mode = 1 << iota
	// Reserved uses up the credit that Reserve has set aside.
	Reserved
	// Control is for the protocol's own messages, which need no credit and go ahead of all that wait.
	Control
	// Last is for the end of the messages. It counts as one and follows them all, but needs no credit.
	Last
	// Copied says, for the statistics, that the request's SGEs name a copy of the program's memory.
	Copied

	counted // a message of the program's, or the last
	charged // it needs a credit
	inOrder // it does not overtake the uncredited requests
	partial // its submission goes on
	shared  // the caller rings later, if nobody else has
	awaited // the caller waits for it, and so polls
)

// notStaged is the ticket of a request that has none yet, and never succeeds.
const notStaged = Ticket(math.MaxUint64)

// A submission is who is to hear of the end of some requests.
type submission struct {
	to          Completer // or nil
	id          uint64
	op          *Op    // or nil; an awaited submission gets one when a request has to wait
	last        Ticket // of the requests that are staged
	untilStaged bool   // for its op
}

// ErrSealed is for a message that follows Seal.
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

// Submit hands over a request, which it may change. If it returns nil, to is called once, unless it is nil.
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

// tryPost posts a request that has nothing to wait for, and is then neither copied nor checked here. If it returns false,
// as it does for a malformed one too, submit has to take the request. mu is held, here and below.
func (q *Queue) tryPost(r *work.Send, mode Mode) bool {
	if mode&(More|Last|shared) != 0 || !q.isIdle() || q.mayHold(r.Op) && q.obstacle(r) > q.retired {
		return false
	}
	if IsMessage(r.Op) && mode&Control == 0 {
		// An empty message may need an escape.
		if Length(r)-1 >= uint64(q.terms.MaxMessage) || q.sealed || q.lacksCredit() {
			return false
		}
		mode |= q.messageMode
	}
	r.ID, r.Flags = uint64(q.staged), r.Flags&^work.Unsignaled
	if _, err := q.qp.PostSend(unsafe.Slice(r, 1)...); err != nil {
		q.takeRefusal(err)
		return false
	}
	if mode&charged != 0 {
		q.credits--
	}
	q.takeSlot(r, slotFor(r.Op, mode))
	return true
}

// takeRefusal lets the queue go on only after a request that was malformed.
func (q *Queue) takeRefusal(err error) {
	if !errors.Is(err, uverbs.ErrInvalid) && !errors.Is(err, uverbs.ErrUnsupported) {
		q.breakDown(err)
	}
}

// isIdle reports whether a request can go straight to the device. While the backlog holds any, there is no room.
func (q *Queue) isIdle() bool {
	return q.state == running && q.hasRoom() && !q.ringing && len(q.next) == 0
}

// submit checks a request, and takes it as far as it can go.
func (q *Queue) submit(r *work.Send, s *submission, mode Mode) error {
	if q.state == ended {
		return q.err
	}
	checked, err := q.rules.Check(r)
	if err != nil {
		return err
	}
	if mode&Last != 0 {
		mode, q.hasLast = mode|counted|inOrder, true
	} else if IsMessage(r.Op) && mode&Control == 0 {
		if err := q.admitMessage(r.Op, uint64(checked.Len)); err != nil {
			return err
		}
		mode |= q.messageMode
	}
	// Room comes only from requests that are posted.
	if waits := q.enqueue(r, checked.Len, s, mode) != nil; waits || mode&(More|shared) == 0 {
		q.ring()
	}
	return nil
}
