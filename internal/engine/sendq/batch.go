package sendq

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A batch holds the staged requests. The last of them always asks for a completion.
type batch struct {
	// next has the staged requests, and spare is the slice that replaces it at the next doorbell. Each request has its own
	// copy of its SGEs and inline data, so the callers' arguments do not escape to the heap. That memory is reused.
	next, spare []work.Send
	// lastHasMore says that the last request was submitted with the mode More.
	lastHasMore               bool
	unsignaled, maxUnsignaled int  // consecutive requests that ask for no completion
	ringing                   bool // whether a goroutine is posting; it will then also post what is staged meanwhile
	doorbells                 uint64

	lastRead     Ticket
	holdsAtomics bool
	holds        fifo.Queue[hold]
}

const (
	// longestUnsignaledRun limits how many later requests a caller may have to wait for, before a completion tells it of its
	// own.
	longestUnsignaledRun = 31
	// quickBytes is the size of the largest request whose completion may stand in for those of other callers' requests.
	quickBytes = 4096
)

// stage appends a valid request of size bytes to the batch. The queue must have a free slot.
func (q *Queue) stage(r *work.Send, size uint32, mode Mode) {
	held := (size == 0 || q.holdsAtomics) && q.prepareFor(r, size, mode)
	// This request's completion implies that of the previous one, which then needs none of its own. The exception is a slow
	// request, which would keep the previous request's caller waiting.
	n := len(q.next)
	if n > 0 && !held && q.unsignaled < q.maxUnsignaled && (q.lastHasMore || q.isQuick(r.Op, size, mode)) {
		q.next[n-1].Flags |= work.Unsignaled
		q.unsignaled++
	} else {
		q.unsignaled = 0
	}
	q.lastHasMore = mode&More != 0
	q.takeSlot(r.Op, slotFor(r.Op, mode)).addSized(r, size)
	own := q.extend()
	own.ID = uint64(q.staged - 1)
	copyRequest(own, r)
}

// prepareFor stages the escape that r may need (see Terms.Escape), and adds the hold that it may need. It reports whether
// r is held.
func (q *Queue) prepareFor(r *work.Send, size uint32, mode Mode) (held bool) {
	if size == 0 && mode&(counted|isLast) == counted && q.terms.Escape != nil {
		if op, imm, needed := q.terms.Escape(r.Op, r.Imm); needed {
			q.stage(&work.Send{Op: op, Imm: imm}, 0, Control|More)
		}
	}
	if q.obstacle(r) <= q.retired {
		return false
	}
	q.addHold(r, mode)
	return true
}

// isQuick reports whether a request will complete promptly. A message without flow control may not, because the peer may
// have no buffer for it.
func (q *Queue) isQuick(op work.Op, size uint32, mode Mode) bool {
	return size <= quickBytes && mode&(More|isLast) == 0 && (q.terms.Window > 0 || !IsMessage(op))
}

// extend appends a request to the batch and returns it. The request still has the fields and buffers of its previous use.
func (b *batch) extend() *work.Send {
	n := len(b.next)
	if n == cap(b.next) {
		b.next = append(b.next, work.Send{})
	}
	b.next = b.next[:n+1]
	return &b.next[n]
}

// copyRequest copies field by field, because assigning the whole struct would make the caller's slices escape to the heap.
func copyRequest(to, from *work.Send) {
	to.Op, to.Flags, to.Imm, to.Remote = from.Op, from.Flags&^work.Unsignaled, from.Imm, from.Remote
	if from.Op > work.OpRead {
		to.Add, to.Compare, to.Swap, to.Invalidate = from.Add, from.Compare, from.Swap, from.Invalidate
	}
	if len(from.Local) > cap(to.Local) || len(from.Inline) > cap(to.Inline) {
		to.Local, to.Inline = append(to.Local[:0], from.Local...), append(to.Inline[:0], from.Inline...)
		return
	}
	to.Local, to.Inline = to.Local[:len(from.Local)], to.Inline[:len(from.Inline)]
	if size := len(from.Inline); size > 0 {
		provider.Copier()(unsafe.Pointer(unsafe.SliceData(to.Inline)), unsafe.Pointer(unsafe.SliceData(from.Inline)), uintptr(size))
	}
	for i := range from.Local { //nolint:staticcheck // For so few elements, the call that copy makes costs more.
		to.Local[i] = from.Local[i]
	}
}

// Ring posts the requests that were submitted with More.
func (q *Queue) Ring() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ring()
}

// ring posts the staged requests, up to the first hold. It releases mu while it posts. Requests that other goroutines
// stage meanwhile share the next doorbell.
func (q *Queue) ring() {
	if q.ringing {
		return
	}
	q.ringing = true
	for count := q.postable(); count > 0 && q.state == running; count = q.postable() {
		requests := q.take(count)
		q.doorbells++
		q.mu.Unlock()
		_, err := q.qp.PostSend(requests...)
		q.mu.Lock()
		q.spare = requests
		if err != nil {
			q.breakDown(err)
		}
	}
	q.ringing = false
}

// take removes the first count of the staged requests.
func (b *batch) take(count int) []work.Send {
	requests := b.next
	b.next = b.spare[:0]
	for i := count; i < len(requests); i++ {
		held := b.extend()
		*held, requests[i] = requests[i], *held // a swap, because each request owns its memory
	}
	return requests[:count]
}

func (q *Queue) breakDown(err error) {
	if q.state == running {
		q.state = stopped
		go q.broken(err)
	}
}
