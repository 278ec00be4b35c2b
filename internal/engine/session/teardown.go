package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	// lingerTime is the longest that Close waits for the peer to acknowledge its goodbye.
	lingerTime = 250 * time.Millisecond
	// drainTime limits the wait for a device that does not flush its queue pair. Destroying the queue pair frees the buffers
	// anyway.
	drainTime = time.Second
)

var errClosed = fault.Explain(uverbs.ErrClosed, "the connection is closed")

func (c *Conn) sendFailed(wc *work.Completion) {
	if c.queue.Failed(wc.ID) {
		c.requestFailed(wc)
	}
}

func (c *Conn) requestFailed(wc *work.Completion) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch wc.Status {
	case work.StatusFlushed:
		c.fail(nil)
	case work.StatusRetryExceeded:
		c.fail(fault.Explain(wc.Err(), "the peer stopped answering: its process or machine has died, or the link to it is cut (%v)", wc.Status))
	default:
		c.fail(c.diagnose(wc))
	}
}

// tearDown gets every buffer back from the device, and only then tells their owners.
func (c *Conn) tearDown() {
	c.copies.Close() // its calls may be waiting for buffers that other connections hold
	var suspicion, err error
	c.config.inKernel(func() { suspicion, c.leftovers = c.dismantle() })
	c.attachment.Detach(func() { err = c.settle(suspicion) })

	level := slog.LevelWarn // an orderly close is no warning, and for a foreign peer that includes a disconnect
	if errors.Is(err, uverbs.ErrClosed) || errors.Is(err, ErrPeerClosed) || c.config.Foreign && errors.Is(err, cm.ErrDisconnected) {
		level = slog.LevelDebug
	}
	c.log(level, "RDMA connection ended", slog.Any("error", errors.Join(err, c.leftovers)))
	close(c.done)
}

// dismantle closes the link and the queue pair. suspicion is what those two report as the reason for the connection's end.
// leftovers is the error from anything that could not be closed.
func (c *Conn) dismantle() (suspicion, leftovers error) {
	ctx, cancel := context.WithTimeout(background, drainTime)
	defer cancel()
	suspicion = c.qp.Err()
	suspicion = cmp.Or(suspicion, c.qp.Drain(ctx))
	// Poll the messages that have arrived, because closing the queue pair would drop them. Poll the domain's other connections
	// too, because a message on one of them may say why the peer has closed this one.
	for _, shard := range c.domain.shards {
		shard.poller.Flush()
	}

	c.mu.Lock()
	l := c.link
	c.mu.Unlock()
	if l != nil {
		if err := l.Err(); err != nil {
			suspicion = fmt.Errorf("%w (the peer closed it or died, or the network changed)", err)
		}
		leftovers = c.closeLink(l)
	}
	return suspicion, errors.Join(leftovers, c.closeQP(), c.freeBuffers())
}

// settle decides the connection's error, and ends every pending operation with it. It runs under the rules for the sink.
func (c *Conn) settle(suspicion error) error {
	c.mu.Lock()
	err := c.blameLink(cmp.Or(c.cause, suspicion, errClosed))
	if c.goodbye != nil && !c.closed {
		err = ErrPeerClosed // any other failure followed from the peer's close
	}
	if c.remote.IsValid() {
		err = fmt.Errorf("connection to %s ended: %w", describeAddr(c.remote), err)
	}
	c.state, c.err = ended, err
	c.windowShare.release()
	for i := 0; i < c.inbox.Len() && c.shared != nil; i++ {
		c.moveToHeap(c.inbox.At(i))
	}
	c.readable.Broadcast()
	c.offerToDomain()
	goodbye, handler := c.goodbye, c.handler
	c.mu.Unlock()

	if goodbye != nil {
		c.queue.Received(goodbye.received)
	}
	c.queue.End(err)
	c.flushDirect()
	if handler != nil {
		handler.Ended(c, err)
	}
	return err
}
