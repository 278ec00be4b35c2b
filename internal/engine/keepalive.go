package engine

import (
	"time"

	"github.com/pureverbs/pureverbs/work"
)

// tickInterval is how often a domain looks at its connections, and at its CQs if nobody else does.
const tickInterval = 250 * time.Millisecond

func (d *Domain) tick() {
	ticker := time.NewTicker(tickInterval)
	defer ticker.Stop()
	var conns []*Conn
	for {
		select {
		case <-ticker.C:
		case <-d.stop:
			return
		}
		d.pollMu.Lock()
		d.pollEmpty()
		for _, c := range d.conns {
			conns = append(conns, c)
		}
		d.pollMu.Unlock()
		for _, c := range conns {
			c.starved.Store(false)
			c.probeIfIdle()
		}
		d.retryUndrained()
		clear(conns)
		conns = conns[:0]
	}
}

// probeIfIdle posts an empty write, which the peer's device acknowledges without
// involving its program. If it does not, the request's retries run out. A pending
// request serves as well.
func (c *Conn) probeIfIdle() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.heard || !c.started || c.failing {
		c.heard, c.idle = false, 0
		return
	}
	// No completion tells of a queue pair that the program closed with its PD, or that failed with nothing pending.
	if _, closed := c.qp.PostSend(); closed != nil || c.qp.Err() != nil {
		c.failLocked(closed)
		return
	}
	if c.idle += tickInterval; c.idle >= c.config.KeepAlive && c.config.KeepAlive > 0 && c.staged == c.retired {
		c.stage(&work.Send{Op: work.OpWrite}, slot{}, false)
		c.ring()
	}
}
