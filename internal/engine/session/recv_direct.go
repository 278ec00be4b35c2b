package session

import (
	"cmp"
	"context"
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A directQueue holds the receives of a connection with DirectRecv. The connection's lock guards it.
//
// A Recv into unregistered memory posts a buffer of the library's, whose message goes to the inbox. Such a Recv can
// therefore be canceled without harm: the buffer stays posted for the next Recv.
type directQueue struct {
	posted fifo.Queue[directRecv] // in the order of their posts

	landing        *bufpool.Pool // nil until it is needed
	account        bufpool.Account
	copies, takers int // buffers of the pool that are posted, and calls that wait for their messages
	spare          *directWait
}

// A directRecv is a posted buffer. It is either the caller's, and to is set, or the library's, and copied is set.
type directRecv struct {
	local  work.SGE
	to     Receiver
	copied *bufpool.Buffer
}

var errNoRecvRoom = fault.Explain(uverbs.ErrQueueFull, "no room now: as many receives are posted as RecvDepth allows")

// SubmitRecv posts a buffer, which may be empty, on a connection with DirectRecv. If it returns nil, to is called exactly
// once. It never waits. It returns ErrQueueFull if the receive queue is full, and also during the teardown of a failed
// connection, until the connection's error is known.
func (c *Conn) SubmitRecv(to Receiver, local work.SGE) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.endOfMessages(); err != nil {
		return err
	}
	if !c.mayPostDirect() {
		return errNoRecvRoom
	}
	return c.postDirect(directRecv{to: to, local: local})
}

func (c *Conn) mayPostDirect() bool {
	return c.state < draining && c.direct.posted.Len() < c.config.RecvDepth
}

func (c *Conn) postDirect(r directRecv) error {
	_, err := c.qp.PostRecv(work.Recv{Local: []work.SGE{r.local}})
	if err == nil {
		c.direct.posted.Push(r)
	}
	return err
}

// receivedDirect handles a receive that succeeded.
func (c *Conn) receivedDirect(wc *work.Completion) {
	kind, isControl := c.controlKind(wc)
	if isControl {
		c.takeControl(kind, wc.Imm)
	}
	result := Result{Imm: wc.Imm, HasImm: wc.HasImm, IsWrite: wc.Op == work.OpRecvWrite}
	if !result.IsWrite {
		result.Len = int(wc.Len)
	}
	c.mu.Lock()
	r := c.direct.posted.Pop()
	if !isControl {
		c.arrived++
		c.traffic.count(result.Len)
	}
	switch {
	case isControl && c.peerEnded && c.direct.posted.Len() == 0:
		result = Result{Err: io.EOF}
	case isControl || !c.isWelcome():
		if !isControl {
			c.refuseMessage()
		}
		c.postAgain(r)
		c.mu.Unlock()
		return
	}
	c.endDirect(r, result)
}

// postAgain reposts a buffer that was used up by a control message or a refused message. mu is held.
func (c *Conn) postAgain(r directRecv) {
	if c.peerEnded {
		c.fail(ErrPeerClosed) // no message will come for the other buffers, and only teardown gets them back
	}
	if c.state >= draining {
		c.direct.posted.Push(r)
	} else if err := c.postDirect(r); err != nil {
		c.direct.posted.Push(r)
		c.fail(err)
	}
}

// endDirect delivers the outcome of a receive that is no longer posted. It unlocks mu.
func (c *Conn) endDirect(r directRecv, result Result) {
	c.readable.Broadcast()
	if r.copied == nil {
		c.traffic.zeroCopyBytes += uint64(result.Len)
		c.mu.Unlock()
		r.to.Received(result)
		return
	}
	c.direct.copies--
	if result.Err == nil {
		data := r.copied.Bytes[:min(result.Len, len(r.copied.Bytes))]
		c.inbox.Push(Message{Data: data, Imm: result.Imm, HasImm: result.HasImm, IsWrite: result.IsWrite, buffer: onHeap, copied: r.copied})
	} else {
		r.copied.Release()
	}
	c.mu.Unlock()
}

// flushDirect fails the receives that are still posted when the connection has ended.
func (c *Conn) flushDirect() {
	for {
		c.mu.Lock()
		if c.direct.posted.Len() == 0 {
			c.mu.Unlock()
			return
		}
		c.endDirect(c.direct.posted.Pop(), Result{Err: c.endOfMessages()})
	}
}

// hasUnclaimedCopy reports whether an earlier Recv has left a library buffer behind, so that the next message goes there.
// mu is held.
func (c *Conn) hasUnclaimedCopy() bool { return c.inbox.Len()+c.direct.copies > c.direct.takers }

// recvDirect posts p itself if it is registered, and otherwise a buffer at least as large.
func (c *Conn) recvDirect(ctx context.Context, p []byte) Result {
	p = p[:min(len(p), maxMaxMessage)]
	sge, registered := c.copies.Locate(p, bufpool.Target)
	c.mu.Lock()
	if registered && !c.hasUnclaimedCopy() {
		return c.awaitDirect(ctx, sge)
	}
	err := c.copies.CheckCopyable(p)
	if err == nil {
		err = c.awaitCopy(ctx, len(p))
	}
	if err != nil {
		c.mu.Unlock()
		return Result{Err: err}
	}
	return c.copyOut(p)
}

// awaitCopy waits for a message in the inbox, and posts a library buffer for it if necessary. mu is held.
func (c *Conn) awaitCopy(ctx context.Context, size int) error {
	q := &c.direct
	q.takers++
	defer func() { q.takers-- }()
	for c.inbox.Len() == 0 {
		if err := cmp.Or(c.endOfMessages(), ctx.Err()); err != nil {
			return err
		}
		var err error
		if q.copies < q.takers && c.mayPostDirect() {
			err = c.postCopy(size)
		} else {
			err = c.readable.Wait(ctx, c.set, &c.mu)
		}
		if err != nil && c.state < draining {
			return err
		}
	}
	return nil
}

// postCopy posts a library buffer. It releases mu while it gets the buffer, which may have to be registered. If the
// receive queue is full by then, it posts nothing.
func (c *Conn) postCopy(size int) error {
	q := &c.direct
	if q.landing == nil {
		q.landing = bufpool.New(c.domain.pd, nil, bufpool.Config{Largest: c.config.MaxMessage})
		q.account = q.landing.NewAccount()
	}
	q.copies++
	c.mu.Unlock()
	buffer, err := q.account.Alloc(min(max(size, DefaultMaxMessage), c.config.MaxMessage))
	c.mu.Lock()
	if err == nil && c.mayPostDirect() {
		if err = c.postDirect(directRecv{local: buffer.SGE(len(buffer.Bytes)), copied: buffer}); err == nil {
			return nil
		}
	}
	if buffer != nil {
		buffer.Release()
	}
	q.copies--
	c.readable.Broadcast() // another call may have been relying on this buffer
	return err
}

// RecvInto is Recv for registered memory that need not be a slice.
func (c *Conn) RecvInto(ctx context.Context, local work.SGE) Result {
	if c.buffers != nil {
		return Result{Err: fault.Invalid("only a connection with DirectRecv can receive straight into a region; set that in its Config")}
	}
	c.mu.Lock()
	if c.hasUnclaimedCopy() {
		c.mu.Unlock()
		return Result{Err: fault.Invalid("the next message goes to the buffer of an earlier Recv that was cancelled or too short; take it with Recv")}
	}
	return c.awaitDirect(ctx, local)
}

// A directWait is the Receiver of a blocking call.
type directWait struct {
	conn    *Conn
	done    bool
	outcome Result
	changed reactor.Cond
	next    *directWait // in the list of spare directWaits
}

func (w *directWait) Received(result Result) {
	w.conn.mu.Lock()
	w.outcome, w.done = result, true
	w.changed.Signal()
	w.conn.mu.Unlock()
}

// awaitDirect posts the caller's memory, and waits for a message in it. If ctx ends while the device has that memory, the
// connection ends too. It unlocks mu.
func (c *Conn) awaitDirect(ctx context.Context, local work.SGE) Result {
	defer c.mu.Unlock()
	w := c.direct.spare
	if w == nil {
		w = &directWait{conn: c}
	}
	c.direct.spare, w.done = w.next, false
	defer func() { w.next, c.direct.spare = c.direct.spare, w }()

	if err := c.postDirectWhenRoom(ctx, directRecv{to: w, local: local}); err != nil {
		return Result{Err: err}
	}
	for !w.done {
		if cancelled := w.changed.Wait(ctx, c.set, &c.mu); cancelled != nil {
			return c.giveUpDirect(w, cancelled)
		}
	}
	return w.outcome
}

func (c *Conn) giveUpDirect(w *directWait, cancelled error) Result {
	c.mu.Unlock()
	c.attachment.Poller().Flush()
	c.mu.Lock()
	if !w.done {
		c.fail(interrupted(cancelled))
		c.mu.Unlock()
		<-c.done
		c.mu.Lock()
	}
	if w.outcome.Err != nil {
		return Result{Err: endedByCancel(cancelled)}
	}
	return w.outcome
}

func (c *Conn) postDirectWhenRoom(ctx context.Context, r directRecv) error {
	for {
		if err := cmp.Or(c.endOfMessages(), ctx.Err()); err != nil {
			return err
		}
		if c.mayPostDirect() {
			return c.postDirect(r)
		}
		if err := c.readable.Wait(ctx, c.set, &c.mu); err != nil {
			return err
		}
	}
}
