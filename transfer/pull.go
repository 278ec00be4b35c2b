package transfer

import (
	"math"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A puller carries out writes where a device of either side cannot write. It sends the ranges and the source's keys to
// the peer, which reads them as an ordinary batch, with all of its rails and their recovery.
type puller struct {
	pulls        bool
	unpulled     batchQueue
	openPulls    int
	servedPulls  int       // the peer's pulls that this side is carrying out
	lastProgress time.Time // when an open pull was last answered
}

const (
	maxPulls      = 8
	maxPullRanges = 1024
)

// sendPulls sends as many pulls as may be open, and reports whether it has sent any. The caller holds mu.
func (p *Peer) sendPulls() (sent bool) {
	for p.unpulled.first != nil && p.openPulls < maxPulls {
		p.pull(p.unpulled.first)
		sent = true
	}
	return sent
}

func (p *Peer) pull(b *Batch) {
	r, reopenings := b.nextRoute(), p.engine.reopenings.Load()
	m := pullMessage{segment: r.remote.id, source: *r.local.describe()}
	next := &b.todo[len(b.todo)-1]
	taken, routeIndex := *next, b.requests[next.request].route
	// The open pulls together fill the windows of all rails twice.
	budget := min(next.bytes, uint64(p.engine.config.Window)*uint64(len(p.engine.ports))*2/maxPulls)
	for budget > 0 && len(m.ranges) < maxPullRanges && b.requests[next.request].route == routeIndex {
		whole := b.requests[next.request]
		part := request{local: whole.local + next.offset, remote: whole.remote + next.offset, length: min(whole.length-next.offset, budget)}
		m.ranges, budget = append(m.ranges, part), budget-part.length
		next.take(part.length, whole.length)
	}
	taken = b.taken(taken)
	b.flights++
	if p.openPulls == 0 {
		p.lastProgress = time.Now()
	}
	p.openPulls++
	b.advance()
	p.ask(kindPull, &m, func(_ []byte, err error) {
		p.openPulls--
		p.lastProgress = time.Now()
		b.unfenced = b.unfenced || err != nil && p.err != nil
		if err != nil && p.engine.reopenings.Load() != reopenings {
			b.redo(taken) // the peer may have had old keys
		} else {
			b.flights--
			b.abort(err)
		}
		p.pump()
	})
}

func (p *Peer) takePull(call uint32, body []byte) error {
	var m pullMessage
	if err := decode(body, &m); err != nil {
		return err
	}
	if err := p.admitCall(); err != nil {
		return err
	}
	p.engine.mu.Lock()
	segment := p.granted[m.segment]
	p.engine.mu.Unlock()
	switch {
	case segment == nil:
		p.reply(call, nil, fault.Explain(ErrNoSegment, "the segment was closed"))
		return nil
	case segment.access&uverbs.RemoteWrite == 0:
		p.reply(call, nil, fault.Explain(ErrRefused, "segment %q lacks RemoteWrite", segment.name))
		return nil
	}
	m.source.access = uint32(uverbs.RemoteRead)
	b, source := p.NewBatch(), p.newRemoteSegment("the source of a write", &m.source)
	for _, r := range m.ranges {
		if max(r.local, r.remote, r.length) > math.MaxInt {
			return protocolError("it writes %d bytes from offset %d to offset %d", r.length, r.local, r.remote)
		}
		b.Read(segment.Slice(int(r.remote), int(r.remote+r.length)), source.Slice(int(r.local), int(r.local+r.length)))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := source.update(&m.source); err != nil {
		return err
	}
	if p.servedPulls == maxPulls {
		return protocolError("it has more than %d writes open", maxPulls)
	}
	p.servedPulls++
	b.then = func(err error) {
		p.servedPulls--
		p.reply(call, nil, err)
	}
	p.wantRails()
	b.err = b.obstacle()
	if b.err != nil {
		b.then(b.err)
		return nil
	}
	b.start()
	return nil
}
