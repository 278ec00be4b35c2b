package group

import (
	"time"

	"github.com/pureverbs/pureverbs/internal/mesh"
)

// Stats is a snapshot of one member's counters, or of their sum over several. Members, Conns and PinnedBytes are gauges,
// and the other fields only grow. The traffic is that of links, multicasts and package shmem, and includes the small
// messages with which members run barriers and other collective calls. Handshakes and keep-alive probes are not counted.
type Stats struct {
	_ struct{}

	// Members is the number of members, this one included, that have neither failed nor left.
	Members int
	// Conns is the number of open queue pairs: the lanes, the links, and those of multicasts.
	Conns int

	// Sends, Writes, Reads and Atomics count the requests that were handed to the device, whether or not they then succeeded.
	Sends, Writes, Reads, Atomics uint64
	// Receives counts the messages that have arrived.
	Receives uint64
	// BytesSent, BytesReceived, BytesWritten and BytesRead are the payload of those requests and messages.
	// Other members' reads and writes of this member's memory do not involve this program, and so are not counted.
	BytesSent, BytesReceived, BytesWritten, BytesRead uint64
	// CopiedBytes is the part of those bytes that the CPU copied, into the request itself or through a buffer of the
	// library's. ZeroCopyBytes is the part that it did not. The collective calls' incoming messages count in neither.
	CopiedBytes, ZeroCopyBytes uint64

	// CreditStall is the time during which a message or a multicast's block waited because its receiver had no room for it.
	CreditStall time.Duration
	// PinnedBytes is the host memory that is registered in the group's PD, by the library or the program.
	PinnedBytes int

	// FailedMembers counts the members that this one has seen fail. A member that calls Close has not failed.
	FailedMembers uint64
	// Errors counts this package's calls that returned an error other than io.EOF, and the sends and writes of links that failed.
	// Its keys are causes such as "timeout", "member_left" and "retry_exceeded", which docs/metrics.md lists. It is nil if there are none.
	Errors map[string]uint64
	// FailedHandshakes counts, by cause, the lanes that could not be connected. Attempts to reach a member that has not started yet do not count.
	FailedHandshakes map[string]uint64
}

// Stats returns this member's counters. It also works after Close.
func (g *Group) Stats() Stats { return exportStats(g.mesh.Snapshot()) }

// TotalStats returns the sum over all groups of the process, including those that are closed and the joins that failed.
func TotalStats() Stats { return exportStats(mesh.TotalStats()) }

func exportStats(s mesh.Stats) Stats {
	t := &s.Traffic
	return Stats{
		Members: s.Members, Conns: s.Conns, Sends: t.Sends, Writes: t.Writes, Reads: t.Reads, Atomics: t.Atomics, Receives: t.Receives,
		BytesSent: t.BytesSent, BytesReceived: t.BytesReceived, BytesWritten: t.BytesWritten, BytesRead: t.BytesRead,
		CopiedBytes: t.CopiedBytes, ZeroCopyBytes: t.ZeroCopyBytes, CreditStall: t.CreditStall, PinnedBytes: s.PinnedBytes,
		FailedMembers: s.FailedMembers, Errors: s.Errors, FailedHandshakes: s.FailedHandshakes,
	}
}
