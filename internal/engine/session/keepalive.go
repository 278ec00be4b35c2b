package session

import (
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/work"
)

// keepAlive is a connection's account of its idle time, in ticks. Only its reactor's goroutine uses it.
type keepAlive struct {
	activity uint64 // requests retired and messages received, as of the last look
	idle     int
	step     int // since the last look
}

// longestStep bounds how late an idle connection finds that the program has closed its PD.
const longestStep = 8

// Tick probes an idle connection with an empty write, which the peer's device acknowledges without
// involving its program. If it does not, the request's retries run out. A pending request serves as well.
func (s *sink) Tick() int {
	c, k := (*Conn)(s), &s.keepAlive
	c.queue.Tick()
	k.step = c.lookAtIdleTime()
	return k.step
}

// lookAtIdleTime returns after how many ticks to look again.
func (c *Conn) lookAtIdleTime() int {
	k, status := &c.keepAlive, c.queue.Status()
	c.mu.Lock()
	isOpen, activity := c.state == open, uint64(status.Retired)+uint64(c.arrived)
	c.mu.Unlock()
	if !isOpen {
		return 1
	}
	if activity != k.activity {
		// It may have been just after the last look, and a probe must not be late.
		k.activity, k.idle = activity, max(k.step-1, 0)
		return 1
	}
	// No completion tells of a queue pair that the program closed with its PD, or that failed with nothing pending.
	if _, closed := c.qp.PostSend(); closed != nil || c.qp.Err() != nil {
		c.Fail(closed)
		return 1
	}
	if status.Staged != status.Retired {
		return 1
	}
	if c.config.KeepAlive <= 0 {
		return longestStep
	}
	k.idle += k.step
	patience := int((c.config.KeepAlive-1)/reactor.TickInterval) + 1
	if k.idle >= patience {
		_ = c.queue.Submit(&work.Send{Op: work.OpWrite}, nil, 0, sendq.Control) // which fails only after the end
		k.activity, k.idle = activity+1, 0
	}
	return min(patience-k.idle, longestStep)
}
