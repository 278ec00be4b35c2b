package sendq

import "github.com/pureverbs/pureverbs/work"

// A slot describes a request from when it is staged until it is retired. Its low four bits are the request's
// work.Op, and the next is its mode Copied. The protocol's own requests have the two values below instead.
type slot uint8

const (
	slotControl = 0x0f
	slotLast    = 0x1f
	slotKinds   = 0x20

	_ = slotControl - 1 - work.OpRecvWrite // every work.Op must be below slotControl
)

// slotFor needs no branch, because the modes Control and Last have all the bits of their slots set.
func slotFor(op work.Op, mode Mode) slot { return (slot(op) | slot(mode)) % slotKinds }

func (s slot) op() work.Op { return work.Op(s &^ slot(Copied)) }

// isNumbered reports whether the peer includes the request in its count of messages.
func (s slot) isNumbered() bool { return s == slotLast || IsMessage(s.op()) }

func (q *Queue) slot(id Ticket) *slot { return &q.slots[id&Ticket(len(q.slots)-1)] }

func (q *Queue) hasRoom() bool { return q.staged-q.retired < q.capacity }

// takeSlot gives a request its place in the queue. It returns the counters to which the caller must add
// the request, because a function that did both would be too large to be inlined. mu is held.
func (q *Queue) takeSlot(op work.Op, s slot) *traffic {
	id := q.staged
	*q.slot(id), q.staged = s, id+1
	if op == work.OpRead {
		q.lastRead = id + 1
	}
	return &q.traffic[s%slotKinds]
}

// stagedMessages returns how many messages have ever been staged, and how many of those are not retired. mu is held.
func (q *Queue) stagedMessages() (total uint64, pending int) {
	for s := range slot(slotKinds) {
		if s.isNumbered() {
			total += q.traffic[s].requests
		}
	}
	for id := q.retired; id < q.staged; id++ {
		if q.slot(id).isNumbered() {
			pending++
		}
	}
	return total, pending
}

// Unacknowledged returns how many of the newest messages the peer is not known to have.
// It does not count the request with the mode Last.
func (q *Queue) Unacknowledged() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	_, count := q.stagedMessages()
	count += q.unstagedMessages
	if q.hasLast && count > 0 {
		count--
	}
	return count
}
