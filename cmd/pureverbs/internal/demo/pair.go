package demo

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// regionSize keeps both regions within the 64 KiB of locked memory that some systems allow.
const regionSize = 16 << 10

// A side is one queue pair with its memory.
type side struct {
	ordered bool // a completion stands for the requests before it
	cq      *uverbs.CQ
	qp      *uverbs.QP
	mr      *uverbs.MR
	dest    work.Dest // the other side, on a transport without connections
	want    []byte    // what the region must hold after the step
}

// A pair is two sides that reach each other. Near posts the requests.
type pair struct {
	transport uverbs.Transport
	pd        *uverbs.PD
	near, far side
}

func newPair(device *uverbs.Device, transport uverbs.Transport) (*pair, error) {
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	p := &pair{transport: transport, pd: pd}
	err = p.near.open(pd, transport)
	if err == nil {
		err = p.far.open(pd, transport)
	}
	if err == nil {
		err = p.near.connect(pd, &p.far)
	}
	if err == nil {
		err = p.far.connect(pd, &p.near)
	}
	if err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

func (p *pair) close() error {
	if p == nil {
		return nil
	}
	err := p.pd.Close()
	for _, cq := range []*uverbs.CQ{p.near.cq, p.far.cq} {
		if cq != nil {
			err = errors.Join(err, cq.Close())
		}
	}
	return err
}

func (s *side) open(pd *uverbs.PD, transport uverbs.Transport) (err error) {
	features := pd.Device().Features()
	access := uverbs.LocalWrite
	for right, has := range map[uverbs.Access]bool{
		uverbs.RemoteRead: features.Reads, uverbs.RemoteWrite: features.Writes,
		uverbs.RemoteAtomic: features.Atomics, uverbs.RemoteFlush: features.Flush, uverbs.BindWindows: features.Windows,
	} {
		if has {
			access |= right
		}
	}
	s.mr, err = pd.Alloc(regionSize, access)
	if err != nil {
		return err
	}
	s.cq, err = pd.Device().NewCQ(uverbs.CQConfig{Size: 2 * batchSize})
	if err != nil {
		return err
	}
	s.want, s.ordered = make([]byte, regionSize), features.Ordered
	s.qp, err = pd.NewQP(uverbs.QPConfig{
		Transport: transport, SendCQ: s.cq, SendDepth: batchSize, RecvDepth: 1, Windows: features.Windows && transport == uverbs.RC,
	})
	return err
}

func (s *side) connect(pd *uverbs.PD, peer *side) error {
	to := peer.qp.Endpoint()
	if transport := s.qp.Config().Transport; transport != uverbs.UD && transport != uverbs.SRD {
		return s.qp.Connect(to, uverbs.ConnectConfig{})
	}
	route, err := pd.NewAH(to, uverbs.AHConfig{})
	if err != nil {
		return err
	}
	s.dest = route.Dest(to.QPN, to.QKey)
	return s.qp.Activate()
}

func (s *side) scramble() {
	_, _ = rand.Read(s.want) // it never fails
	copy(s.mr.Bytes(), s.want)
}

func (s *side) compare(role string) error {
	for i, got := range s.mr.Bytes() {
		if got != s.want[i] {
			return fmt.Errorf("byte %d of the %s's memory is %#02x, not %#02x", i, role, got, s.want[i])
		}
	}
	return nil
}

func (s *side) span(from, length int) []work.SGE { return []work.SGE{s.mr.Slice(from, from+length)} }

func (s *side) remote(from, length int) work.Remote { return s.mr.Remote().Slice(from, from+length) }

// next returns the next completion, if it is a success of the given operation.
func (s *side) next(ctx context.Context, op work.Op) (work.Completion, error) {
	var done [1]work.Completion
	if _, err := s.cq.Wait(ctx, done[:]); err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return done[0], err
	}
	if err := done[0].Err(); err != nil || done[0].Op == op {
		return done[0], err
	}
	return done[0], fmt.Errorf("a %v completed where a %v was due", done[0].Op, op)
}

// do posts requests and waits for them. Where the device keeps their order, it signals only the last.
func (s *side) do(ctx context.Context, reqs ...work.Send) error {
	for i := range reqs {
		reqs[i].Dest = s.dest
		if s.ordered && i < len(reqs)-1 {
			reqs[i].Flags |= work.Unsignaled
		}
	}
	_, err := s.qp.PostSend(reqs...)
	for _, req := range reqs {
		if err == nil && req.Flags&work.Unsignaled == 0 {
			_, err = s.next(ctx, req.Op)
		}
	}
	return err
}

// deliver has req use up a receive of far, and checks what far is told of it.
func (p *pair) deliver(ctx context.Context, req work.Send, into []work.SGE, length int) error {
	if _, err := p.far.qp.PostRecv(work.Recv{Local: into}); err != nil {
		return err
	}
	if err := p.near.do(ctx, req); err != nil {
		return err
	}
	op := work.OpRecv
	if req.Op == work.OpWriteImm {
		op = work.OpRecvWrite
	}
	got, err := p.far.next(ctx, op)
	switch {
	case err != nil:
		return err
	case int(got.Len) != length:
		return fmt.Errorf("%d bytes arrived, not %d", got.Len, length)
	case got.HasImm != (req.Imm != 0) || got.Imm != req.Imm:
		return fmt.Errorf("the immediate %#x arrived, not %#x", got.Imm, req.Imm)
	case got.Invalidated != req.Invalidate:
		return fmt.Errorf("the key %#x was revoked, not %#x", got.Invalidated, req.Invalidate)
	}
	return nil
}
