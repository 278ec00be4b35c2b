package engine

import (
	"sync"

	"github.com/pureverbs/pureverbs/work"
)

// MaxRequest returns the most that one request of a split transfer may move.
func (c *Conn) MaxRequest(op work.Op) int {
	if op == work.OpRead && c.maxRead != nil {
		return c.maxRead()
	}
	return c.maxPiece
}

// limitReads keeps each read within what the provider advises.
func (c *Conn) limitReads() {
	const leastMTU = 256
	maxRead := verbs.Caps(c.domain.Device()).MaxRead
	if maxRead == nil {
		return
	}
	c.maxRead = sync.OnceValue(func() int {
		attr, _ := c.qp.Query() // the read reports a queue pair that is closed
		return maxRead(max(attr.MTU, leastMTU))
	})
}
