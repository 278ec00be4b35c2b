package session

import (
	"errors"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/work"
)

// blameLink replaces the errors that Soft-RoCE gives for a link that is down, which speak of wrong keys. mu is held.
func (c *Conn) blameLink(cause error) error {
	if !errors.Is(cause, work.StatusFlushed) && !errors.Is(cause, work.StatusLocalOperation) {
		return cause
	}
	system, device := verbs.Kernel(c.domain.Device())
	if down := kernel.ManagementHazard(system, device, c.qp.Config().Port); down != nil {
		return fault.Explain(errors.Join(down, cause), "%v", down)
	}
	return cause
}

// closeLink tells the peer's connection manager. While the link is down that would reach nobody, and would
// break a Soft-RoCE device for every process. So it is then left to a goroutine that outlives the connection.
func (c *Conn) closeLink(l link) error {
	system, device := verbs.Kernel(c.domain.Device())
	port := c.qp.Config().Port
	harmful := func() bool { return l.Err() == nil && kernel.ManagementHazard(system, device, port) != nil }
	if !harmful() {
		return l.Close()
	}
	go func() {
		// The last pause lets the interface, which is up by then, start to take packets.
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
