package engine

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
	// drainTime is for a device that has stopped flushing; destroying the queue pair frees the buffers anyway.
	drainTime = time.Second
)

var (
	background = context.Background()
	errClosed  = fault.Explain(uverbs.ErrClosed, "the connection is closed")

	// ErrInterrupted means that the connection ended because a posted operation was cancelled.
	ErrInterrupted = errors.New("a posted operation was cancelled")
)

// Fail ends the connection for the given reason, without a goodbye, and does not wait.
func (c *Conn) Fail(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failLocked(cause)
}

// failLocked starts teardown. A nil cause leaves it to teardown to find one.
func (c *Conn) failLocked(cause error) {
	if c.cause == nil {
		c.cause = cause
	}
	if !c.failing {
		c.failing = true
		go c.tearDown()
	}
}

func (c *Conn) requestFailed(wc *work.Completion) {
	switch wc.Status {
	case work.StatusFlushed:
		c.failLocked(nil)
	case work.StatusRetryExceeded:
		c.failLocked(fault.Explain(wc.Err(), "the peer stopped answering: its process or machine has died, or the link to it is cut (%v)", wc.Status))
	default:
		c.failLocked(c.diagnose(wc))
	}
}

// awaitEnd waits out a teardown, which is short, and returns the connection's error. mu is held.
func (c *Conn) awaitEnd() error {
	if c.err == nil {
		c.mu.Unlock()
		<-c.done
		c.mu.Lock()
	}
	return c.err
}

// tearDown gets every buffer back from the device, and only then tells their owners.
func (c *Conn) tearDown() {
	d := c.domain
	var suspicion, leftovers error
	inKernel(func() {
		suspicion = c.qp.Err()
		// Messages that have arrived are polled before closing the queue pair drops them.
		ctx, cancel := context.WithTimeout(background, drainTime)
		defer cancel()
		suspicion = cmp.Or(suspicion, c.qp.Drain(ctx))
		d.flushCQs()

		c.mu.Lock()
		l, pools := c.link, c.pools
		c.pools = nil
		c.mu.Unlock()
		if l != nil {
			if err := l.Err(); err != nil {
				suspicion = fmt.Errorf("%w (the peer closed it or died, or the network changed)", err)
			}
			leftovers = c.closeLink(l)
		}
		leftovers = errors.Join(leftovers, c.closeQP(), c.freeBuffers())
		for _, pool := range pools {
			leftovers = errors.Join(leftovers, pool.Close())
		}
	})

	d.pollMu.Lock()
	if d.pollEmpty(); d.conns[c.number] == c {
		delete(d.conns, c.number)
	}
	d.recent = nil
	handler, err := c.settle(suspicion)
	if d.completeDue(); handler != nil {
		handler.Ended(c, err)
	}
	d.pollMu.Unlock()
	d.unreserve(c.room, c.reserved)

	level := slog.LevelWarn // but a foreign peer has no other way to close than to disconnect
	if errors.Is(err, uverbs.ErrClosed) || errors.Is(err, ErrPeerClosed) || c.config.Foreign && errors.Is(err, cm.ErrDisconnected) {
		level = slog.LevelDebug
	}
	c.log(level, "RDMA connection ended", slog.Any("error", errors.Join(err, leftovers)))
	c.leftovers = leftovers
	close(c.done)
	// Its calls may be waiting for buffers that other connections hold.
	d.small.rouse()
	d.large.rouse()
}

// settle fixes the connection's error, and ends everything that is pending. pollMu is held.
func (c *Conn) settle(suspicion error) (Handler, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	cause := c.blameLink(cmp.Or(c.cause, suspicion, errClosed))
	if c.peerSaidBye && !c.closed {
		cause = ErrPeerClosed // whatever failed, it failed for that
	}
	if c.err = cause; c.remote.IsValid() {
		c.err = fmt.Errorf("connection to %s ended: %w", describeAddr(c.remote), cause)
	}
	c.retireReceived()
	c.retire(c.staged, c.err)
	for c.direct.Len() > 0 {
		r := c.direct.Pop()
		c.domain.due = append(c.domain.due, completion{to: r.to, id: r.id, result: Result{Err: c.endOfMessages()}})
	}
	if c.buffers != nil && c.buffers.srq != nil {
		for i := range c.inbox.Len() {
			c.moveToHeap(c.inbox.At(i))
		}
	}
	c.wakeAllSenders()
	c.readable.Broadcast()
	c.directRoom.Broadcast()
	return c.handler, c.err
}

// Shutdown tells the peer that no more messages follow, and waits until it has all
// that were sent. Everything else still works. If ctx ends first, the connection
// carries on. A foreign peer is told nothing, but the wait is the same.
func (c *Conn) Shutdown(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shutDown = true
	c.wakeAllSenders()
	for !c.ending.delivered {
		switch {
		case c.failing:
			c.mu.Unlock()
			<-c.done
			c.mu.Lock()
			if !c.ending.delivered {
				return c.err
			}
		case !c.ending.staged && c.hasRoom():
			request := work.Send{Op: work.OpWrite}
			if !c.config.Foreign {
				request = c.control(controlEnd, 0)
			}
			c.messages++
			c.ending.conn, c.ending.staged = c, true
			c.stage(&request, slot{to: &c.ending, isMessage: true, ordinal: c.messages}, false)
			c.ring()
		default:
			if err := c.progress.Wait(ctx, c.domain, &c.mu); err != nil {
				return err
			}
		}
	}
	return nil
}

// An ending is the progress of a Shutdown.
type ending struct {
	conn      *Conn
	staged    bool
	delivered bool
}

func (e *ending) Complete(_ uint64, result Result) {
	e.conn.mu.Lock()
	defer e.conn.mu.Unlock()
	e.delivered = result.Err == nil
	e.conn.progress.Broadcast()
}

// Close ends the connection and waits until the device has given back every buffer.
// Pending operations fail with ErrClosed, and messages that wait are dropped.
func (c *Conn) Close() error {
	ctx, cancel := context.WithTimeout(background, lingerTime)
	defer cancel()
	c.end(ctx)
	d := c.domain
	d.mu.Lock()
	delete(d.open, c)
	d.mu.Unlock()
	return errors.Join(c.leftovers, c.release())
}

func (c *Conn) end(linger context.Context) {
	c.mu.Lock()
	if !c.closed {
		c.closed = true
		c.cause = cmp.Or(c.cause, errClosed)
		for c.inbox.Len() > 0 {
			m := c.inbox.Pop()
			c.repost(&m)
		}
		c.readable.Broadcast()
		c.sayGoodbye(linger)
		c.failLocked(nil)
	}
	c.mu.Unlock()
	<-c.done
}

// sayGoodbye tells the peer at once, and spares it a failure of the last message
// that it sent, whose acknowledgement may not have left yet. mu is held.
func (c *Conn) sayGoodbye(ctx context.Context) {
	if c.failing || !c.started || !c.hasRoom() {
		return
	}
	// For a peer without buffers posted ahead, the time of a round trip has to do.
	request := work.Send{Op: work.OpWrite}
	if c.peer.window > 0 {
		request = c.control(controlBye, c.arrived)
	}
	c.stage(&request, slot{}, false)
	end := c.staged
	for c.ring(); !c.failing && int32(c.retired-end) < 0; {
		if c.progress.Wait(ctx, c.domain, &c.mu) != nil {
			return
		}
	}
}
