package qp

import (
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/tally"
)

// Stats is a snapshot of the counters of one connection, or of their sum over several.
// Conns and PinnedBytes are gauges, and the other fields only grow. The library's own
// traffic, such as handshakes and keep-alive probes, is not counted.
type Stats struct {
	_ struct{}

	// Conns is the number of connections that the program has not closed.
	Conns int

	// Sends, Writes, Reads and Atomics count the requests that were handed to the device, whether or not they
	// then succeeded. A long Write or Read takes several requests, above all from memory that is not registered.
	Sends, Writes, Reads, Atomics uint64
	// Receives counts the messages that have arrived, including the notices of the peer's WriteImm.
	Receives uint64
	// BytesSent, BytesReceived, BytesWritten and BytesRead are the payload of those requests and messages.
	// The peer's reads and writes of this side's memory do not involve this program, and so are not counted.
	BytesSent, BytesReceived, BytesWritten, BytesRead uint64
	// CopiedBytes is the part of those bytes that the CPU copied, into the request itself or through a buffer of the library's.
	// ZeroCopyBytes is the part that it did not. A received message counts in one of them when the program takes it.
	CopiedBytes, ZeroCopyBytes uint64

	// CreditStall is the time during which a message waited because the peer had no receive buffer
	// for it. If it grows, the peer receives too slowly, or its Config.RecvDepth is too small.
	CreditStall time.Duration
	// PinnedBytes is the host memory that is registered in the PD, by the library or the program.
	// The memory of a Domain counts only in the Stats of that Domain, and in TotalStats.
	PinnedBytes int

	// Errors counts the calls on connections that returned an error other than io.EOF, until the program closes the
	// connection. Its keys are causes such as "timeout", "peer_closed" and "retry_exceeded", which docs/metrics.md lists.
	// It is nil if there are none.
	Errors map[string]uint64
	// FailedHandshakes counts, by cause, the calls of Dial and Handshake that failed, and the dialers that a Listener failed to connect.
	FailedHandshakes map[string]uint64
}

// Stats returns the connection's counters. It also works after Close.
func (c *Conn) Stats() Stats { return c.meter.Snapshot().export() }

// Stats returns the sum over the connections that Accept has returned, including closed ones, and the failed handshakes.
func (l *Listener) Stats() Stats { return l.totals.Snapshot().export() }

// Stats returns the sum over the domain's connections, including closed ones, and over the handshakes that named the domain.
func (d *Domain) Stats() Stats {
	sum := (*domainSource)(d).Snapshot()
	sum.failedHandshakes = d.totals.failedHandshakes.Snapshot()
	return sum.export()
}

// TotalStats returns the sum over all that this package has made in the process, including what is closed.
func TotalStats() Stats { return processTotals.Snapshot().export() }

// counts is Stats in a form that can be added up.
type counts struct {
	traffic                  session.Stats
	conns, pinnedBytes       int
	errors, failedHandshakes map[string]uint64
}

func (c *counts) Add(more counts) {
	c.traffic.Add(more.traffic)
	c.conns += more.conns
	c.pinnedBytes += more.pinnedBytes
	c.errors, c.failedHandshakes = tally.Merge(c.errors, more.errors), tally.Merge(c.failedHandshakes, more.failedHandshakes)
}

func (c counts) export() Stats {
	t := &c.traffic
	return Stats{
		Conns: c.conns, Sends: t.Sends, Writes: t.Writes, Reads: t.Reads, Atomics: t.Atomics, Receives: t.Receives,
		BytesSent: t.BytesSent, BytesReceived: t.BytesReceived, BytesWritten: t.BytesWritten, BytesRead: t.BytesRead,
		CopiedBytes: t.CopiedBytes, ZeroCopyBytes: t.ZeroCopyBytes, CreditStall: t.CreditStall, PinnedBytes: c.pinnedBytes,
		Errors: c.errors, FailedHandshakes: c.failedHandshakes,
	}
}

// totals sums the connections of a Listener, a Domain or the process. A connection belongs to
// the totals of its Domain, or else to those of the process, which also include each Domain.
type totals struct {
	members          tally.Sum[counts, *counts]
	failedHandshakes tally.Errors
}

var processTotals totals

func (t *totals) Snapshot() counts {
	sum := t.members.Total()
	sum.Add(counts{failedHandshakes: t.failedHandshakes.Snapshot()})
	return sum
}

// handshakeFailed counts a failure in the totals of a Domain or of the process. The process counts each failure
// for itself, because a handshake can fail after its Domain has been closed.
func (t *totals) handshakeFailed(err error) {
	t.failedHandshakes.Add(err)
	if t != &processTotals {
		processTotals.failedHandshakes.Add(err)
	}
}

// totals returns where the connections that are made with c are counted.
func (c *Config) totals() *totals {
	if c.Domain != nil && c.Domain.totals != nil {
		return c.Domain.totals
	}
	return &processTotals
}

// A meter is one connection as a member of totals.
type meter struct {
	conn   *session.Conn
	errors tally.Errors
	totals []*totals // which include it
}

func newMeter(conn *session.Conn, totals []*totals) *meter {
	m := &meter{conn: conn, totals: totals}
	for _, t := range totals {
		t.members.Join(m)
	}
	return m
}

// failed counts the error of a call, unless the program has closed the connection. Those errors say
// nothing about the peer or the network, and would reach the totals only if they came before close.
func (m *meter) failed(err error) {
	if !m.conn.IsClosed() {
		m.errors.Add(err)
	}
}

// close leaves the last counts with the totals.
func (m *meter) close() {
	for _, t := range m.totals {
		t.members.Leave(m)
	}
}

func (m *meter) Snapshot() counts {
	own := counts{traffic: m.conn.Stats(), errors: m.errors.Snapshot()}
	if !m.conn.IsClosed() {
		own.conns = 1
		if m.conn.Config().Domain == nil {
			own.pinnedBytes = m.conn.Domain().PinnedBytes()
		}
	}
	return own
}

// A domainSource is a Domain as a member of the process's totals. It leaves out the failed handshakes.
type domainSource Domain

func (d *domainSource) Snapshot() counts {
	sum := d.totals.members.Total()
	sum.pinnedBytes = d.domain.PinnedBytes()
	return sum
}
