package faults

import (
	"errors"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	fullAccess = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic | uverbs.BindWindows
	half       = 512 // of a region: data goes from the first into the second
)

// greeting is what most scenarios send.
var greeting = testbed.Pattern(200, 1)

func playDevice(r *trial) {
	r.arm()
	device := r.open(0)
	must(device.Port(0))(r, "port")
	must(device.GIDs(0))(r, "GID")
	must(device.Counters(0))(r, "counters")
}

func playMemory(r *trial) {
	device := r.open(0)
	r.arm()
	pd := must(device.NewPD())(r, "PD")
	defer r.close(pd)
	must(pd.Alloc(half, fullAccess))(r, "allocate") // left to the PD's Close
	region := must(pd.Register(make([]byte, half), 0))(r, "register")
	defer r.close(region)
	r.must("register", region.Reregister(nil, uverbs.RemoteRead))
	r.must("register", region.Reregister(make([]byte, 2*half), uverbs.LocalWrite))
}

func playCQ(r *trial) {
	device := r.open(0)
	r.arm()
	cq := must(device.NewCQ(uverbs.CQConfig{Size: 4, Timestamps: device.Features().Timestamps}))(r, "create CQ")
	defer r.close(cq)
	r.must("resize", cq.Resize(100))
	must(cq.Poll(make([]work.Completion, 1)))(r, "poll")
}

// A bench has what a queue pair needs.
type bench struct {
	*trial
	pd     *uverbs.PD
	cq     *uverbs.CQ
	region *uverbs.MR
}

// onBench runs play with a new bench.
func (r *trial) onBench(device *uverbs.Device, play func(*bench)) {
	b := &bench{trial: r, pd: must(device.NewPD())(r, "PD")}
	defer r.close(b.pd)
	b.cq = must(device.NewCQ(uverbs.CQConfig{Size: 16, Spin: -1}))(r, "CQ")
	defer r.close(b.cq)
	b.region = must(b.pd.Alloc(2*half, fullAccess))(r, "allocate")
	copy(b.region.Bytes(), greeting)
	play(b)
}

func (b *bench) newQP(config uverbs.QPConfig) *uverbs.QP {
	config.SendCQ, config.SendDepth, config.RecvDepth = b.cq, 4, 4
	return must(b.pd.NewQP(config))(b.trial, "create QP")
}

// loop returns a queue pair that is connected to itself.
func (b *bench) loop(config uverbs.QPConfig) *uverbs.QP {
	qp := b.newQP(config)
	b.must("connect", qp.Connect(qp.Endpoint(), uverbs.ConnectConfig{}))
	return qp
}

func (b *bench) source() []work.SGE { return []work.SGE{b.region.Slice(0, len(greeting))} }
func (b *bench) room() work.Recv    { return work.Recv{Local: []work.SGE{b.region.Slice(half, 2*half)}} }

// arrived checks the second half, and clears it.
func (b *bench) arrived() {
	b.same(b.region.Bytes()[half:][:len(greeting)], greeting)
	clear(b.region.Bytes()[half:])
}

// complete waits for some successes, and returns that of the receive.
func (b *bench) complete(count int) (received work.Completion) {
	var done [1]work.Completion
	for range count {
		must(b.cq.Wait(b.ctx, done[:]))(b.trial, "CQ")
		if b.must("", done[0].Err()); done[0].Op.IsRecv() {
			received = done[0]
		}
	}
	return received
}

// post posts a request, and waits for some successes.
func (b *bench) post(qp *uverbs.QP, request work.Send, completions int) work.Completion {
	must(qp.PostSend(request))(b.trial, "post send")
	return b.complete(completions)
}

func playReliable(r *trial) {
	r.onBench(r.open(0), func(b *bench) {
		r.arm()
		qp := b.loop(uverbs.QPConfig{})
		defer r.close(qp)
		must(qp.PostRecv(b.room()))(r, "post receive")
		b.park()
		b.post(qp, work.Send{Local: b.source()}, 2)
		b.arrived()
		must(qp.Query())(r, "query")
		r.must("update", qp.Update(uverbs.UpdateAttr{RNRDelay: time.Millisecond}))
		must(qp.PostRecv(b.room()))(r, "post receive")
		must(qp.PostSend(work.Send{Op: work.OpWrite, Flags: work.Unsignaled}))(r, "post send")
		r.must("QP", qp.Drain(r.ctx))
		r.must("reset", qp.Reset())
	})
}

// park arms the CQ, by a wait that is over before it begins.
func (b *bench) park() {
	if _, err := b.cq.Wait(ended(), make([]work.Completion, 1)); !errors.Is(err, ended().Err()) {
		b.must("CQ", err)
	}
}

func playSRQ(r *trial) {
	r.onBench(r.open(0), func(b *bench) {
		r.arm()
		srq := must(b.pd.NewSRQ(uverbs.SRQConfig{Depth: 4}))(r, "create SRQ")
		defer r.close(srq)
		must(srq.PostRecv(b.room()))(r, "post receive")
		r.must("limit", srq.SetLimit(1))
		must(srq.Limit())(r, "query")
		if b.pd.Device().Features().SRQResize {
			r.must("resize", srq.Resize(64))
		}
		b.post(b.loop(uverbs.QPConfig{SRQ: srq}), work.Send{Local: b.source()}, 2)
		b.arrived()
	})
}

func playWindow(r *trial) {
	r.onBench(r.open(0), func(b *bench) {
		qp := b.loop(uverbs.QPConfig{Windows: true})
		r.arm()
		window := must(b.pd.NewMW())(r, "create MW")
		bind := must(window.Bind(b.region, half, 2*half, uverbs.RemoteWrite))(r, "bind")
		b.post(qp, bind, 1)
		b.post(qp, work.Send{Op: work.OpWrite, Local: b.source(), Remote: bind.Remote}, 1)
		b.arrived()
		r.must("close", qp.Close())
		must(window.Bind(b.region, 0, half, uverbs.RemoteRead))(r, "bind")
	})
}

func playDatagram(r *trial) {
	r.onBench(r.open(0), func(b *bench) {
		r.arm()
		qp := b.newQP(uverbs.QPConfig{Transport: uverbs.UD})
		r.must("activate", qp.Activate())
		self := qp.Endpoint()
		handle := must(b.pd.NewAH(self, uverbs.AHConfig{}))(r, "AH")
		defer r.close(handle)
		must(qp.PostRecv(b.room(), b.room()))(r, "post receive")
		received := b.post(qp, work.Send{Local: b.source(), Dest: handle.Dest(self.QPN, self.QKey)}, 2)
		datagram := must(uverbs.ParseDatagram(&received, b.region.Bytes()[half:]))(r, "")
		r.same(datagram.Payload, greeting)
		r.must("QP", qp.Reply(datagram, work.Send{Local: b.source()}))
		b.complete(2)
		if b.pd.Device().Features().Multicast {
			r.must("attach", qp.Attach(uverbs.Endpoint{GID: netip.MustParseAddr("239.1.2.3")}))
		}
	})
}
