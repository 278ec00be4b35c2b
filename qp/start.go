package qp

import (
	"context"

	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/work"
)

// An Op tracks the requests of one call of Start. Its methods are safe for concurrent use.
type Op struct {
	op   sendq.Op
	conn *Conn
}

// Start is the asynchronous form of Do: it submits the requests and returns at once. Requests that do not fit the send
// queue yet wait in the connection. The requests of successive calls are posted in order. Start copies inline data before
// it returns. The device may use the memory of the SGEs until the Op has ended. Closing the connection ends every Op.
//
// Start returns uverbs.ErrQueueFull while 65,536 requests are waiting. If Start returns an error, it has posted nothing.
func (c *Conn) Start(reqs ...work.Send) (*Op, error) {
	op := &Op{conn: c}
	if err := c.conn.Queue().Start(&op.op, reqs); err != nil {
		return nil, c.failed("start requests", err)
	}
	return op, nil
}

// Wait returns nil once all the requests have succeeded, or the connection's error if one has failed. If ctx ends first,
// Wait returns ctx's error, and the requests continue.
func (op *Op) Wait(ctx context.Context) error {
	return op.conn.named("wait for requests", op.op.Wait(ctx))
}

// Done returns a channel that is closed when the requests have ended, for use in a select. Wait has lower latency, because
// it polls the device.
func (op *Op) Done() <-chan struct{} { return op.op.Done() }

// Err returns the connection's error if a request has failed. It returns nil while the requests are running, and after
// they have succeeded.
func (op *Op) Err() error { return op.op.Err() }
