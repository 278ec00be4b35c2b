package uverbs

import (
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// SRQConfig configures a shared receive queue. The zero value works.
type SRQConfig struct {
	_ struct{}

	Depth  int // receives that can be pending; 128 by default
	MaxSGE int // ranges of memory in one receive; 4 by default
}

// An SRQ is a shared receive queue. It holds buffers for the messages to all the queue pairs that were made with
// it, so that each of them needs none of its own. A receive completes on the RecvCQ of the queue pair whose message
// it took.
type SRQ struct {
	gate   gate[receiver]
	config SRQConfig // guarded by the gate's lock
	queue  provider.SRQ
	node   node
	pd     *PD
	handle uint64
}

// NewSRQ creates a shared receive queue. It needs Features.SRQ.
func (p *PD) NewSRQ(config SRQConfig) (*SRQ, error) {
	d := p.Device()
	s := &SRQ{pd: p, handle: d.events.newHandle()}
	s.node = node{kind: kindSRQ, name: fmt.Sprintf("%s SRQ %d", d.node.name, s.handle), stop: func() { s.kill(ErrClosed) }, release: s.release}
	if err := p.node.create("create SRQ", &s.node, nil, func() error { return s.build(config) }); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *SRQ) build(config SRQConfig) (err error) {
	d := s.node.device
	if !d.features.SRQ {
		return fault.Unsupported("the device has no shared receive queues (see Features.SRQ)")
	}
	depth, depthErr := withinLimit("Depth", config.Depth, defaultDepth, d.attr.MaxSRQDepth)
	maxSGE, sgeErr := withinLimit("MaxSGE", config.MaxSGE, defaultMaxSGE, d.attr.MaxSRQSGE)
	if err := errors.Join(depthErr, sgeErr); err != nil {
		return err
	}
	s.queue, err = d.provider.NewSRQ(provider.SRQSpec{
		PD: s.pd.id, UserHandle: s.handle, Rules: provider.RecvRules{Depth: depth, MaxSGE: maxSGE, Shared: true}, PostLock: &s.gate.lock,
	})
	if err != nil {
		return d.explainRings(err)
	}
	s.config = SRQConfig{Depth: int(depth), MaxSGE: int(maxSGE)}
	s.gate.init(refusal{dead: &s.gate.dead})
	s.gate.open(s.queue)
	d.adopt(s.handle, s)
	return nil
}

func (s *SRQ) release() error {
	s.node.device.events.disown(s.handle)
	return destroy(s.queue)
}

// PostRecv hands the device buffers for incoming messages. It never blocks, and reports a refused request as
// [QP.PostSend] does.
func (s *SRQ) PostRecv(reqs ...work.Recv) (posted int, err error) {
	g := &s.gate
	memorder.Posting()
	if !g.lock.Enter() {
		g.lock.Wait()
	}
	posted, err = g.queue.PostRecv(provider.Lend(reqs))
	g.lock.Leave()
	if err != nil {
		return posted, s.node.refused("post receive", posted, len(reqs), err)
	}
	return posted, nil
}

// Config returns the queue's settings, with the defaults filled in.
func (s *SRQ) Config() SRQConfig {
	s.gate.lock.Lock()
	defer s.gate.lock.Unlock()
	return s.config
}

// SetLimit asks for one [EventSRQLimit], which the device raises when a message leaves fewer than limit receives in
// the queue. A limit of 0 withdraws the request.
func (s *SRQ) SetLimit(limit int) error {
	return s.node.do("set limit", func() error {
		if depth := s.Config().Depth; limit < 0 || limit > depth {
			return fault.OutOfRange("limit", limit, depth, "the limit is %d, but must be between 0 and the depth of %d", limit, depth)
		}
		return s.queue.SetLimit(limit)
	})
}

// Limit returns the limit that [SRQ.SetLimit] has set, or 0 once its event has been raised.
func (s *SRQ) Limit() (limit int, err error) {
	err = s.node.do("query", func() error {
		resp, err := s.node.device.kernel.QuerySRQ(s.queue.Handle())
		limit = int(resp.SRQLimit)
		return err
	})
	return limit, err
}

// Resize changes the depth of the queue, and keeps the pending receives. It needs Features.SRQResize.
func (s *SRQ) Resize(depth int) error {
	return s.node.do("resize", func() error {
		d := s.node.device
		if !d.features.SRQResize {
			return fault.Unsupported("the device cannot resize a shared receive queue (see Features.SRQResize)")
		}
		if err := inRange("the depth", depth, d.attr.MaxSRQDepth); err != nil {
			return err
		}
		resp, err := d.kernel.QuerySRQ(s.queue.Handle())
		if err != nil {
			return err
		}
		if uint32(depth) < resp.SRQLimit {
			return fault.Invalid("a depth of %d is below the limit of %d; lower that first, with SetLimit", depth, resp.SRQLimit)
		}
		s.gate.lock.Lock()
		defer s.gate.lock.Unlock()
		if s.gate.dead != nil {
			return s.gate.dead
		}
		err = s.queue.Resize(depth)
		if err == nil {
			s.config.Depth = depth
		} else if errors.Is(err, provider.ErrBroken) {
			s.gate.killLocked(err)
		}
		return err
	})
}

// Close closes the queue pairs that use the queue, and then the queue.
func (s *SRQ) Close() error { return s.node.close() }

func (s *SRQ) react(event *Event) {
	event.SRQ = s
	if event.Type == EventSRQError {
		s.kill(fault.Explain(provider.ErrBroken, "%v; close it, and see the kernel log", event.Type))
	}
}

func (s *SRQ) kill(reason error) { s.gate.kill(reason) }
