package session

import (
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// AgreeOnSizes records that the layer above ensures that every message fits its receive buffer.
func (c *Conn) AgreeOnSizes() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sizesAgreed = true
}

// diagnose returns the error of a completion, without the advice to enlarge buffers if those are known to fit. mu is held.
func (c *Conn) diagnose(wc *work.Completion) error {
	overran := wc.Op.IsRecv() && (wc.Status == work.StatusLocalLength || wc.Status == work.StatusLocalOperation)
	refused := sendq.IsMessage(wc.Op) && wc.Op != work.OpWriteImm && (wc.Status == work.StatusRemoteInvalid || wc.Status == work.StatusRemoteOperation)
	if !c.sizesAgreed || !overran && !refused || !verbs.Caps(c.domain.Device()).FailsOnRepeats {
		return wc.Err()
	}
	return fault.Explain(wc.Err(), "a message failed with %q, although both sides had agreed on its size. The likely cause is a fault of Soft-RoCE, "+
		"which can garble a long message when it sends it again: keep AckTimeout well above the round trip, and connect again", wc.Status.String())
}
