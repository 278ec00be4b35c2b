package session

import (
	"context"
	"time"

	"github.com/pureverbs/pureverbs/work"
)

// Stats counts the traffic of a connection. It leaves out the handshake, credits, keep-alive probes and the goodbye.
// Package qp's Stats describes the fields. A message that goes to Next or a Handler counts as neither copied nor zero-copy.
type Stats struct {
	Sends, Receives, Writes, Reads, Atomics           uint64
	BytesSent, BytesReceived, BytesWritten, BytesRead uint64
	CopiedBytes, ZeroCopyBytes                        uint64
	CreditStall                                       time.Duration
}

// Add adds the counts of another connection.
func (s *Stats) Add(more Stats) {
	s.Sends += more.Sends
	s.Receives += more.Receives
	s.Writes += more.Writes
	s.Reads += more.Reads
	s.Atomics += more.Atomics
	s.BytesSent += more.BytesSent
	s.BytesReceived += more.BytesReceived
	s.BytesWritten += more.BytesWritten
	s.BytesRead += more.BytesRead
	s.CopiedBytes += more.CopiedBytes
	s.ZeroCopyBytes += more.ZeroCopyBytes
	s.CreditStall += more.CreditStall
}

// recvTraffic counts the messages that have arrived. The connection's lock guards it.
type recvTraffic struct {
	messages, bytes, copiedBytes, zeroCopyBytes uint64
}

func (t *recvTraffic) count(size int) {
	t.messages++
	t.bytes += uint64(size)
}

// Stats returns the present counts. It also works after Close.
func (c *Conn) Stats() Stats {
	sent := c.queue.Stats()
	c.mu.Lock()
	defer c.mu.Unlock()
	received, before := &c.traffic, &c.handshakeTraffic
	return Stats{
		Sends: sent.Sends - before.Sends, Receives: received.messages, Writes: sent.Writes - before.Writes, Reads: sent.Reads, Atomics: sent.Atomics,
		BytesSent: sent.BytesSent - before.BytesSent, BytesReceived: received.bytes, BytesWritten: sent.BytesWritten, BytesRead: sent.BytesRead,
		CopiedBytes: sent.CopiedBytes - before.CopiedBytes + received.copiedBytes, ZeroCopyBytes: sent.ZeroCopyBytes + received.zeroCopyBytes,
		CreditStall: sent.CreditStall - before.CreditStall,
	}
}

// discountSent leaves all that was sent so far out of the statistics, because it belongs to the handshake.
func (c *Conn) discountSent() {
	sent := c.queue.Stats()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handshakeTraffic = sent
}

// discountReceived leaves one message of the handshake, which Recv has copied, out of the statistics.
// It cannot reset the counts, because the peer's program may have begun to send already.
func (c *Conn) discountReceived(size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.traffic.messages--
	c.traffic.bytes -= uint64(size)
	c.traffic.copiedBytes -= uint64(size)
}

// prove sends an empty write, whose success shows that the RDMA path works.
func (c *Conn) prove(ctx context.Context) error {
	defer c.discountSent()
	return c.Do(ctx, work.Send{Op: work.OpWrite})
}

// IsClosed reports whether the program has closed the connection or its Domain.
func (c *Conn) IsClosed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closed
}

// PinnedBytes returns how much memory of the host is registered in the domain's PD, by the library or the program.
func (d *Domain) PinnedBytes() int { return verbs.Regions(d.pd).PinnedBytes() }
