package session

import (
	"errors"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/work"
)

// blameLink names the real cause if the link is down. Soft-RoCE reports that case with statuses that suggest a wrong key
// or a dead peer. mu is held.
func (c *Conn) blameLink(cause error) error {
	if !errors.Is(cause, work.StatusFlushed) && !errors.Is(cause, work.StatusLocalOperation) && !errors.Is(cause, work.StatusRetryExceeded) {
		return cause
	}
	system, device := verbs.Kernel(c.domain.Device())
	if down := kernel.ManagementHazard(system, device, c.qp.Config().Port); down != nil {
		return fault.Explain(errors.Join(down, cause), "%v", down)
	}
	return cause
}

// closeLink closes the link, which tells the peer's connection manager. While the network link is down, that message would
// reach nobody, and would break a Soft-RoCE device for every process. In that case a goroutine that outlives the
// connection closes the link later.
func (c *Conn) closeLink(l link) error {
	system, device := verbs.Kernel(c.domain.Device())
	port := c.qp.Config().Port
	harmful := func() bool { return l.Err() == nil && kernel.ManagementHazard(system, device, port) != nil }
	if !harmful() {
		return l.Close()
	}
	go func() {
		// The loop pauses once more after the interface has come up, so that it is ready to carry packets.
		for waiting := true; waiting; {
			waiting = harmful()
			select {
			case <-time.After(reactor.TickInterval):
			case <-l.Done():
			}
		}
		c.config.inKernel(func() { _ = l.Close() }) // nobody is left to tell
	}()
	return nil
}
