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
	to   Completer // or nil
	id   uint64
	op   *Op    // or nil; an awaited submission gets one when a request has to wait
	last Ticket // of the requests that are staged
}

// ErrSealed is for a message that follows Seal.
var ErrSealed = fault.Explain(uverbs.ErrClosed, "no message can follow Shutdown")

const messageOps = 1<<work.OpSend | 1<<work.OpSendImm | 1<<work.OpWriteImm | 1<<work.OpSendInvalidate

// IsMessage reports whether op uses up a receive at the peer.
func IsMessage(op work.Op) bool { return uint16(messageOps)>>op&1 != 0 }

// Length returns the bytes that r moves.
func Length(r *work.Send) uint64 {
	n := uint64(len(r.Inline))
	for i := range r.Local {
		n += uint64(r.Local[i].Len)
	}
	return n
}

// Submit hands over a request, which it may change. If it returns nil, to is called once, unless it is nil.
func (q *Queue) Submit(r *work.Send, to Completer, id uint64, mode Mode) error {
	s := submission{to: to, id: id}
	q.mu.Lock()
	err := q.submit(r, &s, mode)
	q.mu.Unlock()
	return err
}

// submit expects mu to be held, as does all below.
//
// A request that has nothing to wait for is neither copied nor checked here. It is posted under
// mu, so that it can be taken back if the queue pair refuses it as malformed.
func (q *Queue) submit(r *work.Send, s *submission, mode Mode) error {
	plain := !q.mustHold(r)
	if IsMessage(r.Op) && mode&(Control|Last) == 0 {
		size := Length(r)
		if err := q.admitMessage(r.Op, size); err != nil {
			return err
		}
		mode |= q.messageMode
		plain = plain && size > 0 && (mode&charged == 0 || q.credits > 0) // an empty one may need an escape
	}
	if !plain || mode&(More|Last|shared) != 0 || !q.isIdle() {
		return q.submitIndirectly(r, s, mode)
	}

	r.ID, r.Flags = uint64(q.staged), r.Flags&^work.Unsignaled
	if _, err := q.qp.PostSend(unsafe.Slice(r, 1)...); err != nil {
		if errors.Is(err, uverbs.ErrInvalid) || errors.Is(err, uverbs.ErrUnsupported) {
			return err
		}
		q.breakDown(err)
		return q.submitIndirectly(r, s, mode) // so that it ends with the connection's error
	}
	if mode&charged != 0 {
		q.credits--
	}
	q.takeSlot(r.Op, mode)
	s.last = q.staged
	if s.to != nil {
		q.notices.Push(notice{ticket: q.staged, to: s.to, id: s.id})
	}
	return nil
}

// isIdle reports whether a request can go straight to the device. While the backlog holds any, there is no room.
func (q *Queue) isIdle() bool {
	return q.state == running && q.hasRoom() && !q.ringing && len(q.next) == 0
}

func (q *Queue) submitIndirectly(r *work.Send, s *submission, mode Mode) error {
	if q.state == ended {
		return q.err
	}
	if _, err := q.rules.Check(r); err != nil {
		return err
	}
	if mode&Last != 0 {
		mode, q.hasLast = mode|counted|inOrder, true
	}
	// Room comes only from requests that are posted.
	if waits := q.enqueue(r, s, mode) != nil; waits || mode&(More|shared) == 0 {
		q.ring()
	}
	return nil
}
