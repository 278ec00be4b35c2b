package sequences

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	cqSize     = 32 // more than one step can complete
	fullAccess = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic | uverbs.BindWindows
)

func (r *run) add(kind string, closer io.Closer, probe func() error, parents ...*object) *object {
	o := &object{name: fmt.Sprint(kind, len(r.objects)), closer: closer, probe: probe, parents: parents}
	r.objects, r.trace = append(r.objects, o), append(r.trace, "    is "+o.name)
	return o
}

// size returns good, or now and then a number that no device takes.
func (r *run) size(good int) (size int, bad refusal) {
	if r.oneIn(12) {
		return oneOf(r, -2, math.MaxInt32), invalid(true)
	}
	return good, invalid(false)
}

func (r *run) newPD() {
	made, err := r.node.Device.NewPD()
	if r.judge("NewPD", err, closed(r.device)) {
		r.pds = append(r.pds, &pd{r.add("pd", made, func() error { return second(made.Alloc(8, 0)) }, r.device), made})
	}
}

func (r *run) newCQ() {
	size, bad := cqSize, invalid(false)
	if len(r.cqs) > 0 {
		size, bad = r.size(cqSize)
	}
	made, err := r.node.Device.NewCQ(uverbs.CQConfig{Size: size, Spin: oneOf[time.Duration](r, 0, -1), EntrySize: oneOf(r, 64, 128)})
	if r.judge(fmt.Sprint("NewCQ of ", size), err, closed(r.device), bad) {
		probe := func() error { return second(made.Poll(make([]work.Completion, 1))) }
		r.cqs = append(r.cqs, &cq{object: r.add("cq", made, probe, r.device), real: made})
	}
}

// domain keeps most objects in one PD, where they can work together.
func (r *run) domain() *pd {
	first := slices.IndexFunc(r.pds, func(p *pd) bool { return !p.closed() })
	if first < 0 {
		r.newPD()
	}
	return pick(r, r.pds, func(p *pd) bool { return first < 0 || p == r.pds[first] })
}

func (r *run) access() uverbs.Access {
	return oneOf(r, fullAccess, fullAccess, fullAccess, 0, uverbs.LocalWrite, uverbs.RemoteRead|uverbs.BindWindows)
}

func (r *run) newMR() {
	p, access, size := r.domain(), r.access(), regionSize
	if r.oneIn(12) {
		size = oneOf(r, 0, -1)
	}
	made, err := p.real.Alloc(size, access)
	if r.judge(fmt.Sprintf("%v.Alloc(%d, %v)", p, size, access), err, closed(p.object), invalid(size <= 0)) {
		testbed.Fill(made.Bytes(), r.newID())
		probe := func() error { return made.Reregister(nil, made.Access()) }
		r.mrs = append(r.mrs, &mr{r.add("mr", made, probe, p.object), made, p, access, bytes.Clone(made.Bytes())})
	}
}

func (r *run) newMW() {
	p := r.domain()
	made, err := p.real.NewMW()
	if r.judge(p.name+".NewMW", err, closed(p.object)) {
		r.mws = append(r.mws, &mw{object: r.add("mw", made, nil, p.object), real: made, pd: p})
	}
}

func (r *run) newAH() {
	p, to := r.domain(), uverbs.Endpoint{GID: r.node.Addr}
	if r.oneIn(8) {
		to = uverbs.Endpoint{}
	}
	made, err := p.real.NewAH(to, uverbs.AHConfig{})
	if r.judge(p.name+".NewAH", err, closed(p.object), invalid(!to.GID.IsValid())) {
		r.ahs = append(r.ahs, &ah{r.add("ah", made, nil, p.object), made, p})
	}
}

func (r *run) newSRQ() {
	p := r.domain()
	size, bad := r.size(depth)
	made, err := p.real.NewSRQ(uverbs.SRQConfig{Depth: size, MaxSGE: maxSGE})
	if r.judge(fmt.Sprint(p, ".NewSRQ of ", size), err, closed(p.object), bad) {
		r.srqs = append(r.srqs, &srq{object: r.add("srq", made, func() error { return second(made.Limit()) }, p.object), real: made, pd: p})
	}
}

func (r *run) newQP() {
	q := &qp{pd: r.domain(), sendCQ: pick(r, r.cqs), recvCQ: pick(r, r.cqs), state: uverbs.StateInit}
	q.transport = oneOf(r, uverbs.RC, uverbs.RC, uverbs.RC, uverbs.RC, uverbs.UC, uverbs.UC, uverbs.UD)
	q.windows = q.transport == uverbs.RC && !r.oneIn(3)
	size, bad := r.size(depth)
	config := uverbs.QPConfig{
		Transport: q.transport, SendCQ: q.sendCQ.real, RecvCQ: q.recvCQ.real, Peer: r.node.Addr, Windows: q.windows,
		SendDepth: size, RecvDepth: depth, MaxSendSGE: maxSGE, MaxRecvSGE: maxSGE, MaxInline: maxInline,
	}
	parents := []*object{q.pd.object, q.sendCQ.object, q.recvCQ.object}
	if shared := pick(r, r.srqs); shared != nil && r.oneIn(3) {
		q.srq, config.SRQ, parents = shared, shared.real, append(parents, shared.object)
	}
	var err error
	q.real, err = q.pd.real.NewQP(config)
	if r.judge(fmt.Sprint("NewQP ", q.transport, " of ", size, " on ", parents), err, closed(parents...), bad,
		invalid(q.srq != nil && q.srq.pd != q.pd), unsupported(q.srq != nil && q.transport == uverbs.UC)) {
		q.object = r.add("qp", q.real, func() error { return second(q.real.Query()) }, parents...)
		r.qps = append(r.qps, q)
	}
}

func (r *run) closeOne() {
	o := pick(r, r.objects)
	r.judge(o.name+".Close", o.closer.Close())
	o.shut = true
}

func (r *run) closeInUse() { r.closeWhileUsed(pick(r, r.objects)) }

// closeWhileUsed closes o twice at once, while everything that goes with it is being used. Each user must end with ErrClosed.
func (r *run) closeWhileUsed(o *object) {
	open := slices.DeleteFunc(append(slices.Clone(r.objects), r.device), (*object).closed)
	o.shut = true
	var users []func() error
	for _, other := range open {
		if other.closed() && other.probe != nil {
			users = append(users, other.probe)
		}
	}
	for _, queue := range r.cqs {
		if queue.closed() && slices.Contains(open, queue.object) {
			users = append(users, func() error { return second(queue.real.Wait(r.ctx, make([]work.Completion, 1))) })
		}
	}
	for _, q := range r.qps {
		if q.closed() && slices.Contains(open, q.object) && q.peer != nil && q.state == uverbs.StateReadyToSend {
			users = append(users, func() error {
				if _, err := q.real.PostSend(work.Send{Op: work.OpWrite}); !errors.Is(err, uverbs.ErrQueueFull) {
					return err
				}
				return nil
			})
		}
	}
	r.Shuffle(len(users), func(i, j int) { users[i], users[j] = users[j], users[i] })
	users = users[:min(len(users), 4)]

	var begun, running sync.WaitGroup
	over := make(chan struct{})
	ends := make([]error, len(users))
	for i, use := range users {
		begun.Add(1)
		running.Go(func() {
			begun.Done()
			for try := 0; try < 10 && ends[i] == nil; try++ {
				ends[i] = use()
			}
			if <-over; ends[i] == nil {
				ends[i] = use()
			}
		})
	}
	begun.Wait()
	again := make(chan error)
	go func() { again <- o.closer.Close() }()
	err := errors.Join(o.closer.Close(), <-again)
	close(over)
	running.Wait()
	r.judge(o.name+".Close in use", err)
	for _, end := range ends {
		r.judge("    its user", end, closed(o))
	}
}

// probe finds out whether an object has gone with its parents. It leaves the living alone, whose probes may have effects.
func (r *run) probe() {
	if o := choose(r, r.objects, func(o *object) bool { return o.closed() && o.probe != nil }); o != nil {
		r.judge("use "+o.name, o.probe(), closed(o))
	}
}

func (r *run) resizeCQ() {
	queue := pick(r, r.cqs)
	size, bad := r.size(cqSize << r.IntN(4))
	if r.judge(fmt.Sprintf("%v.Resize(%d)", queue, size), queue.real.Resize(size), closed(queue.object), bad) && queue.real.Config().Size < size {
		r.fatalf("it was granted %d", queue.real.Config().Size)
	}
}

// reregister spares a region with receives in it, since devices differ in whether its keys change.
func (r *run) reregister() {
	region, access := pick(r, r.mrs), r.access()
	inRegion := func(rcv receive) bool { return rcv.region == region }
	if region == nil || slices.ContainsFunc(r.qps, func(q *qp) bool { return slices.ContainsFunc(q.own, inRegion) }) ||
		slices.ContainsFunc(r.srqs, func(s *srq) bool { return slices.ContainsFunc(s.receives, inRegion) }) {
		return
	}
	if r.judge(fmt.Sprintf("%v.Reregister(%v)", region, access), region.real.Reregister(nil, access), closed(region.object)) {
		region.access = access
		r.unbind(func(w *mw) bool { return w.region == region })
	}
}

func (r *run) bind() {
	window, region, to := pick(r, r.mws), pick(r, r.mrs), oneOf(r, slotSize, regionSize, regionSize+1)
	if window != nil && region != nil {
		r.judge(fmt.Sprintf("%v.Bind(%v, 0, %d)", window, region, to), second(window.real.Bind(region.real, 0, to, uverbs.RemoteWrite)),
			closed(window.object, region.object),
			invalid(window.pd != region.pd || to > regionSize || region.access&uverbs.BindWindows == 0 || !region.writable()))
	}
}

func (r *run) changeSRQ() {
	if s := pick(r, r.srqs); s != nil {
		limit := oneOf(r, 0, -1, depth+1)
		r.judge(fmt.Sprintf("%v.SetLimit(%d)", s, limit), s.real.SetLimit(limit), closed(s.object), invalid(limit != 0))
		r.judge(s.name+".Resize", s.real.Resize(depth), closed(s.object), unsupported(!r.node.Device.Features().SRQResize))
	}
}
