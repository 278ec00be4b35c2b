package qp

import (
	"context"

	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/work"
)

// An Op is the requests of one call of Start. Its methods are safe for concurrent use.
type Op struct {
	op   sendq.Op
	conn *Conn
}

// Start is the asynchronous form of Do: it hands the requests over, and returns at once. Requests for which there is
// no room yet wait in the connection, and those of successive calls are posted in their order. Inline data is copied
// during the call. The memory of the SGEs is the device's until the Op has ended, which Close brings about.
//
// While 65,536 requests are waiting for room, Start returns uverbs.ErrQueueFull. After an error, nothing was posted.
func (c *Conn) Start(reqs ...work.Send) (*Op, error) {
	op := &Op{conn: c}
	if err := c.conn.Queue().Start(&op.op, reqs); err != nil {
		return nil, c.failed("start requests", err)
	}
	return op, nil
}

// Wait returns nil once all the requests have succeeded, or the connection's error if one has failed.
// If ctx ends first, Wait returns its error, and the requests go on.
func (op *Op) Wait(ctx context.Context) error {
	return op.conn.named("wait for requests", op.op.Wait(ctx))
}

// Done returns a channel that is closed when the requests have ended, for use in a select. Wait is quicker, because it polls.
func (op *Op) Done() <-chan struct{} { return op.op.Done() }

// Err returns the connection's error if a request has failed. It returns nil while they are under way, and after their success.
func (op *Op) Err() error { return op.op.Err() }
