package transfer

import (
	"errors"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tally"
)

// Stats is a snapshot of the counters of a Peer, of an Engine or of the process. Counters only grow, except
// for the gauges. The keys of the maps are short, fixed names of causes, such as "retry_exceeded" or "no_rail".
// An engine copies no data, so all of its bytes are zero-copy.
type Stats struct {
	_ struct{}

	// Peers is a gauge of the connected peers. Rails is a gauge of the rails that can take this
	// side's requests, so it stays 0 on a side that neither dials nor opens a segment.
	Peers, Rails int

	// Batches counts this side's batches that have succeeded. Writes and Reads count their requests, with one
	// for each page, and BytesWritten and BytesRead their data. All of these grow when a batch ends.
	Batches                 uint64
	Writes, Reads           uint64
	BytesWritten, BytesRead uint64
	// NotificationsSent counts the notifications that a peer has confirmed, and NotificationsReceived those that arrived here.
	NotificationsSent, NotificationsReceived uint64
	// CreditStall is how long notifications were held back because their receiver had not collected earlier ones.
	CreditStall time.Duration
	// PinnedBytes is a gauge of the host memory that is registered: the segments, and 8 KiB
	// of the engine's own, both counted once for each port. It is 0 for a Peer.
	PinnedBytes int

	// RailFailures counts the times that a working rail has failed. The other rails take over, so batches may still
	// succeed. The cause "segment_closed" means that the peer has cut the rail, as Segment.Close describes.
	RailFailures map[string]uint64
	// RetriedBytes counts the data that was in flight on a rail when that failed, and was queued again.
	RetriedBytes uint64
	// FailedPeers counts the peers that went silent, died or broke the protocol. One that closes has not failed.
	FailedPeers uint64
	// Errors counts the batches that failed or could not be submitted, and the segments that could not be opened or registered.
	Errors map[string]uint64
	// FailedHandshakes counts the failures of Dial and Attach, and the connections to Serve
	// that were turned away or did not come from an engine. It is empty for a Peer.
	FailedHandshakes map[string]uint64
}

// counts is Stats with the method that a sum needs. Its maps stay nil, since failures has those.
type counts Stats

func (c *counts) Add(more counts) {
	c.Peers += more.Peers
	c.Rails += more.Rails
	c.Batches += more.Batches
	c.Writes += more.Writes
	c.Reads += more.Reads
	c.BytesWritten += more.BytesWritten
	c.BytesRead += more.BytesRead
	c.NotificationsSent += more.NotificationsSent
	c.NotificationsReceived += more.NotificationsReceived
	c.CreditStall += more.CreditStall
	c.PinnedBytes += more.PinnedBytes
	c.RetriedBytes += more.RetriedBytes
	c.FailedPeers += more.FailedPeers
}

// A failureKind chooses one of the maps of Stats.
type failureKind int

const (
	failedCall failureKind = iota
	failedRail
	failedHandshake
	failureKinds
)

// failures holds the maps of Stats. Each failure is added at once to those of its peer, its engine and the
// process, because a call can still fail after its engine has forgotten the peer, or has itself been closed.
type failures [failureKinds]tally.Errors

func (f *failures) addTo(c counts) Stats {
	c.Errors, c.RailFailures, c.FailedHandshakes = f[failedCall].Snapshot(), f[failedRail].Snapshot(), f[failedHandshake].Snapshot()
	return Stats(c)
}

var (
	allEngines  tally.Sum[counts, *counts]
	allFailures failures
)

// TotalStats returns the sum over all engines of the process, including those that were closed.
func TotalStats() Stats { return allFailures.addTo(allEngines.Total()) }

// An engineSource is an Engine as a member of allEngines.
type engineSource struct{ *Engine }

func (e engineSource) Snapshot() counts { return e.snapshot() }

// Stats returns the engine's counters, which include those of the peers that have gone. It also works after Close.
func (e *Engine) Stats() Stats { return e.failures.addTo(e.snapshot()) }

func (e *Engine) snapshot() counts {
	e.mu.Lock()
	total := e.departed
	for p := range e.peers {
		total.Add(p.snapshot())
	}
	e.mu.Unlock()
	for _, p := range e.ports {
		if a := p.adapter.Load(); a != nil {
			total.PinnedBytes += verbs.Regions(a.pd).PinnedBytes()
		}
	}
	return total
}

// Stats returns the counters of the traffic with this peer. It also works after the peer has gone.
func (p *Peer) Stats() Stats { return p.failures.addTo(p.snapshot()) }

func (p *Peer) snapshot() counts {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.counts
	c.NotificationsSent, c.NotificationsReceived = p.confirmed, p.inbox.received.Load()
	if !p.stalledSince.IsZero() {
		c.CreditStall += time.Since(p.stalledSince)
	}
	if p.err == nil {
		c.Peers = 1
		for _, r := range p.rails {
			c.Rails += min(r.links, 1)
		}
	}
	return c
}

func (e *Engine) countFailure(kind failureKind, err error) {
	e.failures[kind].Add(err)
	allFailures[kind].Add(err)
}

func (p *Peer) countFailure(kind failureKind, err error) {
	p.failures[kind].Add(err)
	p.engine.countFailure(kind, err)
}

// countError counts a failed batch or Open, and returns err.
func (p *Peer) countError(err error) error {
	p.countFailure(failedCall, err)
	return err
}

// countSuccess counts a batch that has succeeded. The caller holds the peer's mu.
func (b *Batch) countSuccess() {
	c := &b.peer.counts
	c.Batches++
	c.Writes += b.writes.requests
	c.BytesWritten += b.writes.bytes
	c.Reads += b.reads.requests
	c.BytesRead += b.reads.bytes
}

// countEnd counts a peer that has ended by a fault. The caller holds mu.
func (p *Peer) countEnd() {
	switch {
	case p.attaching: // Attach counts its own failure
	case errors.Is(p.err, fault.ErrClosed):
	case p.theirs == nil:
		p.engine.countFailure(failedHandshake, p.err)
	case !errors.Is(p.err, ErrPeerClosed):
		p.counts.FailedPeers++
	}
}

// timeStall starts or stops the clock of CreditStall, after a change to the queue of unsent notifications. The caller holds mu.
func (p *Peer) timeStall() {
	switch stalled := p.unsent.first != nil; {
	case stalled && p.stalledSince.IsZero():
		p.stalledSince = time.Now()
	case !stalled && !p.stalledSince.IsZero():
		p.counts.CreditStall += time.Since(p.stalledSince)
		p.stalledSince = time.Time{}
	}
}
