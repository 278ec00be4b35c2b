package session

import (
	"log/slog"
	"net/netip"
)

// A state is a stage of a connection's life. It only ever advances, under the connection's lock:
//
//	connecting -> open       start, once the queue pair is connected
//	connecting -> draining   fail
//	open       -> draining   fail: a request has failed, the link or the peer has ended, or Close has said goodbye
//	draining   -> ended      settle, once the device has given back every buffer
//
// Each direction's messages can end earlier: this side's with Shutdown, and the peer's as peerEnded says.
type state uint8

const (
	connecting state = iota
	open
	draining // nothing more is posted
	ended    // the connection has its error
)

// life holds a connection's state, and why the connection ended. The connection's lock guards it.
type life struct {
	state state
	link  link  // or nil
	cause error // why it is draining, if that is known
	err   error // why it has ended
	// closed says that the program has called Close, which it may do in any state.
	closed bool
}

// A link is the side channel that reports the end of a connection. It is either the connection manager's ID, or the stream
// over which the connection was made. When a link ends, it calls the connection's linkEnded.
type link interface {
	Done() <-chan struct{}
	Err() error
	Close() error
}

// start is called once the queue pair is connected. It takes over l, which may be nil.
func (c *Conn) start(l link, local, remote netip.AddrPort) {
	c.mu.Lock()
	c.local, c.remote, c.state = local, remote, max(c.state, open)
	c.mu.Unlock()
	c.log(slog.LevelDebug, "RDMA connection established")
	if l != nil {
		c.follow(l)
	}
}

// follow takes ownership of l, and ends the connection when l ends.
func (c *Conn) follow(l link) {
	c.mu.Lock()
	c.link = l
	tooLate := c.state >= draining
	c.mu.Unlock()
	if tooLate {
		_ = l.Close() // teardown may have missed it
	} else if l.Err() != nil {
		c.linkEnded()
	}
}

// linkEnded ends the connection. Before follow was called it does nothing, because the handshake then reports a better
// error.
func (c *Conn) linkEnded() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link != nil {
		c.fail(nil)
	}
}

// Fail ends the connection for the given reason, without a goodbye, and does not wait.
func (c *Conn) Fail(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fail(cause)
}

// fail starts teardown. If cause is nil, teardown finds out the cause. mu is held.
func (c *Conn) fail(cause error) {
	if c.cause == nil {
		c.cause = cause
	}
	if c.state < draining {
		c.state = draining
		c.queue.Stop()
		go c.tearDown()
	}
}

// explain replaces an error from a buffer pool with the connection's error, if the connection is ending. It waits for
// teardown, which is short.
func (c *Conn) explain(err error) error {
	c.mu.Lock()
	ending := c.state >= draining
	c.mu.Unlock()
	if !ending {
		return err
	}
	<-c.done
	return c.Err()
}

// Done is closed when the connection has ended and the device has given back every buffer.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns nil until the connection has ended, and then why.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}
