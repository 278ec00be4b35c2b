package engine

import (
	"context"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A slot stands for a request from when it is staged until it is retired.
type slot struct {
	to Completer // of the submission that ends with this request, or nil
	id uint64
	// waiter is set once a blocking call has to wait for this request. It is fired under the lock, which saves the detour.
	waiter *waiter
	// ordinal counts the messages up to this one, if isMessage.
	ordinal   uint16
	isMessage bool
	op        work.Op
}

// fetching is the operations that are not over when the peer has received them.
var fetching = provider.Ops(work.OpRead, work.OpFetchAdd, work.OpCompareSwap, work.OpFlush)

// A sendQueue is the sending half of a Conn, whose lock guards it.
type sendQueue struct {
	slots           []slot // indexed by a request's number, which is also its ID
	staged, retired uint64
	watched         ticket // no later request has a Completer or a waiter
	// succeeded follows retired until a request fails. It and callers are read without the lock.
	succeeded atomic.Uint64
	callers   atomic.Int32 // blocking operations under way
	starved   atomic.Bool  // whether a yield has taken a time slice since the last tick
	// next is the batch for the next doorbell. Its requests own their elements and inline
	// data, so that callers' arguments stay on their stacks, and keep that memory for reuse.
	next, spare []work.Send
	// coversLeft is how many more of maxCovers requests in a row may ask for no completion.
	coversLeft, maxCovers int
	ringing               bool // whether a goroutine is posting, and will come back for next
	doorbells             uint64
	lastRead              ticket
	holds                 fifo.Queue[hold]

	credits  int    // messages that the peer has room for, if metered
	messages uint16 // sent so far
	shutDown bool
	ending   ending
	// Senders are woken one at a time, and each wakes the next, so that a crowd costs no more for each request than a few.
	needRoom, needCredit Cond
	progress             Cond // waits for particular requests to complete, or for several credits

	sendFailed   bool
	peerSaidBye  bool
	peerReceived uint16
}

const (
	// maxUnsignaled bounds how long a caller waits for the requests behind its own.
	maxUnsignaled = 31
	// quickBytes is the most that a request may move and still report for those before it.
	quickBytes = 4096
)

// hasRoom keeps one place back, for the escape that a request may need.
func (c *Conn) hasRoom() bool { return c.freePlaces() > 0 }

func (c *Conn) freePlaces() int { return c.config.SendDepth - 1 - int(c.staged-c.retired) }

// wakeSender wakes a waiter for each thing that is to be had.
func (c *Conn) wakeSender() {
	if c.needRoom.first != nil || c.needCredit.first != nil {
		c.wakeWaitingSender()
	}
}

func (c *Conn) wakeWaitingSender() {
	if c.hasRoom() {
		c.needRoom.Signal()
	}
	if c.credits > 0 {
		c.needCredit.Signal()
	}
}

func (c *Conn) wakeAllSenders() {
	c.needRoom.Broadcast()
	c.needCredit.Broadcast()
	c.progress.Broadcast()
}

// awaitTurn waits for a credit if that is what lacks, and else for room. mu is held.
func (c *Conn) awaitTurn(ctx context.Context, lacksCredit bool) error {
	if !lacksCredit {
		return c.needRoom.Wait(ctx, c.domain, &c.mu)
	}
	c.wakeSender() // the room that woke this one may do for another
	return c.needCredit.Wait(ctx, c.domain, &c.mu)
}

func (c *Conn) slot(number uint64) *slot { return &c.slots[number&uint64(len(c.slots)-1)] }

// takeSlot counts a request as staged. Its slot has nobody to tell, as retire left it.
func (c *Conn) takeSlot(op work.Op) ticket {
	s := c.slot(c.staged)
	if s.op, s.isMessage = op, false; isMessage(op) {
		c.messages++
		s.isMessage, s.ordinal = true, c.messages
	}
	c.staged++
	if op == work.OpRead {
		c.lastRead = c.staged
	}
	return c.staged
}

// stage appends a valid request to the next batch. Every batch ends in a
// signalled request. If covers is set, this one's completion may stand in for
// that of the one before.
func (c *Conn) stage(r *work.Send, s slot, covers bool) {
	if r.Op == work.OpRead {
		c.lastRead = c.staged + 1
	} else if c.mustHold(r) {
		c.holds.Push(hold{request: c.staged, read: c.lastRead})
		covers = false
	}
	c.cover(covers)
	// Field by field, since copying the struct would make the caller's slices escape.
	staged := c.extendBatch()
	staged.ID, staged.Op, staged.Flags, staged.Imm, staged.Remote = c.staged, r.Op, r.Flags&^work.Unsignaled, r.Imm, r.Remote
	staged.Add, staged.Compare, staged.Swap, staged.Invalidate = r.Add, r.Compare, r.Swap, r.Invalidate
	staged.Local = append(staged.Local[:0], r.Local...)
	staged.Inline = append(staged.Inline[:0], r.Inline...)
	s.op = r.Op
	*c.slot(c.staged) = s
	if c.staged++; s.to != nil {
		c.watched = c.staged
	}
}

// cover lets the request that is about to be staged report for the one before, if it may.
func (q *sendQueue) cover(may bool) {
	if last := len(q.next) - 1; last >= 0 && may && q.coversLeft > 0 {
		q.next[last].Flags |= work.Unsignaled
		q.coversLeft--
	} else {
		q.coversLeft = q.maxCovers
	}
}

// extendBatch returns a new last request, which still holds an earlier one's fields.
func (q *sendQueue) extendBatch() *work.Send {
	n := len(q.next)
	if n == cap(q.next) {
		q.next = append(q.next, work.Send{})
	}
	q.next = q.next[:n+1]
	return &q.next[n]
}

// ring posts what is staged, up to a hold. mu is held, and let go of around the doorbell:
// requests that others stage meanwhile share the next one.
func (c *Conn) ring() {
	if c.ringing {
		return
	}
	c.ringing = true
	for count := c.postable(); count > 0 && !c.failing; count = c.postable() {
		b := c.takeBatch(count)
		c.doorbells++
		c.mu.Unlock()
		_, err := c.qp.PostSend(b...)
		c.mu.Lock()
		if c.spare = b; err != nil {
			c.failLocked(err)
		}
	}
	c.ringing = false
}

// sent handles the completion of a send request. pollMu is held.
func (c *Conn) sent(wc *work.Completion) {
	c.mu.Lock()
	switch {
	case c.sendFailed:
	case wc.Status == work.StatusSuccess:
		if c.heard = true; c.callers.Load() > 0 {
			c.domain.stirred = true
		}
		if end := wc.ID + 1; c.retired < c.watched {
			c.retire(end, nil)
		} else {
			c.retired = end
			c.succeeded.Store(end)
		}
		if c.progress.first != nil {
			c.progress.Broadcast()
		}
		if c.holds.Len() > 0 {
			c.ring()
		}
		if 2*c.owed >= c.config.RecvDepth {
			c.returnCredits()
		}
		c.wakeSender()
	default:
		// Those before it succeeded. It and the rest end in teardown, when the cause is known.
		c.retire(wc.ID, nil)
		c.sendFailed = true
		c.requestFailed(wc)
	}
	c.mu.Unlock()
}

// retire ends the requests before number end. pollMu and mu are held.
func (c *Conn) retire(end uint64, err error) {
	if err == nil {
		c.succeeded.Store(end)
	}
	for ; c.retired < end; c.retired++ {
		switch s := c.slot(c.retired); {
		case s.waiter != nil:
			s.waiter.result.Err = err
			s.waiter.fire()
			s.waiter = nil
		case s.to != nil:
			c.domain.due = append(c.domain.due, completion{to: s.to, id: s.id, result: Result{Err: err}})
			s.to = nil
		}
	}
}

// retireReceived ends, with success, the requests that a closing peer said it had
// received: it may have gone before its acknowledgement did.
func (c *Conn) retireReceived() {
	for number := c.retired; c.peerSaidBye && number != c.staged; number++ {
		s := c.slot(number)
		if fetching.Has(s.op) {
			return // its answer may not have come
		}
		if s.isMessage && s.ordinal == c.peerReceived {
			c.retire(number+1, nil)
			return
		}
	}
}
