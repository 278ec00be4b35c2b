package engine

import (
	"context"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var (
	errShutDown = fault.Explain(uverbs.ErrClosed, "no message can follow Shutdown")
	errNoRoom   = fault.Explain(uverbs.ErrQueueFull, "no room now: the send queue is full, or the peer has not yet taken the earlier messages")
)

// isMessage reports whether op uses up a receive at the peer.
func isMessage(op work.Op) bool {
	return op == work.OpSend || op == work.OpSendImm || op == work.OpWriteImm || op == work.OpSendInvalidate
}

func length(r *work.Send) int {
	n := len(r.Inline)
	for _, sge := range r.Local {
		n += int(sge.Len)
	}
	return n
}

// check refuses a malformed request before any is staged, so that it harms no other. mu is held.
func (c *Conn) check(reqs []work.Send) (messages int, err error) {
	for i := range reqs {
		r := &reqs[i]
		checked, err := c.rules.Check(r)
		if err == nil && isMessage(r.Op) {
			if messages++; r.Op != work.OpWriteImm {
				err = c.checkMessageSize(int(checked.Len))
			}
		}
		if err != nil {
			if len(reqs) > 1 {
				err = fmt.Errorf("request %d: %w", i, err)
			}
			return 0, err
		}
	}
	return messages, nil
}

func (c *Conn) checkMessageSize(size int) error {
	if size > c.peer.maxMessage {
		return fault.Exceeded("MaxMessage", size, c.peer.maxMessage, "a message of %d bytes is larger than the peer's receive buffers of %d; split it, or raise MaxMessage there", size, c.peer.maxMessage)
	}
	return nil
}

func (c *Conn) needsEscape(r *work.Send) bool {
	return c.isControl(r.Op == work.OpWriteImm, r.Op == work.OpSendImm, uint32(length(r)), r.Imm)
}

func (c *Conn) carriesCredits(r *work.Send) bool {
	return r.Op == work.OpSend && c.owed > 0 && c.creditsRide()
}

// isQuick reports whether r may report for the requests of other calls.
// Without flow control, a message may wait at the peer for any time.
func (c *Conn) isQuick(r *work.Send, size int) bool {
	return size <= quickBytes && (c.metered || !isMessage(r.Op))
}

// stageRequest stages one of the program's requests, for which there is room and credit.
func (c *Conn) stageRequest(r *work.Send, s slot, covers bool) {
	if !isMessage(r.Op) {
		c.stage(r, s, covers)
		return
	}
	if c.needsEscape(r) {
		escape := c.control(controlEscape, 0)
		c.stage(&escape, slot{}, false)
	}
	c.messages++
	s.isMessage, s.ordinal = true, c.messages
	c.stage(r, s, covers)
	if c.carriesCredits(r) {
		staged := &c.next[len(c.next)-1]
		staged.Op, staged.Imm = work.OpSendImm, uint32(c.payOwed())
	}
}

// A submission is the progress of one call through its requests.
type submission struct {
	to     Completer
	id     uint64
	staged int
	end    ticket
}

// submit stages requests as room and credits allow, and leaves the last of them for the caller to ring. mu is held.
func (c *Conn) submit(ctx context.Context, s *submission, reqs []work.Send) error {
	if _, err := c.check(reqs); err != nil {
		return err
	}
	defer c.wakeSender()
	for ; s.staged < len(reqs); s.staged++ {
		r := &reqs[s.staged]
		if err := c.admit(ctx, isMessage(r.Op), false); err != nil {
			return err
		}
		// Only the last may cover another call's request: any other would pass it on to its successor, however slow.
		last, covers := slot{}, s.staged > 0 && s.end == c.staged
		if s.staged == len(reqs)-1 {
			last, covers = slot{to: s.to, id: s.id}, covers || c.isQuick(r, length(r))
		}
		c.stageRequest(r, last, covers)
		s.end = c.staged
	}
	return nil
}

// admit waits for a place in the queue, and takes the credit for a message unless it is prepaid. mu is held.
func (c *Conn) admit(ctx context.Context, message, prepaid bool) error {
	for {
		charged := c.metered && message && !prepaid
		switch {
		case c.failing:
			return c.awaitEnd()
		case c.shutDown && message:
			return errShutDown
		case c.hasRoom() && !charged:
			return nil
		case c.hasRoom() && c.credits > 0:
			c.credits--
			return nil
		case !c.ringing && c.postable() > 0:
			c.ring()
		default:
			if err := c.awaitTurn(ctx, charged && c.credits == 0); err != nil {
				return err
			}
		}
	}
}

// abandon ends a submission that failed. If part of it is with the device, only
// ending the connection gets its buffers back. mu is held.
func (c *Conn) abandon(s *submission, err error) error {
	if s.staged > 0 {
		c.failLocked(interrupted(err))
		_ = c.awaitEnd() // the caller's own error says more
	}
	return err
}

func interrupted(err error) error {
	// Not wrapped: the other callers' contexts have not ended.
	return fault.Explain(ErrInterrupted, "an operation was given up while the device had its buffers (%v), which ends the connection", err)
}

// Submit posts at least one request, in order and with one doorbell if they fit,
// and waits only for room and credits. If it returns nil, to (which may be nil) will be
// called once, when the last has completed. Otherwise the buffers are the caller's
// again. IDs and the Unsignaled flag are ignored.
func (c *Conn) Submit(ctx context.Context, to Completer, id uint64, reqs ...work.Send) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := submission{to: to, id: id}
	if err := c.submit(ctx, &s, reqs); err != nil {
		return c.abandon(&s, err)
	}
	c.ring()
	return nil
}

// TrySubmit is Submit that never waits. It posts all or nothing, and returns an
// ErrQueueFull, without allocating, if they do not fit now. It also does so while a
// failed connection is being torn down, before its error is known.
func (c *Conn) TrySubmit(to Completer, id uint64, reqs ...work.Send) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	messages, err := c.check(reqs)
	places := len(reqs)
	for i := range len(reqs) - 1 { // the last one's escape has its place anyway
		if c.needsEscape(&reqs[i]) {
			places++
		}
	}
	switch {
	case err != nil:
		return err
	case c.err != nil:
		return c.err
	case c.shutDown && messages > 0:
		return errShutDown
	case c.failing || c.freePlaces() < places || c.metered && c.credits < messages:
		return errNoRoom
	}
	err = c.submit(background, &submission{to: to, id: id}, reqs)
	c.ring()
	return err
}

// awaitSendable waits for a credit, and for a place too if room is set. mu is held.
func (c *Conn) awaitSendable(ctx context.Context, room bool) error {
	for {
		switch {
		case c.failing:
			return c.awaitEnd()
		case c.shutDown:
			return errShutDown
		case (!room || c.hasRoom()) && (!c.metered || c.credits > 0):
			return nil
		}
		if err := c.awaitTurn(ctx, c.metered && c.credits == 0); err != nil {
			return err
		}
	}
}

func (c *Conn) refund() {
	if c.metered {
		c.credits++
		c.wakeSender()
	}
}
