package socket

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/tally"
)

// Stats is a snapshot of the counters of one socket, or of their sum over several.
// Conns and PinnedBytes are gauges, and the other fields only grow.
type Stats struct {
	_ struct{}

	// Conns is the number of connections that are open. For a Receiver, it is the number of peers.
	Conns int
	// RDMAConns and TCPConns count the connections that were ever made with each transport.
	RDMAConns, TCPConns uint64

	// Sends and Receives count messages and replies. On a stream they count the writes and reads that moved data.
	Sends, Receives uint64
	// BytesSent and BytesReceived are the payload of those. Over TCP, ReadFrom and WriteTo add theirs only when they return.
	BytesSent, BytesReceived uint64
	// ZeroCopyBytes is the part of those bytes that passed between the device and the program's view of registered memory,
	// as with Sender.Send, Receiver.Next, and ReadFrom and WriteTo over RDMA. CopiedBytes is the rest, and includes all of TCP.
	CopiedBytes, ZeroCopyBytes uint64

	// CreditStall is the time during which writes to an RDMA stream waited because the peer's buffer was full.
	CreditStall time.Duration
	// PinnedBytes is the host memory that is registered for RDMA.
	PinnedBytes int

	// Errors counts the reads, writes and messages that failed, and the peers of a Receiver that left with an error.
	// A call that fails because the program has closed the socket does not count, but a message that Close gives up does.
	// Its keys are causes such as "timeout" and "peer_closed", which docs/metrics.md lists. It is nil if there are none.
	Errors map[string]uint64
	// FailedHandshakes counts, by cause, the dials that failed, and the dialers that a Listener or a Receiver failed to connect.
	FailedHandshakes map[string]uint64
	// Fallbacks counts, by cause, the dials of the network "auto" that ended up on TCP, and the times that
	// a listener of that network was left with TCP alone. The cause "loopback" is expected for local addresses.
	Fallbacks map[string]uint64
}

// Stats returns the connection's counters. It also works after Close.
func (c *Conn) Stats() Stats { return Stats(c.meter.Snapshot()) }

// Stats returns the sum over the connections that the listener has made, including closed ones, with its own failed handshakes and fallbacks.
func (l *Listener) Stats() Stats {
	sum := l.conns.Total()
	sum.Add(l.meter.Snapshot())
	return Stats(sum)
}

// Stats returns the sender's counters. It also works after Close.
func (s *Sender) Stats() Stats { return Stats(s.meter.Snapshot()) }

// Stats returns the receiver's counters, over all its peers. It also works after Close.
func (r *Receiver) Stats() Stats { return Stats(r.meter.Snapshot()) }

// TotalStats returns the sum over all that this package has made in the process, including what is closed.
func TotalStats() Stats {
	sum := processTotals.Total()
	sum.Add(counts{FailedHandshakes: failedDials.Snapshot()})
	return Stats(sum)
}

var (
	processTotals totals
	failedDials   tally.Errors
)

// counts is Stats with the method that package tally needs.
type counts Stats

type totals = tally.Sum[counts, *counts]

func (c *counts) Add(more counts) {
	c.Conns += more.Conns
	c.RDMAConns += more.RDMAConns
	c.TCPConns += more.TCPConns
	c.Sends += more.Sends
	c.Receives += more.Receives
	c.BytesSent += more.BytesSent
	c.BytesReceived += more.BytesReceived
	c.CopiedBytes += more.CopiedBytes
	c.ZeroCopyBytes += more.ZeroCopyBytes
	c.CreditStall += more.CreditStall
	c.PinnedBytes += more.PinnedBytes
	c.Errors = tally.Merge(c.Errors, more.Errors)
	c.FailedHandshakes = tally.Merge(c.FailedHandshakes, more.FailedHandshakes)
	c.Fallbacks = tally.Merge(c.Fallbacks, more.Fallbacks)
}

// A flow counts one direction of a socket.
type flow struct {
	operations, copiedBytes, zeroCopyBytes atomic.Uint64
}

func (f *flow) copied(bytes int64) {
	f.operations.Add(1)
	f.copiedBytes.Add(uint64(bytes))
}

func (f *flow) zeroCopy(bytes int64) {
	f.operations.Add(1)
	f.zeroCopyBytes.Add(uint64(bytes))
}

// count is zeroCopy or copied.
func (f *flow) count(bytes int64, zeroCopy bool) {
	if zeroCopy {
		f.zeroCopy(bytes)
	} else {
		f.copied(bytes)
	}
}

// A meter holds the counters of one socket. It has no pointer to a TCP
// connection, so that the garbage collector can still close one that the program has dropped.
type meter struct {
	sent, received                      flow
	conns                               atomic.Int64
	rdmaConns, tcpConns                 atomic.Uint64
	errors, failedHandshakes, fallbacks tally.Errors

	// These are set before the socket is handed out.
	engine func() (creditStall time.Duration, pinnedBytes int) // nil over TCP
	totals []*totals                                           // which include it

	closed atomic.Bool
}

// join makes the meter part of the process's totals, and of any others.
func (m *meter) join(others ...*totals) {
	m.totals = append([]*totals{&processTotals}, others...)
	for _, t := range m.totals {
		t.Join(m)
	}
}

// close zeroes the gauges, and leaves the last counts with the totals.
func (m *meter) close() {
	m.closed.Store(true)
	for _, t := range m.totals {
		t.Leave(m)
	}
}

func (m *meter) connected(overRDMA bool) {
	m.conns.Add(1)
	if overRDMA {
		m.rdmaConns.Add(1)
	} else {
		m.tcpConns.Add(1)
	}
}

// failed counts an error and returns it. It leaves out io.EOF, and the error that the program has caused by calling Close.
func (m *meter) failed(err error) error {
	if err != io.EOF && !errors.Is(err, net.ErrClosed) {
		m.errors.Add(err)
	}
	return err
}

func (m *meter) Snapshot() counts {
	c := counts{
		RDMAConns: m.rdmaConns.Load(), TCPConns: m.tcpConns.Load(), Sends: m.sent.operations.Load(), Receives: m.received.operations.Load(),
		Errors: m.errors.Snapshot(), FailedHandshakes: m.failedHandshakes.Snapshot(), Fallbacks: m.fallbacks.Snapshot(),
	}
	add := func(f *flow) uint64 {
		copied, zeroCopy := f.copiedBytes.Load(), f.zeroCopyBytes.Load()
		c.CopiedBytes, c.ZeroCopyBytes = c.CopiedBytes+copied, c.ZeroCopyBytes+zeroCopy
		return copied + zeroCopy
	}
	c.BytesSent, c.BytesReceived = add(&m.sent), add(&m.received)
	var pinned int
	if m.engine != nil {
		c.CreditStall, pinned = m.engine()
	}
	if !m.closed.Load() {
		c.Conns, c.PinnedBytes = int(m.conns.Load()), pinned
	}
	return c
}

// follow has the meter report on the engine's side of an RDMA connection.
func (m *meter) follow(conn *session.Conn) {
	m.engine = func() (time.Duration, int) { return conn.Stats().CreditStall, conn.Domain().PinnedBytes() }
}
