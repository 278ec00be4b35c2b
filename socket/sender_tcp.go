package socket

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A tcpSender is a Sender's transport. One goroutine writes all that is queued with one system call, and one reads replies.
type tcpSender struct {
	sender *Sender
	conn   *trackedConn
	spare  chan []byte // buffers for replies

	wake                chan struct{}
	closing, wrote, eof chan struct{}
	// These may be read once eof is closed.
	used    bool // whether any message was written
	readErr error

	mu      sync.Mutex
	regions [][]byte
	queued  tcpBatch
	err     error // set once nothing more will be written
}

// A tcpBatch is messages that are written together.
type tcpBatch struct {
	messages []tcpMessage
	parts    [][]byte
}

type tcpMessage struct {
	header [headerSize]byte
	parts  int
	key    uint64
	buffer *Buffer // or nil, if it has a key
}

var errReceiverClosed = fault.Explain(syscall.ECONNRESET, "the peer closed the connection")

func (s *Sender) dialTCP(ctx context.Context, addr string) error {
	conn, err := dialTCP(ctx, net.Dialer{KeepAlive: s.config.KeepAlive}, s.config.Device, s.config.LocalAddr, s.network, addr)
	if err != nil {
		return err
	}
	var frames *frameReader
	if s.peer, frames, err = greet(ctx, conn, greeting{s.config.UserData, s.config.MaxReply}); err != nil {
		_ = conn.Close() // it may be closed already
		return err
	}
	s.local, s.remote = conn.LocalAddr().(*net.TCPAddr), conn.RemoteAddr().(*net.TCPAddr)
	s.tcp = &tcpSender{
		sender: s, conn: &trackedConn{TCPConn: conn}, spare: make(chan []byte, replyDepth), wake: make(chan struct{}, 1),
		closing: make(chan struct{}), wrote: make(chan struct{}), eof: make(chan struct{}),
	}
	for range replyDepth {
		s.tcp.spare <- nil
	}
	go s.tcp.write()
	go s.tcp.read(frames)
	return nil
}

func (t *tcpSender) register(memory []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.regions = append(t.regions, memory)
}

// send insists on registered memory too, so that a program tested over TCP works over RDMA.
func (t *tcpSender) send(key uint64, parts [][]byte) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, part := range parts {
		holds := func(region []byte) bool {
			return len(part) <= len(region) && kernel.Address(part)-kernel.Address(region) <= uint64(len(region)-len(part))
		}
		if len(part) > 0 && !slices.ContainsFunc(t.regions, holds) {
			return errUnregistered(i)
		}
	}
	return t.enqueue(tcpMessage{key: key}, parts...)
}

func (t *tcpSender) sendBuffer(b *Buffer, size int) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.enqueue(tcpMessage{buffer: b}, b.memory[:size])
}

func (t *tcpSender) enqueue(m tcpMessage, parts ...[]byte) error {
	if t.err != nil {
		return t.err
	}
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	binary.BigEndian.PutUint32(m.header[:], uint32(size))
	m.parts = len(parts)
	t.queued.messages, t.queued.parts = append(t.queued.messages, m), append(t.queued.parts, parts...)
	poke(t.wake)
	return nil
}

// stop makes the writing goroutine fail the queued messages and exit.
func (t *tcpSender) stop(why error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err == nil {
		t.err = why
	}
	poke(t.wake)
}

func (t *tcpSender) write() {
	defer close(t.wrote)
	var (
		batch             tcpBatch
		pieces, unwritten net.Buffers
	)
	for range t.wake {
		t.mu.Lock()
		batch, t.queued = t.queued, tcpBatch{batch.messages[:0], batch.parts[:0]}
		stopped := t.err
		t.mu.Unlock()

		err := stopped
		pieces = batch.appendPieces(pieces[:0])
		if err == nil {
			unwritten, t.used = pieces, t.used || len(pieces) > 0
			if _, err = unwritten.WriteTo(t.conn.TCPConn); err != nil {
				t.stop(err)
			}
		}
		for _, m := range batch.messages {
			if m.buffer != nil {
				t.sender.bufferDone(m.buffer, err)
			} else {
				t.sender.keyDone(m.key, err)
			}
		}
		if stopped != nil {
			return
		}
	}
}

func (b *tcpBatch) appendPieces(pieces net.Buffers) net.Buffers {
	parts := b.parts
	for i := range b.messages {
		m := &b.messages[i]
		pieces, parts = append(append(pieces, m.header[:]), parts[:m.parts]...), parts[m.parts:]
	}
	return pieces
}

func (t *tcpSender) read(frames *frameReader) {
	defer close(t.eof)
	var (
		buffer []byte
		err    error
	)
	for {
		if buffer, err = frames.read(buffer); err != nil {
			break
		}
		select {
		case spare := <-t.spare:
			t.sender.addReply(session.Message{Data: buffer})
			buffer = spare
		case <-t.closing: // drop the reply, and keep reading until the peer closes
		}
	}
	t.readErr = err
	if err == io.EOF {
		err = errReceiverClosed
	}
	t.sender.end(err)
	t.stop(err)
	_ = t.conn.SetWriteDeadline(time.Unix(1, 0)) // to stop a write, unless close has
	<-t.wrote
	_ = t.conn.Close() // nothing depends on it
}

// flush waits until the peer's kernel has what was written.
func (t *tcpSender) flush(ctx context.Context) error {
	q := awaitAcks(ctx, t.conn.sendQueue)
	if q.unacknowledged > 0 && !q.ended {
		return ctx.Err()
	}
	if err := q.err(); err != nil {
		return t.sender.opError("send", err)
	}
	return nil
}

// close waits until the peer has read everything and closed its end, or until ctx ends. It must not close earlier: if a
// reply arrived at a closed socket, the kernel would discard the messages that it has not sent yet. close returns an error
// if the peer may have missed a message.
func (t *tcpSender) close(ctx context.Context) error {
	close(t.closing)
	t.stop(net.ErrClosed)
	lingered := false
	if t.conn.CloseWrite() == nil {
		select {
		case <-t.eof:
		case <-ctx.Done():
			lingered = true
		}
	}
	_ = t.conn.Close() // nothing depends on it
	<-t.eof

	q := t.conn.sendQueue()
	switch {
	case !t.used:
		return nil
	case lingered && q.unacknowledged > 0:
		return lostBytes(q.unacknowledged, errLingered)
	case q.unacknowledged > 0:
		return q.err()
	case lingered && !seesAcks:
		return errLingered
	case errors.Is(t.readErr, syscall.ECONNRESET), !seesAcks && t.readErr != io.EOF:
		return fmt.Errorf("the connection broke, and the peer may not have read the last messages: %w", t.readErr)
	}
	return nil
}
