package session

import (
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/work"
)

// A creditLedger counts the credits for the peer's messages. It needs no lock, so that releasing a message takes none.
type creditLedger struct {
	owed     atomic.Int32  // for messages that are released
	returned atomic.Uint32 // so far
}

// pay returns the credits that are owed, if those are at least so many, and counts them as returned.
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
		_ = c.queue.Submit(&request, nil, 0, sendq.Control) // which fails only after the end
	}
}

// creditsRide reports whether the immediate of a send holds credits. A stream has no
// other use for it, and so a request and its answer need no credit messages.
func (c *Conn) creditsRide() bool { return c.metered && c.config.Protocol == ProtocolStream }

// SubmitChunk submits a send of a stream, with the credits that the peer is owed. The caller knows that there is a credit for it.
func (c *Conn) SubmitChunk(r *work.Send, to sendq.Completer, mode sendq.Mode) error {
	r.Op, r.Imm = c.withCredits()
	return c.queue.Submit(r, to, 0, mode)
}

// withCredits returns the form of a send that carries the credits that are owed.
func (c *Conn) withCredits() (op work.Op, imm uint32) {
	if count := c.credits.pay(1); count > 0 {
		return work.OpSendImm, count
	}
	return work.OpSend, 0
}

// addCredits takes in the peer's credits. mu is not held, since they may set requests going.
func (c *Conn) addCredits(count uint32) {
	if !c.queue.AddCredits(count) {
		c.Fail(protocolError("it returned %d credits, more than it was owed of its window of %d", count, c.peer.window))
	}
}
