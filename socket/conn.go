package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
)

// A transport is a *stream or a *net.TCPConn.
type transport interface {
	net.Conn
	io.ReaderFrom
	io.WriterTo
	CloseRead() error
	CloseWrite() error
}

// A Conn is the net.Conn that a Dialer or a Listener returns. Over both RDMA and TCP, its addresses are *net.TCPAddr
// values, and its errors other than io.EOF are *net.OpError values.
type Conn struct {
	transport transport
	rdma      *stream // the transport, or nil over TCP
	fallback  error
	meter     *meter

	// These count the calls under way that add their bytes to the meter only when they return.
	writes atomic.Int32 // Write over TCP, and copies to the connection
	copies atomic.Int32 // copies from the connection

	// Over TCP, these and writes tell Close what to wait for.
	timedOut atomic.Bool // whether the last write timed out
	broken   atomic.Bool // whether a write has reported the end of the connection
	shut     atomic.Bool
}

// newRDMAConn hands a stream to the program. Its counters also go into the totals of a listener, if given.
func newRDMAConn(conn *session.Conn, listener ...*totals) *Conn {
	s := newStream(conn)
	s.meter.connected(true)
	s.meter.follow(conn)
	s.meter.join(listener...)
	return &Conn{transport: s, rdma: s, meter: &s.meter}
}

// newTCPConn is newRDMAConn for TCP.
func newTCPConn(conn *net.TCPConn, listener ...*totals) *Conn {
	m := new(meter)
	m.connected(false)
	m.join(listener...)
	runtime.AddCleanup(conn, (*meter).close, m) // package net closes a connection that the program drops
	return &Conn{transport: conn, meter: m}
}

// Transport returns "rdma" or "tcp".
func (c *Conn) Transport() string {
	if c.rdma != nil {
		return networkRDMA
	}
	return networkTCP
}

// TCP returns the underlying connection if Transport is "tcp", for settings such as SetNoDelay. Over RDMA it returns nil.
// Keep reading, writing and closing through c, so that Stats is right and Close can report lost data.
func (c *Conn) TCP() *net.TCPConn {
	tcp, _ := c.transport.(*net.TCPConn)
	return tcp
}

// Fallback returns the reason why a dial of the network "auto" used TCP. For any other connection it returns nil.
func (c *Conn) Fallback() error { return c.fallback }

// Read reads the data that has arrived, and waits for at least one byte. After the last byte it returns io.EOF if the peer
// called Close or CloseWrite. If an RDMA peer died, the error matches syscall.ECONNRESET. A peer that breaks the protocol
// ends the connection, with ErrProtocol unless the device has refused the peer's request first.
func (c *Conn) Read(p []byte) (int, error) {
	if c.rdma != nil {
		return c.rdma.Read(p)
	}
	n, err := c.transport.Read(p)
	c.countTCP(&c.meter.received, int64(n), err)
	return n, err
}

// countTCP counts a call that has ended. A stream over RDMA counts for itself, as its data passes.
func (c *Conn) countTCP(f *flow, bytes int64, err error) {
	if c.rdma != nil {
		return
	}
	if bytes > 0 {
		f.copied(bytes)
	}
	_ = c.meter.failed(err)
}

// Write returns once p has been copied and is on its way. It waits while the peer's buffer is full. Over RDMA, a writer
// can always get at least half of BufferSize ahead of the reader, whatever the size of its writes. If the two sides set
// different sizes, the smaller one counts. After CloseWrite, or after the peer's Close, the error matches syscall.EPIPE.
func (c *Conn) Write(p []byte) (int, error) {
	if c.rdma != nil {
		return c.rdma.Write(p)
	}
	c.writes.Add(1)
	n, err := c.transport.Write(p)
	c.wrote(int64(n), err)
	return n, err
}

// wrote ends a call that is counted in writes.
func (c *Conn) wrote(bytes int64, err error) {
	c.countTCP(&c.meter.sent, bytes, c.ownError(err))
	c.timedOut.Store(errors.Is(err, os.ErrDeadlineExceeded))
	if errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.ETIMEDOUT) {
		c.broken.Store(true)
	}
	c.writes.Add(-1)
	c.leaveTotalsIfDone()
}

// copied ends a call that is counted in copies.
func (c *Conn) copied(bytes int64, err error) {
	c.countTCP(&c.meter.received, bytes, c.ownError(err))
	c.copies.Add(-1)
	c.leaveTotalsIfDone()
}

// ownError returns err if the TCP connection itself has failed, and nil if the other side of a copy has. Package net
// wraps both kinds in this connection's addresses. It blames any failure of a splice on the target.
func (c *Conn) ownError(err error) error {
	op, is := errors.AsType[*net.OpError](err)
	if !is {
		return nil
	}
	if _, wraps := errors.AsType[*net.OpError](op.Err); wraps {
		return c.ownError(op.Err)
	}
	_, fromKernel := errors.AsType[*os.SyscallError](op.Err)
	if op.Source == c.LocalAddr() && (fromKernel || op.Err == os.ErrDeadlineExceeded) {
		return err
	}
	return nil
}

// leaveTotalsIfDone takes a closed connection out of the totals, once the calls that Close has interrupted have added their bytes.
func (c *Conn) leaveTotalsIfDone() {
	if c.meter.closed.Load() && c.writes.Load() == 0 && c.copies.Load() == 0 {
		c.meter.close()
	}
}

// ReadFrom writes the data of r until io.EOF. Over RDMA, r reads straight into the registered send buffers. Only one
// ReadFrom at a time can do that, and concurrent calls make an extra copy.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	source, _ := r.(*Conn)
	if source != nil {
		r = source.transport // so that two TCP connections can splice
		source.copies.Add(1)
	}
	c.writes.Add(1)
	n, err := c.transport.ReadFrom(r)
	c.wrote(n, err)
	if source != nil {
		source.copied(n, err)
	}
	return n, err
}

// WriteTo writes the connection's data to w until io.EOF. Over RDMA, it passes the receive buffers to w without a copy.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	target, _ := w.(*Conn)
	if target != nil {
		w = target.transport // so that two TCP connections can splice
		target.writes.Add(1)
	}
	c.copies.Add(1)
	n, err := c.transport.WriteTo(w)
	c.copied(n, err)
	if target != nil {
		target.wrote(n, err)
	}
	return n, err
}

// CloseRead makes pending and future reads return io.EOF. Over TCP on Linux they first return what has arrived.
// The peer is not told, so its writes wait once this side's buffer is full.
func (c *Conn) CloseRead() error { return c.transport.CloseRead() }

// CloseWrite ends this side's data: the peer reads all that was written, and then io.EOF. Over RDMA, CloseWrite waits for
// the peer's acknowledgement and reports lost data, as Close does. Over TCP only Close does that.
func (c *Conn) CloseWrite() error {
	err := c.transport.CloseWrite()
	if err == nil {
		c.shut.Store(true)
	}
	return err
}

// Close ends this side's data as CloseWrite does, frees the connection, and makes pending calls fail with net.ErrClosed.
//
// Close waits up to 10 s for the peer's machine to acknowledge all that was written. If any bytes are missing, it returns
// an error with their number, unless a write has already reported the end of the connection. That includes bytes written
// to a peer that had already closed, such as the closing alert of TLS.
//
// Over RDMA the wait takes one round trip, whether or not the peer reads. Over TCP, Close does not wait if it interrupts a
// write or follows a write's timeout. On systems other than Linux, closing a TCP connection behaves as it does in package
// net.
func (c *Conn) Close() error {
	defer func() {
		c.meter.closed.Store(true)
		c.leaveTotalsIfDone()
	}()
	tcp := c.TCP()
	if tcp == nil || c.broken.Load() && querySendQueue(tcp, false).ended {
		return c.transport.Close()
	}
	patience := linger
	if c.writes.Load() > 0 || c.timedOut.Load() {
		patience = 0
	}
	return closeTCPStream(tcp, c.shut.Load(), patience)
}

// LocalAddr returns this side's address.
func (c *Conn) LocalAddr() net.Addr { return c.transport.LocalAddr() }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() net.Addr { return c.transport.RemoteAddr() }

// SetDeadline sets the read and write deadlines, as for any net.Conn. A deadline that passes does not harm the connection.
func (c *Conn) SetDeadline(t time.Time) error { return c.transport.SetDeadline(t) }

// SetReadDeadline sets the deadline of pending and future reads.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.transport.SetReadDeadline(t) }

// SetWriteDeadline sets the deadline of pending and future writes.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.transport.SetWriteDeadline(t) }
