// Package qp offers RDMA connections whose operations read like sequential Go. Each call blocks until the device has
// finished it, and any number of goroutines may call at once. The name stands for queue pair (QP), which is RDMA's
// counterpart of a socket.
//
// A [Conn] sends and receives whole messages. It also reads, writes and atomically updates the peer's memory, without
// involving the peer's CPU. Choose this package if you want those one-sided operations between two programs. Choose
// package socket if you need a net.Conn, package transfer for bulk data over many devices or on AWS EFA, and package
// uverbs if you want to manage the queues yourself.
//
// # Memory
//
// A device can use only memory that is registered with it. Such a memory region (MR) belongs to a protection domain (PD),
// and each connection has one PD. The operations take ordinary slices. If a slice lies within a region of the connection's
// PD, the device uses it directly. Any other slice is copied. The peer can reach only the regions that the program has
// registered with remote access, and names them with a work.Remote. [Conn.Do] and a few other calls take a scatter-gather
// element (SGE) instead of a slice, which is a range of a region.
//
// # Cancellation
//
// When a call returns, the caller may reuse its buffer, even if the call was canceled. What else a cancellation does
// depends on how far the call had got:
//
//   - If the operation had not been handed to the device, nothing has happened.
//   - If the device has only a copy of the data, the call stops waiting, and its error matches [ErrMayComplete].
//   - If the device is using the caller's registered memory, the connection ends, because nothing else gets that memory
//     back.
//
// An operation that the device reports as failed also ends the connection.
package qp

import (
	"context"
	"net/netip"
	"runtime/trace"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Conn is a reliable connection to one peer. It must be closed, even after it has failed.
type Conn struct {
	conn  *session.Conn
	meter *meter
}

// newConn hands a connection to the program.
func newConn(conn *session.Conn, totals ...*totals) *Conn {
	c := &Conn{conn, newMeter(conn, totals)}
	conn.Publish(c)
	return c
}

// A Message describes what Recv got.
type Message struct {
	_ struct{}

	Len    int // bytes in the buffer
	Imm    uint32
	HasImm bool
	// IsWrite says that the message is the notice of the peer's WriteImm. The data is then in the region that the peer named,
	// and Len is 0.
	IsWrite bool
}

// Send sends p as one message, and returns when the peer's device has received it. It waits if the peer already has
// Config.RecvDepth messages that it has not received. It refuses a message that is larger than the peer's
// Config.MaxMessage.
func (c *Conn) Send(ctx context.Context, p []byte) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Send").End()
	}
	return c.named("send", c.conn.Send(ctx, work.OpSend, p, 0))
}

// SendImm is like Send, but also sends an immediate value, which the peer finds in Message.Imm.
func (c *Conn) SendImm(ctx context.Context, p []byte, imm uint32) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.SendImm").End()
	}
	return c.named("send", c.conn.Send(ctx, work.OpSendImm, p, imm))
}

// Recv waits for the next message and puts it into p. If p is too short, Recv returns the message's description with
// io.ErrShortBuffer, and keeps the message for the next call.
//
// Recv still delivers the messages that arrived before the connection ended. After those, it returns io.EOF if the peer
// called Shutdown, and otherwise the connection's error.
func (c *Conn) Recv(ctx context.Context, p []byte) (Message, error) {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Recv").End()
	}
	return c.messageOf(c.conn.Recv(ctx, p))
}

func (c *Conn) messageOf(result session.Result) (Message, error) {
	return Message{Len: result.Len, Imm: result.Imm, HasImm: result.HasImm, IsWrite: result.IsWrite}, c.named("receive", result.Err)
}

// Write writes p, which may have any length, to the start of the peer's memory dst. The peer's program is not notified.
// After an error, any part of p may have been written.
func (c *Conn) Write(ctx context.Context, dst work.Remote, p []byte) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Write").End()
	}
	return c.named("write", c.conn.Transfer(ctx, work.OpWrite, dst, p, 0))
}

// WriteImm is like Write, but notifies the peer: once the data is in place, the peer's Recv returns a message with imm.
func (c *Conn) WriteImm(ctx context.Context, dst work.Remote, p []byte, imm uint32) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.WriteImm").End()
	}
	return c.named("write", c.conn.Transfer(ctx, work.OpWriteImm, dst, p, imm))
}

// Read fills p, which may have any length, from the start of the peer's memory src.
func (c *Conn) Read(ctx context.Context, src work.Remote, p []byte) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Read").End()
	}
	return c.named("read", c.conn.Transfer(ctx, work.OpRead, src, p, 0))
}

// FetchAdd adds delta to the 8-byte word at the start of at, which must be aligned, and returns the word's old value. It
// is atomic with respect to other atomics that go through the peer's device, but not with respect to the peer's CPU.
func (c *Conn) FetchAdd(ctx context.Context, at work.Remote, delta uint64) (old uint64, err error) {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.FetchAdd").End()
	}
	old, err = c.conn.Atomic(ctx, work.OpFetchAdd, at, delta, 0)
	return old, c.named("fetch-add", err)
}

// CompareSwap stores swap in the word at the start of at if that word equals compare, and returns the word's old value.
// The rules of FetchAdd for alignment and atomicity apply.
func (c *Conn) CompareSwap(ctx context.Context, at work.Remote, compare, swap uint64) (old uint64, err error) {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.CompareSwap").End()
	}
	old, err = c.conn.Atomic(ctx, work.OpCompareSwap, at, swap, compare)
	return old, c.named("compare-swap", err)
}

// Do posts several requests in order, and waits for them all. That is cheaper than a call for each, because up to 16
// requests share one notification of the device. If any request is malformed, none is posted. Each request may have up to
// 4 SGEs or 88 inline bytes. Do ignores the requests' IDs and the flag Unsignaled.
//
// If any request has an SGE, canceling Do after the first was posted ends the connection. Use Start if you need a wait
// that can be canceled without that.
func (c *Conn) Do(ctx context.Context, reqs ...work.Send) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.Do").End()
	}
	return c.named("do requests", c.conn.Do(ctx, reqs...))
}

// Shutdown ends this side's messages: the peer receives all that were sent, and then io.EOF. Shutdown returns when the
// peer's device has those messages. Recv, Read, Write and the atomics keep working afterwards. Canceling Shutdown does not
// end the connection.
func (c *Conn) Shutdown(ctx context.Context) error { return c.named("shut down", c.conn.Shutdown(ctx)) }

// Close ends the connection. This side's pending calls fail with uverbs.ErrClosed, and the peer's fail with ErrPeerClosed.
// The peer's Send still succeeds if this side has received its message, so it is safe to call Close right after Recv. If
// the connection has no Domain, Close also closes its PD and the regions in it.
func (c *Conn) Close() error {
	defer c.meter.close()
	return c.conn.Close()
}

// Done returns a channel that is closed when the connection has ended, for whatever reason.
func (c *Conn) Done() <-chan struct{} { return c.conn.Done() }

// Err returns why the connection ended, or nil while it works.
func (c *Conn) Err() error { return c.conn.Err() }

// PD returns the protection domain in which to register memory for this connection.
func (c *Conn) PD() *uverbs.PD { return c.conn.Domain().PD() }

// PeerData returns the peer's Config.UserData, or the answer of its accept hook.
func (c *Conn) PeerData() []byte { return c.conn.PeerData() }

// LocalAddr returns this side's address. For a connection from Dial or a Listener, that is the address at which the two
// sides met, perhaps over TCP. For any other connection it is the GID, which is the RDMA port's own address, with port 0.
// Info gives the GID in every case.
func (c *Conn) LocalAddr() netip.AddrPort { return c.conn.LocalAddr() }

// RemoteAddr returns the peer's address, in the same form as LocalAddr.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.conn.RemoteAddr() }

// Info holds the settings in force on a connection.
type Info struct {
	_ struct{}

	Device string
	QPN    uint32
	// QP has the queue pair's state, addresses, MTU and timers. It is zero once the connection has ended.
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
