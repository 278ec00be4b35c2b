package socket

import (
	"context"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A sendQueue is what the kernel says of the bytes that were written to a TCP socket.
type sendQueue struct {
	unacknowledged int
	// ended is set once no more can be acknowledged.
	ended bool
}

// err returns nil if the peer's kernel has every byte.
func (q sendQueue) err() error {
	switch {
	case q.unacknowledged == 0:
		return nil
	case q.ended:
		return lostBytes(q.unacknowledged, fault.Explain(syscall.ECONNRESET, "the connection has ended"))
	}
	return lostBytes(q.unacknowledged, fault.Explain(syscall.ETIMEDOUT, "the peer does not read them, or the link to it is cut"))
}

// awaitAcks waits until all data is acknowledged, the connection has ended or ctx ends, and returns the last state. It
// polls, because the kernel has no event for an acknowledgement.
func awaitAcks(ctx context.Context, query func() sendQueue) sendQueue {
	const firstPause, longestPause = 20 * time.Microsecond, 10 * time.Millisecond
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		q := query()
		if q.unacknowledged == 0 || q.ended || ctx.Err() != nil {
			return q
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

// A trackedConn is a TCP connection that still knows after Close how much its peer had acknowledged.
type trackedConn struct {
	*net.TCPConn

	mu     sync.Mutex
	shut   bool
	closed bool
	last   sendQueue
}

func (c *trackedConn) sendQueue() sendQueue {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.last
	}
	return querySendQueue(c.TCPConn, c.shut)
}

func (c *trackedConn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.TCPConn.CloseWrite()
	c.shut = c.shut || err == nil
	return err
}

// Close does nothing the second time.
func (c *trackedConn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	c.closed, c.last = true, querySendQueue(c.TCPConn, c.shut)
	c.last.ended = true
	return c.TCPConn.Close()
}

// closeTCPStream closes conn, which ends its pending calls, and then waits up to patience for the peer to acknowledge everything.
func closeTCPStream(conn *net.TCPConn, shut bool, patience time.Duration) error {
	q := querySendQueue(conn, shut)
	if q.unacknowledged == 0 {
		return conn.Close()
	}
	duplicate, duplicateErr := conn.File()
	if duplicateErr == nil {
		defer duplicate.Close()
	}
	if err := conn.Close(); err != nil {
		return err
	}
	if duplicateErr == nil {
		shut = shutDownWriting(duplicate) || shut // the peer acknowledges a FIN without delay
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		q = awaitAcks(ctx, func() sendQueue { return querySendQueue(duplicate, shut) })
	}
	if err := q.err(); err != nil {
		return &net.OpError{Op: "close", Net: networkTCP, Source: conn.LocalAddr(), Addr: conn.RemoteAddr(), Err: err}
	}
	return nil
}
