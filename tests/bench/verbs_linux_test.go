//go:build kernel

package bench

import (
	"bytes"
	"encoding/binary"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A verbsSide follows a plan with package uverbs, as tests/internal/peers/request_bench.c does with libibverbs.
type verbsSide struct {
	plan  *plan
	pd    *uverbs.PD
	mr    *uverbs.MR
	cq    *uverbs.CQ
	srq   *uverbs.SRQ
	steps []*verbsStep

	windowKey uint32 // of the last bind
	tally     uint64
	polled    [maxPoll]work.Completion
}

type verbsStep struct {
	sender, receiver *uverbs.QP
	sends            []work.Send
	receives         []work.Recv
	completions      int
}

func newVerbsSide(t testing.TB, node *testbed.Node, p *plan, singleGoroutine bool) side {
	v := &verbsSide{plan: p}
	var err error
	v.pd, err = node.Device.NewPD()
	expect.OK(t, err)
	size, _ := p.offsets(p.slots)
	access, sges := uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RemoteAtomic|uverbs.BindWindows, maxSGE
	if p.unordered {
		access, sges = uverbs.RemoteRead|uverbs.RemoteWrite, efaSGEs
	}
	v.mr, err = v.pd.Alloc(size, access)
	expect.OK(t, err)
	v.cq, err = node.Device.NewCQ(uverbs.CQConfig{Size: p.cqSize(), SingleGoroutine: singleGoroutine})
	expect.OK(t, err)
	if p.srq {
		v.srq, err = v.pd.NewSRQ(uverbs.SRQConfig{Depth: depth, MaxSGE: maxSGE})
		expect.OK(t, err)
	}
	config := uverbs.QPConfig{
		Transport: p.transport, SendCQ: v.cq, SRQ: v.srq, SendDepth: depth, RecvDepth: depth, MaxSendSGE: sges, MaxRecvSGE: sges,
		MaxInline: p.maxInline, Windows: p.looped, SingleGoroutine: singleGoroutine,
	}
	pairs := make([]pair, p.pairs)
	for i := range pairs {
		pairs[i] = newPair(t, v.pd, config, p.looped)
	}
	for _, s := range p.steps {
		to := pairs[s.pair]
		built := &verbsStep{sender: to.sender, receiver: to.receiver, completions: s.completions}
		for _, r := range s.requests {
			built.sends = append(built.sends, v.newSend(t, r, to.dest))
			if r.receiveID != 0 {
				built.receives = append(built.receives, v.newReceive(r))
			}
		}
		v.steps = append(v.steps, built)
	}
	return v
}

type pair struct {
	sender, receiver *uverbs.QP
	dest             work.Dest // of the receiver, on UD, SRD and DC
}

// newPair connects its queue pairs with the timers of tests/internal/peers/rc.h.
func newPair(t testing.TB, pd *uverbs.PD, config uverbs.QPConfig, looped bool) pair {
	if config.Transport == uverbs.DCI {
		return newDCPair(t, pd, config)
	}
	qps := make([]*uverbs.QP, 2)
	if looped {
		qps = qps[:1]
	}
	for i := range qps {
		var err error
		qps[i], err = pd.NewQP(config)
		expect.OK(t, err)
	}
	for i, qp := range qps {
		peer := qps[len(qps)-1-i].Endpoint()
		switch config.Transport {
		case uverbs.UD, uverbs.SRD:
			expect.OK(t, qp.Activate())
		case uverbs.UC:
			expect.OK(t, qp.Connect(peer, uverbs.ConnectConfig{}))
		default:
			expect.OK(t, qp.Connect(peer, uverbs.ConnectConfig{AckTimeout: time.Second}))
		}
	}
	p := pair{sender: qps[0], receiver: qps[len(qps)-1]}
	if config.Transport == uverbs.UD || config.Transport == uverbs.SRD {
		endpoint := p.receiver.Endpoint()
		ah, err := pd.NewAH(endpoint, uverbs.AHConfig{})
		expect.OK(t, err)
		p.dest = ah.Dest(endpoint.QPN, endpoint.QKey)
	}
	return p
}

func newDCPair(t testing.TB, pd *uverbs.PD, config uverbs.QPConfig) pair {
	target, err := pd.NewQP(uverbs.QPConfig{Transport: uverbs.DCT, RecvCQ: config.SendCQ, SRQ: config.SRQ})
	expect.OK(t, err)
	config.SRQ = nil
	initiator, err := pd.NewQP(config)
	expect.OK(t, err)
	expect.OK(t, initiator.Activate())
	ah, err := pd.NewAH(target.Endpoint(), uverbs.AHConfig{})
	expect.OK(t, err)
	return pair{sender: initiator, receiver: target, dest: ah.DCDest(target.Number(), 0)}
}

// split returns count equal pieces of the size bytes at offset.
func (v *verbsSide) split(count, offset, size int) (list []work.SGE) {
	for i := range count {
		list = append(list, v.mr.Slice(offset+size*i/count, offset+size*(i+1)/count))
	}
	return list
}

func (v *verbsSide) data(r plannedRequest) (local, remote []byte) {
	localAt, remoteAt := v.plan.offsets(r.slot)
	return v.mr.Bytes()[localAt:][:r.size], v.mr.Bytes()[remoteAt:][:r.size]
}

// newSend also fills the request's source.
func (v *verbsSide) newSend(t testing.TB, r plannedRequest, dest work.Dest) work.Send {
	localAt, remoteAt := v.plan.offsets(r.slot)
	local, remote := v.data(r)
	send := work.Send{Op: r.op, Local: v.split(r.sges, localAt, r.size), Dest: dest}
	if r.inline {
		send.Inline = local
	}
	target, source := v.mr.Remote().Slice(remoteAt, remoteAt+v.plan.slotSize), local
	switch r.op {
	case work.OpWrite, work.OpWriteImm:
		send.Remote = target
	case work.OpRead:
		send.Remote, source = target, remote
	case work.OpFetchAdd:
		send.Remote, send.Add = target, operand
	case work.OpCompareSwap:
		send.Remote, send.Swap = target, operand
	case work.OpInvalidate, work.OpSendInvalidate:
		send.Invalidate = v.windowKey
	case work.OpBind:
		window, err := v.pd.NewMW()
		expect.OK(t, err)
		send, err = window.Bind(v.mr, remoteAt, remoteAt+v.plan.slotSize, uverbs.RemoteWrite)
		expect.OK(t, err)
		v.windowKey = send.Remote.Key
	}
	testbed.Fill(source, uint64(r.slot))
	send.ID = r.id
	if r.receiveID&idImmediate != 0 {
		send.Imm = operand
	}
	if !r.signaled {
		send.Flags |= work.Unsignaled
	}
	return send
}

func (v *verbsSide) newReceive(r plannedRequest) work.Recv {
	if r.op == work.OpWriteImm && !v.plan.unordered { // libefa posts nothing for a receive without SGEs
		return work.Recv{ID: r.receiveID}
	}
	_, remoteAt := v.plan.offsets(r.slot)
	header := v.plan.header()
	return work.Recv{ID: r.receiveID, Local: v.split(max(r.sges, 1), remoteAt-header, header+r.size)}
}

func (v *verbsSide) lap() error {
	for _, s := range v.steps {
		if s.receives != nil {
			var err error
			if v.srq != nil {
				_, err = v.srq.PostRecv(s.receives...)
			} else {
				_, err = s.receiver.PostRecv(s.receives...)
			}
			if err != nil {
				return err
			}
		}
		if _, err := s.sender.PostSend(s.sends...); err != nil {
			return err
		}
		for want := s.completions; want > 0; {
			n, err := v.cq.Poll(v.polled[:want])
			if err != nil {
				return err
			}
			if n == 0 { // on one CPU, spinning would keep rxe's worker from running
				_, _, _ = syscall.RawSyscall(syscall.SYS_SCHED_YIELD, 0, 0, 0) // it cannot fail
			}
			polled, tally := v.polled[:n], v.tally
			for j := range polled {
				c := &polled[j]
				if c.Status != work.StatusSuccess {
					return c.Err()
				}
				tally += c.ID
				if c.ID&idReceive != 0 {
					tally += uint64(c.Len)
					if c.ID&idImmediate != 0 {
						tally += uint64(c.Imm)
					}
				}
			}
			v.tally, want = tally, want-n
		}
	}
	return nil
}

func (v *verbsSide) requests() int { return v.plan.slots }

func (v *verbsSide) finish(t testing.TB, laps int) {
	if want := uint64(laps) * v.plan.tally(); v.tally != want {
		t.Errorf("our completions add up to %d, and the plan's to %d", v.tally, want)
	}
	for _, r := range v.plan.requests() {
		if !v.arrived(r, uint64(laps)) {
			t.Errorf("the data of our request %d, a %v, did not arrive", r.slot, r.op)
		}
	}
	expect.OK(t, v.pd.Close())
	expect.OK(t, v.cq.Close())
}

func (v *verbsSide) arrived(r plannedRequest, laps uint64) bool {
	local, remote := v.data(r)
	word := binary.NativeEndian.Uint64
	switch r.op {
	case work.OpFetchAdd:
		return word(remote) == laps*operand && word(local) == (laps-1)*operand
	case work.OpCompareSwap:
		return word(remote) == operand && word(local) == operand
	}
	return bytes.Equal(local, remote)
}
