package engine

import (
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// Unacknowledged returns how many of the last messages the peer is not known to have.
// The end of messages that Shutdown sends does not count.
func (c *Conn) Unacknowledged() (messages int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// No request is staged after one has failed, so the slots still describe them all.
	for number := c.succeeded.Load(); number < c.staged; number++ {
		if c.slot(number).isMessage {
			messages++
		}
	}
	if c.ending.staged && !c.ending.delivered {
		messages--
	}
	return max(messages, 0)
}

// AgreeOnSizes notes that the layer above sees to it that every message fits its buffer.
func (c *Conn) AgreeOnSizes() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sizesAgreed = true
}

// diagnose returns the error of a completion, without the advice to enlarge buffers if those are known to fit. mu is held.
func (c *Conn) diagnose(wc *work.Completion) error {
	overran := wc.Op.IsRecv() && (wc.Status == work.StatusLocalLength || wc.Status == work.StatusLocalOperation)
	refused := isMessage(wc.Op) && wc.Op != work.OpWriteImm && (wc.Status == work.StatusRemoteInvalid || wc.Status == work.StatusRemoteOperation)
	if !c.sizesAgreed || !overran && !refused || !verbs.Caps(c.domain.Device()).FailsOnRepeats {
		return wc.Err()
	}
	return fault.Explain(wc.Err(), "a message failed with %q, although both sides had agreed on its size. The likely cause is a fault of Soft-RoCE, "+
		"which can garble a long message when it sends it again: keep AckTimeout well above the round trip, and connect again", wc.Status.String())
}
