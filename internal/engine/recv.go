package engine

import (
	"bytes"
	"context"
	"io"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/work"
)

// A Message is a send or a write with immediate that has arrived. Until it is
// released it counts against the peer's window, and Data is valid.
type Message struct {
	Data    []byte
	Imm     uint32
	HasImm  bool
	IsWrite bool

	buffer int // its index, or onHeap
}

const onHeap = -1

func (m *Message) result() Result {
	return Result{Len: len(m.Data), Imm: m.Imm, HasImm: m.HasImm, IsWrite: m.IsWrite}
}

// A recvQueue is the receiving half of a Conn, whose lock guards it.
type recvQueue struct {
	buffers  *recvBuffers // nil with DirectRecv
	inbox    fifo.Queue[Message]
	readable Cond

	direct     fifo.Queue[directRecv] // in the order in which they were posted
	directRoom Cond

	arrived    uint16 // messages so far
	unreturned int    // messages whose credit the peer has not got back
	owed       int    // those of them that are released
	escaped    bool
	peerEnded  bool
}

func (c *Conn) prepareReceives() error {
	switch d := c.domain; {
	case c.config.DirectRecv:
	case d.shared != nil && !c.config.OwnBuffers:
		c.buffers = d.shared
	default:
		buffers := &recvBuffers{size: c.config.MaxMessage, count: c.config.RecvDepth + controlBuffers, qp: c.qp}
		if buffers.count > c.qp.Config().RecvDepth {
			buffers.unposted = make(chan int, buffers.count)
		}
		if err := buffers.fill(d.pd); err != nil {
			return err
		}
		c.buffers = buffers
	}
	return nil
}

// freeBuffers deregisters the connection's own buffers. Messages in them stay readable.
func (q *recvQueue) freeBuffers() error {
	if q.buffers == nil || q.buffers.srq != nil {
		return nil
	}
	return q.buffers.region.Close()
}

// received handles the completion of a receive. pollMu is held.
func (c *Conn) received(wc *work.Completion) {
	c.mu.Lock()
	endedBefore := c.peerEnded
	m, arrived := c.take(wc)
	handler, ended := c.handler, c.peerEnded && !endedBefore
	if arrived && handler == nil {
		c.inbox.Push(m)
		c.readable.Signal()
	}
	c.mu.Unlock()

	c.domain.stirred = c.domain.stirred || arrived
	if handler != nil && arrived {
		handler.Message(c, m)
	} else if handler != nil && ended {
		handler.Ended(c, io.EOF)
	}
}

// take returns the message that wc brings, if it brings one to deliver. mu is held.
func (c *Conn) take(wc *work.Completion) (Message, bool) {
	b, index := c.buffers, int(wc.ID)
	if wc.Status != work.StatusSuccess {
		if c.requestFailed(wc); b != nil && b.srq != nil {
			b.post(index)
		}
		return Message{}, false
	}
	c.heard = true
	if b == nil {
		c.takeDirect(wc)
		return Message{}, false
	}
	if b.unposted != nil {
		b.refill()
	}
	if wc.HasImm && wc.Op != work.OpRecvWrite && c.creditsRide() {
		c.addCredits(wc.Imm)
	}
	if c.takeControl(wc) || !c.accept() {
		b.post(index)
		return Message{}, false
	}
	m := Message{Imm: wc.Imm, HasImm: wc.HasImm, IsWrite: wc.Op == work.OpRecvWrite, buffer: index}
	if !m.IsWrite {
		m.Data = b.bytes(index, min(int(wc.Len), b.size))
	}
	b.held.Add(1)
	// Flow control bounds what a slow reader can pile up on the heap.
	if c.metered && b.scarce() {
		c.moveToHeap(&m)
	}
	return m, true
}

// accept counts a message, and reports whether anybody may still get it.
func (c *Conn) accept() bool {
	c.arrived++
	switch c.unreturned++; {
	case c.peerEnded:
		c.failLocked(protocolError("it sent a message after its last"))
	case c.metered && c.unreturned > c.config.RecvDepth:
		c.failLocked(protocolError("it sent more than the %d messages that it had credit for", c.config.RecvDepth))
	default:
		return !c.closed
	}
	return false
}

func (c *Conn) moveToHeap(m *Message) {
	m.Data = bytes.Clone(m.Data)
	c.repost(m)
}

func (c *Conn) repost(m *Message) {
	if m.buffer != onHeap {
		c.buffers.held.Add(-1)
		c.buffers.post(m.buffer)
		m.buffer = onHeap
	}
}

// Release gives a message's buffer back to the device, and its credit to the peer.
func (c *Conn) Release(m Message) {
	c.repost(&m)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.owed++
	c.returnCredits()
}

// Next returns the next message, to be released. After the last it returns io.EOF
// if the peer called Shutdown, and else the connection's error. Cancelling it loses
// nothing. It is not for DirectRecv.
func (c *Conn) Next(ctx context.Context) (Message, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.awaitMessage(ctx); err != nil {
		return Message{}, err
	}
	return c.inbox.Pop(), nil
}

// TryNext is Next that neither waits nor polls. It returns false if no message is there.
func (c *Conn) TryNext() (Message, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inbox.Len() == 0 {
		return Message{}, false
	}
	return c.inbox.Pop(), true
}

func (c *Conn) awaitMessage(ctx context.Context) error {
	for c.inbox.Len() == 0 {
		if err := c.endOfMessages(); err != nil {
			return err
		}
		if err := c.readable.Wait(ctx, c.domain, &c.mu); err != nil {
			return err
		}
	}
	return nil
}

// Recv is Next that copies the message to p and releases it. If p is too short,
// the message stays, and the Result has its length and an io.ErrShortBuffer.
func (c *Conn) Recv(ctx context.Context, p []byte) Result {
	c.mu.Lock()
	if c.config.DirectRecv && c.inbox.Len() == 0 {
		c.mu.Unlock()
		return c.recvDirect(ctx, p)
	}
	if err := c.awaitMessage(ctx); err != nil {
		c.mu.Unlock()
		return Result{Err: err}
	}
	result := c.inbox.At(0).result()
	if result.Len > len(p) {
		c.readable.Signal() // another receiver may have room for it
		c.mu.Unlock()
		return tooShort(result, len(p))
	}
	m := c.inbox.Pop()
	c.mu.Unlock()
	copy(p, m.Data)
	c.Release(m)
	return result
}

func tooShort(result Result, room int) Result {
	result.Err = fault.Explain(io.ErrShortBuffer, "the next message has %d bytes and the buffer only %d; receive it into a larger one", result.Len, room)
	return result
}

// Handle has h take the connection's messages from now on, starting with those that wait.
func (c *Conn) Handle(h Handler) {
	c.domain.pollMu.Lock()
	defer c.domain.pollMu.Unlock()
	c.mu.Lock()
	c.handler = h
	waiting, ended, err := c.inbox, c.peerEnded, c.err
	c.inbox = fifo.Queue[Message]{}
	c.mu.Unlock()
	for waiting.Len() > 0 {
		h.Message(c, waiting.Pop())
	}
	if ended {
		h.Ended(c, io.EOF)
	}
	if err != nil {
		h.Ended(c, err)
	}
}
