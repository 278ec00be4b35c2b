package session

import (
	"context"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fifo"
)

// A fanIn lets one call receive from all the connections of a domain. It queues the connections that have a message or an
// error to report, and serves them in turn, so that a busy connection cannot starve the others.
type fanIn struct {
	// used is set by the first call of Domain.Next. Until then, connections skip the fanIn.
	used atomic.Bool

	mu      sync.Mutex
	ready   fifo.Queue[*Conn]
	changed reactor.Cond
	closed  bool
}

// An Owner is the public object that wraps a connection, such as a *qp.Conn.
type Owner interface{ Close() error }

// listing is a connection's state in its domain's fanIn. The connection's lock guards it.
type listing struct {
	owner  Owner // nil during the handshake, whose messages must not reach the program
	listed bool
	told   error // the last error that Domain.Next has reported for the connection
}

// Publish lets the domain's Next take the connection's messages.
func (c *Conn) Publish(owner Owner) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.buffers != nil {
		c.owner = owner
		c.offerToDomain()
	}
}

// offerToDomain queues the connection in its domain's fanIn, if it has something to report. mu is held.
func (c *Conn) offerToDomain() {
	if c.domain.fanIn.used.Load() {
		c.list()
	}
}

func (c *Conn) list() {
	if c.owner == nil || c.listed || c.inbox.Len() == 0 && c.untoldEnd() == nil {
		return
	}
	c.listed = true
	f := &c.domain.fanIn
	f.mu.Lock()
	f.ready.Push(c)
	f.changed.Signal()
	f.mu.Unlock()
}

// untoldEnd returns the next error that Domain.Next must report, or nil. That is io.EOF once the peer has called Shutdown,
// and then the connection's error. Each is reported once.
func (c *Conn) untoldEnd() error {
	switch {
	case c.closed:
		return nil
	case c.peerEnded && c.told == nil:
		return io.EOF
	case c.err != nil && (c.told == nil || c.told == io.EOF):
		return c.err
	}
	return nil
}

// An Arrival is a message on a connection. If Err is set, it instead says that the connection's messages have ended.
type Arrival struct {
	Conn  *Conn
	Owner Owner
	Message
	Err error
}

// Next returns the next message or error of any published connection. Canceling it loses nothing.
func (d *Domain) Next(ctx context.Context) (Arrival, error) {
	if !d.fanIn.used.Load() {
		d.startFanIn()
	}
	for {
		c, err := d.fanIn.pop(ctx, d.set)
		if err != nil {
			return Arrival{}, err
		}
		if a, found := c.takeArrival(); found { // the connection's own Recv may have been quicker
			return a, nil
		}
	}
}

func (d *Domain) startFanIn() {
	d.fanIn.used.Store(true)
	d.mu.Lock()
	conns := slices.Collect(maps.Keys(d.open))
	d.mu.Unlock()
	for _, c := range conns {
		c.mu.Lock()
		c.list()
		c.mu.Unlock()
	}
}

func (f *fanIn) pop(ctx context.Context, set *reactor.Set) (*Conn, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for !f.closed && f.ready.Len() == 0 {
		if err := f.changed.Wait(ctx, set, &f.mu); err != nil {
			return nil, err
		}
	}
	if f.closed {
		return nil, errDomainClosed
	}
	return f.ready.Pop(), nil
}

func (c *Conn) takeArrival() (a Arrival, found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	a = Arrival{Conn: c, Owner: c.owner}
	if c.inbox.Len() > 0 {
		a.Message, found = c.inbox.Pop(), true
		if a.buffer == onHeap {
			c.traffic.copiedBytes += uint64(len(a.Data))
		} else {
			c.traffic.zeroCopyBytes += uint64(len(a.Data))
		}
	} else if end := c.untoldEnd(); end != nil {
		a.Err, c.told, found = end, end, true
	}
	c.listed = false
	c.list()
	return a, found
}

func (f *fanIn) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed, f.ready = true, fifo.Queue[*Conn]{}
	f.changed.Broadcast()
}
