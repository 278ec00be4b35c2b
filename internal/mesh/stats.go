package mesh

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/tally"
)

// Stats is group.Stats in a form that can be added up.
type Stats struct {
	Traffic                     session.Stats
	Members, Conns, PinnedBytes int
	FailedMembers               uint64
	Errors, FailedHandshakes    map[string]uint64
}

// Add adds the counts of another mesh or connection.
func (s *Stats) Add(more Stats) {
	s.Traffic.Add(more.Traffic)
	s.Members += more.Members
	s.Conns += more.Conns
	s.PinnedBytes += more.PinnedBytes
	s.FailedMembers += more.FailedMembers
	s.Errors, s.FailedHandshakes = tally.Merge(s.Errors, more.Errors), tally.Merge(s.FailedHandshakes, more.FailedHandshakes)
}

// counters are what a mesh counts besides its connections' own traffic.
type counters struct {
	conns                    tally.Sum[Stats, *Stats]
	errors, failedHandshakes tally.Errors
	failedMembers            atomic.Uint64
	// These come from the layer above: see CountReceived and CountStall.
	copiedBytes, zeroCopyBytes atomic.Uint64
	stall                      atomic.Int64
}

var (
	allMeshes   tally.Sum[Stats, *Stats]
	failedJoins tally.Errors
)

// TotalStats returns the sum over all meshes of the process, including those that are closed or never formed.
func TotalStats() Stats {
	total := allMeshes.Total()
	total.Add(Stats{Errors: failedJoins.Snapshot()})
	return total
}

// Snapshot returns the mesh's counters. It also works after Close.
func (m *Mesh) Snapshot() Stats {
	c := &m.counters
	stats := c.conns.Total()
	stats.Add(Stats{
		Traffic:     session.Stats{CopiedBytes: c.copiedBytes.Load(), ZeroCopyBytes: c.zeroCopyBytes.Load(), CreditStall: time.Duration(c.stall.Load())},
		PinnedBytes: m.domain.PinnedBytes(), FailedMembers: c.failedMembers.Load(),
		Errors: c.errors.Snapshot(), FailedHandshakes: c.failedHandshakes.Snapshot(),
	})
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.peers {
		if p.admitted && p.err == nil && !m.closed {
			stats.Members++
		}
	}
	return stats
}

var errMemberFailed = tally.NewError("member_failed", "a member has failed")

// withCause gives a cause to the failure of a member that is known only from another's word.
func withCause(err error) error {
	if _, is := errors.AsType[*MemberError](err); is && tally.Cause(err) == tally.Cause(nil) {
		return errMemberFailed
	}
	return err
}

// CountError counts the error of a call or a request.
func (m *Mesh) CountError(err error) { m.counters.errors.Add(withCause(err)) }

// CountFailedJoin counts the error of a call that has returned no mesh.
func CountFailedJoin(err error) { failedJoins.Add(withCause(err)) }

// CountReceived says whether a message on a connection from Pair went into the program's memory or
// into a buffer to copy from. The engine cannot tell, because the layer above posts both alike.
func (m *Mesh) CountReceived(size int, copied bool) {
	if copied {
		m.counters.copiedBytes.Add(uint64(size))
	} else {
		m.counters.zeroCopyBytes.Add(uint64(size))
	}
}

// CountStall adds time during which the layer above waited for credits of its own.
func (m *Mesh) CountStall(d time.Duration) { m.counters.stall.Add(int64(d)) }

// CloseConn closes a lane or a connection from Pair, and keeps its counts.
func (m *Mesh) CloseConn(conn *session.Conn) error {
	defer m.counters.conns.Leave((*connSource)(conn))
	return conn.Close()
}

func (m *Mesh) countConn(conn *session.Conn) { m.counters.conns.Join((*connSource)(conn)) }

// A connSource is a connection as a part of its mesh's sum.
type connSource session.Conn

func (c *connSource) Snapshot() Stats {
	conn := (*session.Conn)(c)
	stats := Stats{Traffic: conn.Stats()}
	if conn.Config().DirectRecv { // CountReceived has the other direction
		stats.Traffic.ZeroCopyBytes = conn.Queue().Stats().ZeroCopyBytes
	}
	if !conn.IsClosed() {
		stats.Conns = 1
	}
	return stats
}
