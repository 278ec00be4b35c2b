package sendq

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A batch is the staged requests. The last of them always asks for a completion.
type batch struct {
	// The requests own their elements and inline data, so that callers' arguments stay on their stacks, and keep that memory for reuse.
	next, spare []work.Send
	// lastHasMore says that the last request's own caller has more to come.
	lastHasMore               bool
	unsignaled, maxUnsignaled int  // requests in a row
	ringing                   bool // whether a goroutine is posting, and will come back for next
	doorbells                 uint64

	lastRead     Ticket
	holdsAtomics bool
	holds        fifo.Queue[hold]
}

const (
	// longestUnsignaledRun bounds how long a caller waits for the requests behind its own.
	longestUnsignaledRun = 31
	// quickBytes is the most that a request may move and still report for those of other callers.
	quickBytes = 4096
)

// stage appends a valid request of so many bytes, for which there is room, to the batch.
func (q *Queue) stage(r *work.Send, size uint32, mode Mode) {
	held := (size == 0 || q.holdsAtomics) && q.prepareFor(r, size, mode)
	// A request reports for the one before it, unless that would keep another caller waiting for something slow.
	n := len(q.next)
	if n > 0 && !held && q.unsignaled < q.maxUnsignaled && (q.lastHasMore || q.isQuick(r.Op, size, mode)) {
		q.next[n-1].Flags |= work.Unsignaled
		q.unsignaled++
	} else {
		q.unsignaled = 0
	}
	q.lastHasMore = mode&More != 0
	q.takeSlot(r, slotFor(r.Op, mode))
	own := q.extend()
	own.ID = uint64(q.staged - 1)
	copyRequest(own, r)
}

// prepareFor stages the escape and adds the hold that a request may need. It reports whether the request is held.
func (q *Queue) prepareFor(r *work.Send, size uint32, mode Mode) (held bool) {
	if size == 0 && mode&(counted|Last) == counted && q.terms.Escape != nil {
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

// isQuick leaves out a message without flow control, which may wait at the peer for any time.
func (q *Queue) isQuick(op work.Op, size uint32, mode Mode) bool {
	return size <= quickBytes && mode&(More|Last) == 0 && (q.terms.Window > 0 || !IsMessage(op))
}

// extend returns a new last request, which still holds an earlier one's fields.
func (b *batch) extend() *work.Send {
	n := len(b.next)
	if n == cap(b.next) {
		b.next = append(b.next, work.Send{})
	}
	b.next = b.next[:n+1]
	return &b.next[n]
}

// copyRequest goes field by field, since copying the struct would make the caller's slices escape.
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

// ring posts what is staged, up to a hold. It lets go of mu around the doorbell, and requests that others stage meanwhile share the next one.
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
