package engine

import (
	"time"

	"github.com/pureverbs/pureverbs/internal/kernel"
)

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
			case <-time.After(tickInterval):
			case <-l.Done():
			}
		}
		inKernel(func() { _ = l.Close() }) // nobody is left to tell
	}()
	return nil
}
