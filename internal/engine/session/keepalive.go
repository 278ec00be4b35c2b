package session

import (
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/work"
)

// keepAlive tracks how long a connection has been idle, in ticks. Only the reactor's ticking goroutine uses it.
type keepAlive struct {
	activity uint64 // requests retired plus messages received, as of the last check
	idle     int
	step     int // ticks since the last check
}

// longestStep is the most ticks between two checks. It limits how late an idle connection notices that the program has
// closed its PD.
const longestStep = 8

// Tick probes an idle connection with an empty write, which the peer's device acknowledges without involving the peer's
// program. If the peer is dead, the write's retries run out, which ends the connection. A connection with a pending
// request needs no probe.
func (s *sink) Tick() int {
	c, k := (*Conn)(s), &s.keepAlive
	c.queue.Tick()
	k.step = c.lookAtIdleTime()
	return k.step
}

// lookAtIdleTime sends a probe if one is due, and returns the number of ticks until the next check.
func (c *Conn) lookAtIdleTime() int {
	k, status := &c.keepAlive, c.queue.Status()
	c.mu.Lock()
	isOpen, activity := c.state == open, uint64(status.Retired)+uint64(c.arrived)
	c.mu.Unlock()
	if !isOpen {
		return 1
	}
	if activity != k.activity {
		// Assume that the activity came just after the last check, so that the probe is never late.
		k.activity, k.idle = activity, max(k.step-1, 0)
		return 1
	}
	// There is no completion if the program has closed the queue pair with its PD, or if it has failed while nothing was pending.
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
		_ = c.queue.Submit(&work.Send{Op: work.OpWrite}, nil, 0, sendq.Control) // it fails only if the connection has ended
		k.activity, k.idle = activity+1, 0
	}
	return min(patience-k.idle, longestStep)
}
