package session

import (
	"cmp"
	"context"
	"errors"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/work"
)

// shutdown is the progress of Shutdown. The connection's lock guards it.
type shutdown struct {
	begun, over bool
	err         error
	changed     reactor.Cond
}

// Shutdown tells the peer that no more messages follow, and waits until the peer has all that were sent. Receives, reads,
// writes and atomics still work afterwards. If ctx ends first, the connection stays up. A foreign peer is told nothing,
// but Shutdown still waits.
func (c *Conn) Shutdown(ctx context.Context) error {
	s := &c.shutdown
	c.mu.Lock()
	defer c.mu.Unlock()
	if !s.begun {
		s.begun = true
		c.mu.Unlock()
		c.sendEnd()
		c.mu.Lock()
	}
	for !s.over {
		if err := s.changed.Wait(ctx, c.set, &c.mu); err != nil {
			return err
		}
	}
	return s.err
}

func (c *Conn) sendEnd() {
	request := work.Send{Op: work.OpWrite}
	if !c.config.Foreign {
		request = c.control(controlEnd, 0)
	}
	c.queue.Seal()
	if err := c.queue.Submit(&request, (*endCompleter)(c), 0, sendq.Last); err != nil {
		(*endCompleter)(c).Complete(0, err)
	}
}

// An endCompleter is a Conn in its role as the Completer of the request that ends its messages.
type endCompleter Conn

func (c *endCompleter) Complete(_ uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shutdown.over, c.shutdown.err = true, err
	c.shutdown.changed.Broadcast()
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
	first, wasOpen, arrived := !c.closed, c.state == open, c.arrived
	c.closed, c.cause = true, cmp.Or(c.cause, errClosed)
	for c.inbox.Len() > 0 {
		c.repost(new(c.inbox.Pop()))
	}
	c.readable.Broadcast()
	c.mu.Unlock()
	if first {
		if wasOpen {
			c.sayGoodbye(linger, uint16(arrived))
		}
		c.Fail(nil)
	}
	<-c.done
}

// sayGoodbye tells the peer that this side is closing, and how many messages it has received. Without that count, the
// peer's last send could fail although it arrived, because the device may not have acknowledged it yet.
func (c *Conn) sayGoodbye(ctx context.Context, received uint16) {
	if !c.queue.Status().HasRoom {
		return
	}
	// A peer without posted buffers cannot take a control message. An empty write at least gives the acknowledgement a round trip's time to leave.
	request := work.Send{Op: work.OpWrite}
	if c.peer.window > 0 {
		request = c.control(controlBye, received)
	}
	pending, err := c.queue.Post(background, &request, sendq.Control)
	if err == nil {
		pending, _ = c.queue.Wait(ctx, pending) // the connection ends either way
		c.queue.Withdraw(pending)
	}
}
