package socket

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A stream's bytes travel in chunks. Each chunk is one message of the engine, and costs one credit.
const (
	window = 16 // chunks that the peer may send ahead
	// minWindow is the smallest window with which a writer has credits to use, beyond the one that it reserves for Close.
	minWindow  = 4
	sendChunks = 8
	sendDepth  = 2 * window

	minBufferSize     = 16 << 10
	maxBufferSize     = 64 << 20
	defaultBufferSize = 512 << 10
	// Under a limit on locked memory, the default buffer is at most this fraction of it.
	lockLimitShare = 64

	// linger bounds the wait for a peer's device to acknowledge the last data.
	linger = 10 * time.Second
)

// streamConfig returns the engine's settings for the fields that Dialer and ListenConfig share.
func streamConfig(device *uverbs.Device, bufferSize int, keepAlive, spin time.Duration, qp uverbs.ConnectConfig) (session.Config, error) {
	if bufferSize != 0 && (bufferSize < minBufferSize || bufferSize > maxBufferSize) {
		return session.Config{}, fault.OutOfRange("BufferSize", bufferSize, maxBufferSize, "BufferSize is %d, but must be between %d and %d", bufferSize, minBufferSize, maxBufferSize)
	}
	config := session.Config{
		Protocol: session.ProtocolStream, Device: device, KeepAlive: keepAlive, Spin: spin, QP: qp,
		MaxMessage: cmp.Or(bufferSize, bufferSizeFor(machineOf(device))) / window,
		RecvDepth:  window, SendDepth: sendDepth, MaxSendSGE: 1, CopyBuffers: sendChunks,
	}
	return config, config.Check()
}

func bufferSizeFor(machine kernel.System) int {
	return int(min(max(machine.Memory().LockLimit/lockLimitShare, minBufferSize), defaultBufferSize))
}

// admitStream returns an error for a connection that would be unable to write. It runs during the dial, when an "auto"
// dialer can still fall back to TCP.
func admitStream(conn *session.Conn) error {
	if conn.PeerWindow() < minWindow {
		return protocolError("it offers a window of %d chunks, and a stream needs %d", conn.PeerWindow(), minWindow)
	}
	// One buffer is for the pending chunk, and one for the source of a ReadFrom, which may keep it for ever.
	copies, size := conn.Copies(), conn.Config().MaxMessage
	first, err := copies.TryGet(size)
	if err != nil {
		return err
	}
	defer first.Release()
	second, err := copies.TryGet(size)
	if second != nil {
		second.Release()
	} else if err == nil {
		err = fault.Explain(uverbs.ErrMemlock, "the locked-memory limit leaves no room for a stream's send buffers; raise it (ulimit -l), or lower BufferSize")
	}
	return err
}

// A stream is a byte stream over RDMA.
type stream struct {
	conn          *session.Conn
	local, remote *net.TCPAddr
	closed        atomic.Bool
	writeFailed   atomic.Bool // whether a write has reported the end of the connection

	meter meter
	in    reader
	out   writer
}

// A direction is what reading and writing have in common.
type direction struct {
	mu       sync.Mutex // held for a whole call
	deadline *deadline
	op       string
	timeout  error // allocated once, because timeouts are routine for servers
}

func newStream(conn *session.Conn) *stream {
	s := &stream{conn: conn, local: net.TCPAddrFromAddrPort(conn.LocalAddr()), remote: net.TCPAddrFromAddrPort(conn.RemoteAddr())}
	for op, d := range map[string]*direction{"read": &s.in.direction, "write": &s.out.direction} {
		d.op, d.deadline, d.timeout = op, newDeadline(), s.opError(op, os.ErrDeadlineExceeded)
	}
	s.out.init(conn)
	return s
}

func (s *stream) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: networkRDMA, Source: s.local, Addr: s.remote, Err: err}
}

// explain turns an error from the engine or from a deadline into the error that the public call returns, and counts it.
func (s *stream) explain(d *direction, err error) error {
	switch {
	case err == nil:
		return nil
	case s.closed.Load():
		err = net.ErrClosed
	case err == io.EOF:
		return err
	case err == os.ErrDeadlineExceeded:
		return s.meter.failed(d.timeout)
	case err == errWriteClosed:
	case d == &s.out.direction:
		s.writeFailed.Store(true)
		err = likeWriteError(err)
	default:
		err = aliased{err, syscall.ECONNRESET}
	}
	return s.meter.failed(s.opError(d.op, err))
}

func (s *stream) LocalAddr() net.Addr  { return s.local }
func (s *stream) RemoteAddr() net.Addr { return s.remote }

func (s *stream) SetDeadline(t time.Time) error {
	return cmp.Or(s.SetReadDeadline(t), s.SetWriteDeadline(t))
}

func (s *stream) SetReadDeadline(t time.Time) error  { return s.setDeadline(s.in.deadline, t) }
func (s *stream) SetWriteDeadline(t time.Time) error { return s.setDeadline(s.out.deadline, t) }

func (s *stream) setDeadline(d *deadline, t time.Time) error {
	if s.closed.Load() {
		return s.opError("set", net.ErrClosed)
	}
	d.set(t)
	return nil
}

func (s *stream) CloseRead() error {
	if s.closed.Load() {
		return s.opError("close", net.ErrClosed)
	}
	s.in.deadline.end(io.EOF)
	return nil
}

var errWriteClosed = fault.Explain(syscall.EPIPE, "broken pipe: nothing can be written after CloseWrite")

func (s *stream) CloseWrite() error {
	s.out.deadline.end(errWriteClosed)
	_, err := s.finishWriting()
	if s.closed.Load() {
		err = net.ErrClosed
	}
	if err != nil {
		return s.opError("write", err)
	}
	return nil
}

func (s *stream) Close() error {
	if s.closed.Swap(true) {
		return s.opError("close", net.ErrClosed)
	}
	s.in.deadline.end(net.ErrClosed)
	s.out.deadline.end(net.ErrClosed)
	broken := s.conn.Err() != nil
	lost, err := s.finishWriting()
	// Report an earlier failure only if it has lost data, and no write has reported it yet.
	if s.writeFailed.Load() || !lost && (broken || errors.Is(err, uverbs.ErrClosed)) {
		err = nil
	}
	err = errors.Join(err, s.conn.Close())
	if err != nil {
		return s.opError("close", err)
	}
	return nil
}

// finishWriting delivers the data that was written, and then the end of the stream, unless the peer has closed. lost says
// that data is missing, and not only the end of the stream.
func (s *stream) finishWriting() (lost bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), linger)
	defer cancel()
	err = s.out.finish(ctx)
	if err == nil {
		return false, nil
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fault.Explain(syscall.ETIMEDOUT, "the peer has not answered in %v", linger)
	} else {
		err = likeWriteError(err)
	}
	if count := s.out.unacknowledged(); count > 0 {
		return true, lostBytes(count, err)
	}
	if errors.Is(err, session.ErrPeerClosed) {
		return false, nil
	}
	return false, err
}

// likeWriteError makes the error of a connection that has ended match what a write to TCP would give.
func likeWriteError(err error) error {
	if errors.Is(err, session.ErrPeerClosed) {
		return aliased{err, syscall.EPIPE}
	}
	return aliased{err, syscall.ECONNRESET}
}
