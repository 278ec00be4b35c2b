package session

import (
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/work"
)

// A creditLedger counts the credits that this side returns to the peer. It is atomic, so that releasing a message takes no
// lock.
type creditLedger struct {
	owed     atomic.Int32  // for messages that were released since credits were last returned
	returned atomic.Uint32 // in total
}

// pay returns the credits that are owed, and counts them as returned. It returns 0 if fewer than least are owed.
func (l *creditLedger) pay(least int32) uint32 {
	for owed := l.owed.Load(); owed >= least; owed = l.owed.Load() {
		if l.owed.CompareAndSwap(owed, 0) {
			l.returned.Add(uint32(owed))
			return uint32(owed)
		}
	}
	return 0
}

func (c *Conn) returnCredits() {
	c.mu.Lock()
	wanted := !c.peerEnded
	c.mu.Unlock()
	if count := c.credits.pay(int32(c.config.RecvDepth+1) / 2); count > 0 && wanted {
		request := c.control(controlCredit, uint16(count))
		_ = c.queue.Submit(&request, nil, 0, sendq.Control) // it fails only if the connection has ended
	}
}

// creditsRide reports whether credits travel in the immediate of data messages. A stream has no other use for the
// immediate, so a request and its response need no separate credit messages.
func (c *Conn) creditsRide() bool { return c.metered && c.config.Protocol == ProtocolStream }

// SubmitChunk submits one message of a stream, together with the credits that the peer is owed. The caller must have
// checked that there is a credit for the message.
func (c *Conn) SubmitChunk(r *work.Send, to sendq.Completer, mode sendq.Mode) error {
	r.Op, r.Imm = c.withCredits()
	return c.queue.Submit(r, to, 0, mode)
}

// withCredits returns the operation and immediate of a send that returns the owed credits.
func (c *Conn) withCredits() (op work.Op, imm uint32) {
	if count := c.credits.pay(1); count > 0 {
		return work.OpSendImm, count
	}
	return work.OpSend, 0
}

// addCredits passes the credits that the peer has returned to the send queue. mu must not be held, because the queue may
// post waiting requests.
func (c *Conn) addCredits(count uint32) {
	if !c.queue.AddCredits(count) {
		c.Fail(protocolError("it returned %d credits, more than it was owed of its window of %d", count, c.peer.window))
	}
}
