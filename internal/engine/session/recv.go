package session

import (
	"bytes"
	"context"
	"io"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/work"
)

// A Message is a send, or a write with immediate, that has arrived. Until the message is released, Data is valid and the
// message counts against the window.
type Message struct {
	Data    []byte
	Imm     uint32
	HasImm  bool
	IsWrite bool

	buffer bufferID        // or onHeap
	copied *bufpool.Buffer // in place of buffer, with DirectRecv
}

const onHeap = ^bufferID(0)

func (m *Message) result() Result {
	return Result{Len: len(m.Data), Imm: m.Imm, HasImm: m.HasImm, IsWrite: m.IsWrite}
}

// A recvQueue is the receiving half of a Conn, whose lock guards it.
type recvQueue struct {
	buffers  *recvBuffers   // nil with DirectRecv
	shared   *sharedBuffers // nil unless buffers are the domain's shared ones
	inbox    fifo.Queue[Message]
	readable reactor.Cond
	handler  Handler // or nil; only the goroutine with the poller's turn changes it
	listing

	arrived   uint32 // the messages so far, including controlEnd
	peerEnded bool
	goodbye   *goodbye // or nil
	escaped   bool     // only the sink uses it
	traffic   recvTraffic
}

func (c *Conn) prepareReceives() error {
	switch d := c.domain; {
	case c.config.DirectRecv:
	case d.shared != nil && !c.config.OwnBuffers:
		c.buffers, c.shared = &d.shared.recvBuffers, d.shared
	default:
		buffers := &recvBuffers{slabs: make([]atomic.Pointer[slab], 1), size: c.config.MaxMessage, perSlab: c.config.RecvDepth + controlBuffers, qp: c.qp}
		if buffers.perSlab > c.qp.Config().RecvDepth {
			buffers.unposted = make(chan bufferID, buffers.perSlab)
		}
		if err := buffers.fill(d.pd, 0); err != nil {
			return err
		}
		c.buffers = buffers
	}
	return nil
}

// freeBuffers deregisters the connection's own buffers. Messages in them stay readable.
func (c *Conn) freeBuffers() error {
	c.mu.Lock()
	landing := c.direct.landing
	c.mu.Unlock()
	switch {
	case landing != nil:
		return landing.Close()
	case c.buffers != nil && c.shared == nil:
		return c.buffers.slabs[0].Load().region.Close()
	}
	return nil
}

// received handles the completion of a receive.
func (c *Conn) received(wc *work.Completion) {
	b, id := c.buffers, bufferID(wc.ID)
	switch {
	case wc.Status != work.StatusSuccess:
		c.requestFailed(wc)
		if c.shared != nil {
			b.post(id)
		}
		return
	case b == nil:
		c.receivedDirect(wc)
		return
	case b.unposted != nil:
		b.refill()
	}
	if wc.Len == 0 || c.escaped {
		if kind, isControl := c.controlKind(wc); isControl {
			b.post(id)
			c.takeControl(kind, wc.Imm)
			return
		}
	}
	m := Message{Imm: wc.Imm, HasImm: wc.HasImm, IsWrite: wc.Op == work.OpRecvWrite, buffer: id}
	if !m.IsWrite {
		m.Data = b.bytes(id, min(int(wc.Len), b.size))
		if m.HasImm && c.creditsRide() {
			c.addCredits(m.Imm)
		}
	}
	if c.shared != nil {
		c.shared.held.Add(1)
		// Flow control bounds what a slow reader can pile up on the heap.
		if c.metered && c.shared.scarce() {
			c.moveToHeap(&m)
		}
	}

	c.mu.Lock()
	c.arrived++
	c.traffic.count(len(m.Data))
	switch handler := c.handler; {
	case !c.isWelcome():
		c.refuseMessage()
		c.mu.Unlock()
		c.repost(&m)
	case handler != nil:
		c.mu.Unlock()
		handler.Message(c, m)
	default:
		*c.inbox.Extend() = m
		c.readable.Signal()
		c.offerToDomain()
		c.mu.Unlock()
	}
}

// isWelcome reports whether the message that was just counted may be delivered. If not, the caller must call
// refuseMessage. mu is held.
func (c *Conn) isWelcome() bool { return !c.closed && !c.peerEnded && !c.exceedsCredits() }

func (c *Conn) exceedsCredits() bool {
	return c.metered && c.arrived-c.credits.returned.Load() > uint32(c.config.RecvDepth)
}

func (c *Conn) refuseMessage() {
	if c.peerEnded {
		c.fail(protocolError("it sent a message after its last"))
	} else if c.exceedsCredits() {
		c.fail(protocolError("it sent more than the %d messages that it had credit for", c.config.RecvDepth))
	}
}

func (c *Conn) moveToHeap(m *Message) {
	m.Data = bytes.Clone(m.Data)
	c.repost(m)
}

// repost gives a message's buffer back to the device, or to its pool.
func (c *Conn) repost(m *Message) {
	if m.buffer != onHeap {
		if c.shared != nil {
			c.shared.held.Add(-1)
		}
		c.buffers.post(m.buffer)
		m.buffer = onHeap
	} else if m.copied != nil {
		m.copied.Release()
		m.copied = nil
	}
}

// Release gives a message's buffer back to the device, and its credit back to the peer. Credits are sent half a window at
// a time.
func (c *Conn) Release(m *Message) {
	if c.shared == nil && m.buffer != onHeap {
		c.buffers.post(m.buffer)
	} else {
		c.repost(m)
	}
	if c.metered && 2*int(c.credits.owed.Add(1)) >= c.config.RecvDepth {
		c.returnCredits()
	}
}

// Next waits for the next message and stores it in m. The caller must release it. After the last message, Next returns
// io.EOF if the peer called Shutdown, and otherwise the connection's error. Canceling it loses nothing. It does not work
// with DirectRecv.
func (c *Conn) Next(ctx context.Context, m *Message) (err error) {
	c.mu.Lock()
	if c.inbox.Len() == 0 {
		err = c.awaitMessage(ctx)
	}
	if err == nil {
		*m = *c.inbox.At(0)
		c.inbox.Drop()
	}
	c.mu.Unlock()
	return err
}

// TryNext is like Next, but neither waits nor polls. It returns false if no message has arrived.
func (c *Conn) TryNext(m *Message) (found bool) {
	c.mu.Lock()
	found = c.inbox.Len() > 0
	if found {
		*m = c.inbox.Pop()
	}
	c.mu.Unlock()
	return found
}

func (c *Conn) awaitMessage(ctx context.Context) error {
	for c.inbox.Len() == 0 {
		if err := c.endOfMessages(); err != nil {
			return err
		}
		if err := c.readable.Wait(ctx, c.set, &c.mu); err != nil {
			return err
		}
	}
	return nil
}

// endOfMessages returns what a receive gets once no message is left, or nil if more may come. mu is held.
func (c *Conn) endOfMessages() error {
	switch {
	case c.closed:
		return errClosed
	case c.peerEnded:
		return io.EOF
	}
	return c.err
}

// Recv is like Next, but copies the message to p and releases it. If p is too short, the message stays queued, and the
// Result has its length and io.ErrShortBuffer.
func (c *Conn) Recv(ctx context.Context, p []byte) Result {
	if c.buffers == nil {
		return c.recvDirect(ctx, p)
	}
	if err := c.copies.CheckCopyable(p); err != nil {
		return Result{Err: err}
	}
	c.mu.Lock()
	if c.inbox.Len() == 0 {
		if err := c.awaitMessage(ctx); err != nil {
			c.mu.Unlock()
			return Result{Err: err}
		}
	}
	return c.copyOut(p)
}

// copyOut takes the first message of the inbox, if it fits p. It unlocks mu.
func (c *Conn) copyOut(p []byte) Result {
	first := c.inbox.At(0)
	if len(first.Data) > len(p) {
		return c.keepMessage(len(p))
	}
	m := *first
	c.inbox.Drop()
	c.traffic.copiedBytes += uint64(len(m.Data))
	c.mu.Unlock()
	copy(p, m.Data)
	c.Release(&m)
	return m.result()
}

// keepMessage returns the error for a message that does not fit a buffer of room bytes. It unlocks mu.
func (c *Conn) keepMessage(room int) Result {
	defer c.mu.Unlock()
	c.readable.Signal() // another receiver may have room for it
	result := c.inbox.At(0).result()
	result.Err = fault.Explain(io.ErrShortBuffer, "the next message has %d bytes and the buffer only %d; receive it into a larger one", result.Len, room)
	return result
}

// Handle passes the connection's messages to h from now on, starting with those that have arrived already.
func (c *Conn) Handle(h Handler) {
	c.attachment.Poller().Exclusively(func() {
		c.mu.Lock()
		c.handler = h
		waiting, peerEnded, err := c.inbox, c.peerEnded, c.err
		c.inbox = fifo.Queue[Message]{}
		c.mu.Unlock()
		for waiting.Len() > 0 {
			h.Message(c, waiting.Pop())
		}
		if peerEnded {
			h.Ended(c, io.EOF)
		}
		if err != nil {
			h.Ended(c, err)
		}
	})
}
