package transfer

import (
	"context"
	"fmt"
	"sync"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tally"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A RemoteSegment is a peer's segment that this side has opened. It needs no closing, and works until the peer closes
// the segment or goes.
type RemoteSegment struct {
	peer   *Peer
	id     uint64
	name   string
	size   int
	access uverbs.Access

	// The peer's mu guards these.
	keys      []portKeys
	distances distances
	revoked   bool
}

// Open returns the peer's segment of the given name. If there is none yet, it fails with ErrNoSegment.
func (p *Peer) Open(ctx context.Context, name string) (*RemoteSegment, error) {
	if name == "" || len(name) > maxName {
		return nil, p.countError(fault.OutOfRange("name", len(name), maxName, "transfer: open a segment at %v: its name has %d bytes, but must have from 1 to %d", p, len(name), maxName))
	}
	var opened *RemoteSegment
	err := p.callWithin(ctx, p.opening, kindOpen, &openMessage{[]byte(name)}, func(result []byte) error {
		var m keysMessage
		if err := decode(result, &m); err != nil {
			return err
		}
		p.wantRails()
		opened = p.opened[m.segment]
		if opened == nil {
			opened = p.newRemoteSegment(name, &m)
		}
		if err := opened.update(&m); err != nil {
			return err
		}
		p.opened[m.segment] = opened
		return nil
	})
	if err != nil {
		return nil, p.countError(fmt.Errorf("transfer: open segment %q at %v: %w", name, p, err))
	}
	return opened, nil
}

func (p *Peer) newRemoteSegment(name string, m *keysMessage) *RemoteSegment {
	return &RemoteSegment{peer: p, id: m.segment, name: name, size: int(m.size), access: uverbs.Access(m.access)}
}

// update takes the keys and distances of a message. The caller holds the peer's mu.
func (r *RemoteSegment) update(m *keysMessage) error {
	if len(m.ports) != len(r.peer.theirs) || m.size != uint64(r.size) {
		return protocolError("its keys for segment %q are for %d ports and %d bytes", r.name, len(m.ports), m.size)
	}
	r.keys = m.ports
	for i := range m.ports {
		r.distances[i] = m.ports[i].distance
	}
	return nil
}

// Len returns the segment's size in bytes.
func (r *RemoteSegment) Len() int { return r.size }

// A Remote is a range of a RemoteSegment.
type Remote struct {
	segment  *RemoteSegment
	from, to int
}

// Slice returns bytes from to to-1 of the segment. Bad bounds are reported by the Submit of a batch that uses them.
func (r *RemoteSegment) Slice(from, to int) Remote { return Remote{r, from, to} }

var errCut = tally.NewError("segment_closed", "the peer has cut the rail in order to close a segment")

// takeKeys takes a segment's new keys. A message without keys says that the peer has cut every link in order to close
// the segment.
func (p *Peer) takeKeys(body []byte) error {
	var m keysMessage
	if err := decode(body, &m); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch r := p.opened[m.segment]; {
	case len(m.ports) == 0:
		p.revoke(m.segment)
		for len(p.up) > 0 {
			p.up[0].fail(errCut)
		}
	case r != nil:
		return r.update(&m)
	}
	return nil
}

// revoke marks a remote segment as closed. The result counts the batches that still have flights to it. The caller
// holds mu.
func (p *Peer) revoke(id uint64) *sync.WaitGroup {
	users := new(sync.WaitGroup)
	if r := p.opened[id]; r != nil {
		r.revoked = true
		delete(p.opened, id)
		p.quiesce(users, func(route route) bool { return route.remote == r })
	}
	return users
}

func (p *Peer) takeRevoke(call uint32, body []byte) error {
	var m revokeMessage
	if err := decode(body, &m); err != nil {
		return err
	}
	p.mu.Lock()
	users := p.revoke(m.segment)
	p.mu.Unlock()
	return p.serve(call, func() (message, error) {
		users.Wait()
		return nil, nil
	})
}

func (p *Peer) takeOpen(call uint32, body []byte) error {
	var m openMessage
	if err := decode(body, &m); err != nil {
		return err
	}
	if err := p.admitCall(); err != nil {
		return err
	}
	p.workers.Go(func() { p.grant(call, string(m.name)) })
	return nil
}

// grant answers a peer's Open. It replies under the engine's mu, so that the keys go out ahead of any change to them.
func (p *Peer) grant(call uint32, name string) {
	e := p.engine
	if e.config.Authorize != nil {
		if err := e.config.Authorize(p.ctx, p, name); err != nil {
			p.reply(call, nil, fault.Explain(ErrRefused, "not allowed: %v", err))
			return
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	s := e.named[name]
	if s == nil {
		p.reply(call, nil, fault.Explain(ErrNoSegment, "no segment has that name; it may not be registered yet"))
		return
	}
	s.holders[p], p.granted[s.id] = struct{}{}, s
	p.reply(call, s.describe(), nil)
}
