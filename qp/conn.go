// Package qp offers RDMA connections whose operations read like sequential Go:
// each call blocks until the device is done with it, and any number of goroutines
// may call at once.
//
// Operations take plain slices. One that lies within a region of the connection's
// PD goes without a copy; any other is sent inline or copied. The peer can reach only
// memory that the program has registered for it.
//
// When a call returns, its buffer is the caller's again, even after cancellation. A cancelled call
// that had not begun has done nothing. If the device has only a copy of its data, just the wait is given up,
// and the error matches [ErrMayComplete]. If the device has the caller's own registered memory, the only way
// to get that back is to end the connection. An operation that the device fails ends it too.
package qp

import (
	"context"
	"net/netip"
	"runtime/trace"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/tally"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Conn is a connected reliable queue pair. It must be closed, even after it has failed.
type Conn struct {
	conn   *session.Conn
	errors tally.Errors
	totals []*totals // which include it
}

// newConn hands a connection to the program.
func newConn(conn *session.Conn, totals ...*totals) *Conn {
	c := &Conn{conn: conn, totals: totals}
	for _, t := range totals {
		t.members.Join((*connSource)(c))
	}
	conn.Publish(c)
	return c
}

// A Message describes what Recv got.
type Message struct {
	_ struct{}

	Len    int // bytes in the buffer
	Imm    uint32
	HasImm bool
	// IsWrite is set for the notice of a WriteImm, whose data is in the region that it named. Len is 0.
	IsWrite bool
}

// Send sends p as one message, and returns when the peer's device has it. It waits
// while the peer is too many messages behind (see Config.RecvDepth). A message larger than the peer's
// Config.MaxMessage is refused.
func (c *Conn) Send(ctx context.Context, p []byte) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Send").End()
	}
	return c.named("send", c.conn.Send(ctx, work.OpSend, p, 0))
}

// SendImm is Send with a number that arrives beside the data.
func (c *Conn) SendImm(ctx context.Context, p []byte, imm uint32) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.SendImm").End()
	}
	return c.named("send", c.conn.Send(ctx, work.OpSendImm, p, imm))
}

// Recv waits for the next message and puts it into p. If p is too short, it returns
// the message's description with io.ErrShortBuffer, and keeps the message for the next call.
//
// Messages that arrived before the connection ended are still delivered. After them
// comes io.EOF if the peer called Shutdown, and otherwise the connection's error.
func (c *Conn) Recv(ctx context.Context, p []byte) (Message, error) {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Recv").End()
	}
	return c.messageOf(c.conn.Recv(ctx, p))
}

func (c *Conn) messageOf(result session.Result) (Message, error) {
	return Message{Len: result.Len, Imm: result.Imm, HasImm: result.HasImm, IsWrite: result.IsWrite}, c.named("receive", result.Err)
}

// Write writes p, of any length, to the start of dst. The peer's program is not told.
// After an error, any part of it may have been written.
func (c *Conn) Write(ctx context.Context, dst work.Remote, p []byte) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Write").End()
	}
	return c.named("write", c.conn.Transfer(ctx, work.OpWrite, dst, p, 0))
}

// WriteImm is Write after which the peer's Recv gets a message with imm.
func (c *Conn) WriteImm(ctx context.Context, dst work.Remote, p []byte, imm uint32) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.WriteImm").End()
	}
	return c.named("write", c.conn.Transfer(ctx, work.OpWriteImm, dst, p, imm))
}

// Read fills p, of any length, from the start of src.
func (c *Conn) Read(ctx context.Context, src work.Remote, p []byte) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Read").End()
	}
	return c.named("read", c.conn.Transfer(ctx, work.OpRead, src, p, 0))
}

// FetchAdd adds delta to the aligned 8-byte word at the start of at, and returns its
// old value. It is atomic against other atomics through the peer's device, but not against the peer's CPU.
func (c *Conn) FetchAdd(ctx context.Context, at work.Remote, delta uint64) (old uint64, err error) {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.FetchAdd").End()
	}
	old, err = c.conn.Atomic(ctx, work.OpFetchAdd, at, delta, 0)
	return old, c.named("fetch-add", err)
}

// CompareSwap stores swap in the word if it equals compare, and returns its old value. The rest is as for FetchAdd.
func (c *Conn) CompareSwap(ctx context.Context, at work.Remote, compare, swap uint64) (old uint64, err error) {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.CompareSwap").End()
	}
	old, err = c.conn.Atomic(ctx, work.OpCompareSwap, at, swap, compare)
	return old, c.named("compare-swap", err)
}

// Do posts requests in order, with at most one doorbell for every 16 that fit the queue, and waits for
// them all. If one is malformed, none is posted. Each may have 4 SGEs or 88 inline
// bytes. IDs and the Unsignaled flag are ignored. If any has an SGE, cancelling Do once the first
// is posted ends the connection. Start has a wait that can be cancelled freely.
func (c *Conn) Do(ctx context.Context, reqs ...work.Send) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Do").End()
	}
	return c.named("do requests", c.conn.Do(ctx, reqs...))
}

// Shutdown ends this side's messages: the peer receives all that were sent, and then
// io.EOF. It returns when the peer's device has them. Recv, Read, Write and atomics
// keep working, and cancelling it does not end the connection.
func (c *Conn) Shutdown(ctx context.Context) error { return c.named("shut down", c.conn.Shutdown(ctx)) }

// Close ends the connection. Pending calls fail with uverbs.ErrClosed, and the peer's
// with ErrPeerClosed, except for the sends of messages that this side has received: it
// is safe right after Recv. Without a Domain it also closes the PD and the regions in it.
func (c *Conn) Close() error {
	err := c.conn.Close()
	for _, t := range c.totals {
		t.members.Leave((*connSource)(c))
	}
	return err
}

// Done is closed when the connection has ended, for whatever reason.
func (c *Conn) Done() <-chan struct{} { return c.conn.Done() }

// Err returns why the connection ended, or nil while it works.
func (c *Conn) Err() error { return c.conn.Err() }

// PD returns the protection domain in which to register memory for this connection.
func (c *Conn) PD() *uverbs.PD { return c.conn.Domain().PD() }

// PeerData returns the peer's Config.UserData, or the answer of its accept hook.
func (c *Conn) PeerData() []byte { return c.conn.PeerData() }

// LocalAddr returns this side's address. After Dial or Listen it is the one by which the two have met,
// perhaps over TCP. Otherwise it is the GID, with port 0. Info has the GID in every case.
func (c *Conn) LocalAddr() netip.AddrPort { return c.conn.LocalAddr() }

// RemoteAddr returns the peer's address, as LocalAddr does this side's.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.conn.RemoteAddr() }

// Info holds the settings in force on a connection.
type Info struct {
	_ struct{}

	Device string
	QPN    uint32
	// QP is the queue pair's state, addresses, MTU and timers; zero once the connection has ended.
	QP uverbs.QPAttr

	MaxSend   int // the largest message that the peer takes
	MaxRecv   int // the largest message that this side takes
	SendDepth int
	RecvDepth int
}

// Info returns the connection's settings.
func (c *Conn) Info() Info {
	config := c.conn.Config()
	attr, _ := c.conn.QP().Query()
	return Info{
		Device: c.PD().Device().Name(), QPN: c.conn.QP().Number(), QP: attr,
		MaxSend: c.conn.PeerMaxMessage(), MaxRecv: config.MaxMessage, SendDepth: config.SendDepth, RecvDepth: config.RecvDepth,
	}
}
