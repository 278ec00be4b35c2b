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

	// Peers is a gauge of the connected peers, and Rails one of the rails that can take this side's requests.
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
	// PinnedBytes is a gauge of the registered memory, counted once for each port. It is 0 for a Peer.
	PinnedBytes int

	// RailFailures counts the times that a working rail has failed. The other rails take over, so batches may still succeed.
	RailFailures map[string]uint64
	// RetriedBytes counts the data that was in flight on a rail when that failed, and was queued again.
	RetriedBytes uint64
	// FailedPeers counts the peers that went silent, died or broke the protocol.
	FailedPeers uint64
	// Errors counts the batches that failed or could not be submitted, and the segments that could not be opened or registered.
	Errors map[string]uint64
	// FailedHandshakes counts the failures of Dial and Attach, and the connections to Serve
	// that were turned away or did not come from an engine. It is empty for a Peer.
	FailedHandshakes map[string]uint64
}

// counts is Stats with the method that a sum needs.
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
	c.RailFailures = tally.Merge(c.RailFailures, more.RailFailures)
	c.RetriedBytes += more.RetriedBytes
	c.FailedPeers += more.FailedPeers
	c.Errors = tally.Merge(c.Errors, more.Errors)
	c.FailedHandshakes = tally.Merge(c.FailedHandshakes, more.FailedHandshakes)
}

var allEngines tally.Sum[counts, *counts]

// TotalStats returns the sum over all engines of the process, including those that were closed.
func TotalStats() Stats {
	total, _ := allEngines.Total()
	return Stats(total)
}

// An engineSource is an Engine as a member of allEngines.
type engineSource struct{ *Engine }

func (e engineSource) Snapshot() counts { return counts(e.Stats()) }

// Stats returns the engine's counters, which include those of the peers that have gone. It also works after Close.
func (e *Engine) Stats() Stats {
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
	total.Errors, total.RailFailures, total.FailedHandshakes = e.errors.Snapshot(), e.railFailures.Snapshot(), e.failedHandshakes.Snapshot()
	return Stats(total)
}

// Stats returns the counters of the traffic with this peer. It also works after the peer has gone.
func (p *Peer) Stats() Stats {
	stats := Stats(p.snapshot())
	stats.Errors, stats.RailFailures = p.errors.Snapshot(), p.railFailures.Snapshot()
	return stats
}

// snapshot leaves out the maps. The engine has its own, since calls on a peer can fail after the engine has forgotten it.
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

// countError returns err.
func (p *Peer) countError(err error) error {
	p.errors.Add(err)
	p.engine.errors.Add(err)
	return err
}

// countSuccess needs the peer's mu.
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
		p.engine.failedHandshakes.Add(p.err)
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
