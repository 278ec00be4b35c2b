package conformance

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var scalable = uverbs.QPConfig{Transport: uverbs.SRD}

// onEverySRD runs a test on the real devices, or in process on each generation of EFA.
func onEverySRD(t *testing.T, test func(t *testing.T, a, b *testbed.Node)) {
	if testbed.Real() {
		nodes := testbed.Offering(t, uverbs.SRD, 2)
		test(t, nodes[0], nodes[1])
		return
	}
	for name, config := range map[string]sim.EFA{"recent": {}, "no writes": {NoWrites: true}, "only sends": {NoReads: true, NoInterrupts: true}} {
		t.Run(name, func(t *testing.T) {
			nodes := testbed.InProcessEFAs(t, 2, config)
			test(t, nodes[0], nodes[1])
		})
	}
}

// introduce gives each of two addressed ends the other as its dest.
func introduce(a, b *end) (*end, *end) {
	a.t.Helper()
	a.dest, b.dest = a.destOf(b.qp.Endpoint(), uverbs.AHConfig{}), b.destOf(a.qp.Endpoint(), uverbs.AHConfig{})
	return a, b
}

func srdEnds(t *testing.T, config uverbs.QPConfig) (a, b *end) {
	t.Helper()
	nodes := testbed.Offering(t, uverbs.SRD, 2)
	return newEnd(t, nodes[0], config), newEnd(t, nodes[1], config)
}

// needs skips a test of an operation that the device lacks.
func (e *end) needs(op work.Op) {
	if transport := e.qp.Config().Transport; !e.Device.Supports(transport, op) {
		e.t.Skipf("%s has no %v on %v", e.Name, op, transport)
	}
}

// collect waits for so many completions, and returns them in the order of their arrival.
func (e *end) collect(count int) []work.Completion {
	e.t.Helper()
	done := make([]work.Completion, count)
	for n := 0; n < count; {
		n += must(e.cq.Wait(e.ctx, done[n:]))(e.t)
	}
	return done
}

func TestSRDDoesWhatFeaturesSay(t *testing.T) {
	onEverySRD(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		a, b := introduce(newEnd(t, nodeA, scalable), newEnd(t, nodeB, scalable))
		features := a.Device.Features()
		for op, has := range map[work.Op]bool{
			work.OpSend: true, work.OpSendImm: true, work.OpRead: features.Reads, work.OpWrite: features.Writes, work.OpWriteImm: features.Writes, work.OpFetchAdd: false,
		} {
			limit := int(a.qp.Limits(op).MaxLen)
			if a.Device.Supports(uverbs.SRD, op) != has || (limit > 0) != has {
				t.Fatalf("%v has the limit %d, with the features %+v", op, limit, features)
			}
			if !has {
				expect.Error(t, failure(a.qp.PostSend(work.Send{Op: op, Local: a.local(0, 8), Remote: b.remote(0, 8), Dest: a.dest})), uverbs.ErrUnsupported, op.String())
				continue
			}
			for _, size := range append(sizes, 50000) {
				transfer(a, b, op, min(size, limit))
			}
			transfer(b, a, op, 100)
		}
		for right, has := range map[uverbs.Access]bool{uverbs.RemoteRead: features.Reads, uverbs.RemoteWrite: features.Writes, uverbs.RemoteAtomic: features.Atomics} {
			if !has {
				expect.Error(t, failure(a.pd.Alloc(8, right)), uverbs.ErrUnsupported, right.String())
			}
		}
		if !features.CQResize {
			expect.Error(t, a.cq.Resize(1000), uverbs.ErrUnsupported, "CQResize")
		}
		if !features.Ordered {
			expect.Error(t, failure(a.pd.NewQP(uverbs.QPConfig{SendCQ: a.cq})), uverbs.ErrUnsupported, "no RC", "transfer")
		}
		a.expectNothing()
		b.expectNothing()
	})
}

// Several laps of every ring, in batches that are longer than a doorbell may cover.
func TestSRDCompletesEachRequestOnce(t *testing.T) {
	const depth, size = 40, 24
	onEverySRD(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		config := uverbs.QPConfig{Transport: uverbs.SRD, SendDepth: depth, RecvDepth: depth}
		a, b := introduce(newEnd(t, nodeA, config), newEnd(t, nodeB, config))
		overtaken := false
		for round := range uint64(8) {
			reqs := make([]work.Send, depth)
			for i := range reqs {
				at, id := i*size, round*depth+uint64(i)
				testbed.Fill(a.buf[at:][:size], id)
				reqs[i] = work.Send{ID: id, Op: work.OpSendImm, Imm: uint32(id), Inline: a.buf[at:][:size]}
				if i%2 == 0 {
					reqs[i].Inline, reqs[i].Local = nil, []work.SGE{a.mr.Slice(at, at+5), a.mr.Slice(at+5, at+size)}
				}
				b.postRecv(uint64(i), []work.SGE{b.mr.Slice(at, at+9), b.mr.Slice(at+9, at+size)})
			}
			a.post(reqs...)
			expect.Error(t, failure(a.qp.PostSend(reqs[0])), uverbs.ErrQueueFull)
			var sent, arrived []uint64
			for _, c := range a.collect(depth) {
				expect.OK(t, c.Err())
				sent = append(sent, c.ID)
			}
			for _, c := range b.collect(depth) {
				expect.OK(t, c.Err())
				testbed.Check(t, b.buf[c.ID*size:][:size], uint64(c.Imm))
				arrived = append(arrived, uint64(c.Imm))
			}
			overtaken = overtaken || !slices.IsSorted(sent) && !slices.IsSorted(arrived)
			slices.Sort(sent)
			slices.Sort(arrived)
			if !slices.EqualFunc(sent, reqs, func(id uint64, r work.Send) bool { return id == r.ID }) || !slices.Equal(sent, arrived) {
				t.Fatalf("round %d: %v completed, and %v arrived", round, sent, arrived)
			}
		}
		if !overtaken && (!testbed.Real() || testbed.Guest()) {
			t.Error("the device kept the order of all requests, so it would hide a program's reliance on that")
		}
	})
}

func TestSRDLongWriteWithImmediateTellsItsLength(t *testing.T) {
	a, b := introduce(srdEnds(t, scalable))
	a.needs(work.OpWriteImm)
	const size = 3<<16 + 5 // a completion has its length in two halves
	source, target := a.alloc(size, 0), b.alloc(size, uverbs.RemoteWrite)
	testbed.Fill(source.Bytes(), 1)
	b.postRecv(1, nil)
	a.post(work.Send{Op: work.OpWriteImm, Local: sges(source, 0, size), Remote: target.Remote()})
	equal(t, "the length", b.expect(1, work.OpRecvWrite).Len, size)
	testbed.Check(t, target.Bytes(), 1)
}

func TestSRDRefusesWhatItCannotDo(t *testing.T) {
	a, b := introduce(srdEnds(t, scalable))
	refused := func(req work.Send, want error, text string) {
		t.Helper()
		req.Dest = a.dest
		expect.Error(t, failure(a.qp.PostSend(req)), want, text)
	}
	refused(work.Send{Flags: work.Unsignaled}, uverbs.ErrUnsupported, "any order")
	refused(work.Send{Flags: work.Fence}, uverbs.ErrUnsupported, "any order")
	limits := a.qp.Limits(work.OpSend)
	refused(work.Send{Local: a.local(0, int(limits.MaxLen)+1)}, uverbs.ErrInvalid, "split it")
	refused(work.Send{Inline: make([]byte, limits.MaxInline+1)}, uverbs.ErrInvalid, "inline bytes")
	refused(work.Send{Local: slices.Repeat(a.local(0, 1), limits.MaxSGE+1)}, uverbs.ErrInvalid, "SGEs")
	expect.Error(t, failure(a.qp.PostSend(work.Send{})), uverbs.ErrInvalid, "needs a Dest")
	far := b.qp.Endpoint()
	far.QPN += 1 << 16 // it must not be cut down to the peer's
	expect.Error(t, failure(a.qp.PostSend(work.Send{Dest: a.destOf(far, uverbs.AHConfig{})})), uverbs.ErrInvalid, "numbers end")
	expect.Error(t, a.qp.Connect(b.qp.Endpoint(), uverbs.ConnectConfig{}), uverbs.ErrInvalid, "Activate")

	small := must(a.Device.NewCQ(uverbs.CQConfig{Size: 64}))(t)
	config := uverbs.QPConfig{Transport: uverbs.SRD, SendCQ: small, SendDepth: 32, RecvDepth: 32}
	first := must(a.pd.NewQP(config))(t)
	if limit, is := errors.AsType[*uverbs.LimitError](failure(a.pd.NewQP(config))); !is || limit.Field != "Size" || limit.Value <= limit.Limit {
		t.Errorf("a queue pair that could overrun its CQ: %v", limit)
	}
	expect.OK(t, first.Close())
	second := must(a.pd.NewQP(config))(t)

	a.needs(work.OpWrite)
	expect.Error(t, second.Init(uverbs.InitAttr{Deny: uverbs.RemoteWrite}), uverbs.ErrUnsupported, "cannot deny")
	equal(t, "the SGEs of a write", a.qp.Limits(work.OpWrite).MaxSGE, 1)
	refused(work.Send{Op: work.OpWrite, Inline: []byte{1}, Remote: b.remote(0, 8)}, uverbs.ErrInvalid, "use Local")
	refused(work.Send{Op: work.OpWrite, Remote: b.remote(0, 8)}, uverbs.ErrInvalid, "needs an SGE")
	refused(work.Send{Op: work.OpWrite, Local: slices.Repeat(a.local(0, 1), 2), Remote: b.remote(0, 8)}, uverbs.ErrInvalid, "at most 1")
	a.do(a.writeTo(b))
}

func TestSRDOutlastsItsPeersFaults(t *testing.T) {
	a, b := srdEnds(t, scalable)
	expect.OK(t, errors.Join(a.qp.Reset(), a.qp.ActivateWith(uverbs.ConnectConfig{RNRRetries: 2})))
	equal(t, "RNRRetries", must(a.qp.Query())(t).RNRRetries, 2)
	there := b.qp.Endpoint()
	handle := must(a.pd.NewAH(there, uverbs.AHConfig{}))(t)
	a.dest = handle.Dest(there.QPN, there.QKey)

	_ = a.fail(work.Send{}, work.StatusRNRRetryExceeded)
	_ = a.fail(work.Send{Dest: handle.Dest(there.QPN+100, there.QKey)}, work.StatusBadDest)
	b.postRecv(1, b.local(0, 4))
	_ = a.fail(work.Send{Local: a.local(0, 5)}, work.StatusRemoteInvalid)
	_ = b.expectFailure(1, work.OpRecv, work.StatusLocalLength)
	if a.Device.Supports(uverbs.SRD, work.OpRead) {
		read := work.Send{Op: work.OpRead, Local: a.local(0, 8), Remote: b.remote(0, 8)}
		expect.Text(t, a.fail(read, work.StatusRemoteOperation), "needs an AH")
		introduce(a, b)
		a.do(read)
		read.Remote = b.alloc(8, 0).Remote()
		_ = a.fail(read, work.StatusRemoteAccess)
	}
	expect.OK(t, errors.Join(a.qp.Err(), b.qp.Err()))
	transfer(a, b, work.OpSend, 100)
}

func TestSRDSilentPeerCostsOnlyItsOwnRequests(t *testing.T) {
	if testbed.Real() && !testbed.Guest() {
		t.Skip("hardware takes long to give up")
	}
	a, b := introduce(srdEnds(t, scalable))
	nobody := uverbs.Endpoint{GID: netip.MustParseAddr("fe80::dead"), QPN: 1, QKey: uverbs.DefaultQKey}
	a.post(work.Send{ID: 1, Dest: a.destOf(nobody, uverbs.AHConfig{})})
	b.postRecv(0, nil)
	a.post(work.Send{ID: 2})
	for _, c := range a.collect(2) {
		equal(t, "the status", c.Status, map[uint64]work.Status{1: work.StatusRetryExceeded, 2: work.StatusSuccess}[c.ID])
	}
	expect.OK(t, a.qp.Err())
}

func TestSRDRecoversFromALocalFault(t *testing.T) {
	a, b := introduce(srdEnds(t, scalable))
	a.postRecv(7, a.local(0, 8))
	closed := a.alloc(8, 0)
	bad := work.Send{Local: sges(closed, 0, 8)}
	expect.OK(t, closed.Close())
	b.postRecv(0, b.local(0, 8))
	_ = a.fail(bad, work.StatusLocalProtection)
	expect.Error(t, a.qp.Err(), work.StatusLocalProtection)

	expect.OK(t, a.qp.Recover(a.ctx))
	_ = a.expectFailure(7, work.OpRecv, work.StatusFlushed)
	expect.OK(t, a.qp.Err())
	a.do(work.Send{Local: a.local(0, 8)})
	b.expect(0, work.OpRecv)
	transfer(b, a, work.OpSend, 100)
}

func TestSRDDrainAndCloseEndRequestsThatWait(t *testing.T) {
	const count = 20
	onEverySRD(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		a, b := introduce(newEnd(t, nodeA, scalable), newEnd(t, nodeB, scalable))
		stall := func() {
			for i := range uint64(count) {
				a.post(work.Send{ID: i}) // b has no receives
				a.postRecv(count+i, nil)
			}
		}
		stall()
		expect.OK(t, a.qp.Drain(a.ctx))
		seen := map[uint64]bool{}
		for _, c := range a.collect(2 * count) {
			if c.Status != work.StatusFlushed || seen[c.ID] || c.Op.IsRecv() != (c.ID >= count) {
				t.Errorf("completion %+v", c)
			}
			seen[c.ID] = true
		}

		// The successor may get the same number, and must get none of these completions.
		expect.OK(t, a.qp.Recover(a.ctx))
		stall()
		expect.OK(t, errors.Join(a.qp.Fail(), a.qp.Close()))
		next := a.sibling(uverbs.QPConfig{Transport: uverbs.SRD, SendCQ: a.cq})
		transfer(next, b, work.OpSend, 100)
		next.expectNothing()

		waiting := next.waiter()
		expect.OK(t, next.cq.Close())
		expect.Error(t, waiting(), uverbs.ErrClosed)
	})
}

func TestEFAMessagesNameTheirSender(t *testing.T) {
	for _, transport := range []uverbs.Transport{uverbs.SRD, uverbs.UD} {
		a, b := srdEnds(t, uverbs.QPConfig{Transport: transport})
		a.dest = a.destOf(b.qp.Endpoint(), uverbs.AHConfig{})
		// The first reply makes an address handle, by whose number the device then names the sender.
		for range 2 {
			b.postRecv(0, b.local(0, 100))
			a.postRecv(0, a.local(0, 100))
			a.do(work.Send{Inline: []byte("question")})
			got := b.receiveDatagram()
			equal(t, "the payload", string(got.Payload), "question")
			equal(t, "the sender", got.From, uverbs.Endpoint{GID: a.qp.Endpoint().GID, QPN: a.qp.Number()})
			expect.OK(t, b.qp.Reply(got, work.Send{Inline: []byte("answer")}))
			b.expect(0, work.OpSend)
			equal(t, "the reply", string(a.receiveDatagram().Payload), "answer")
		}
	}
}

func TestEFASenderOutlastsItsAddressHandle(t *testing.T) {
	a, b := srdEnds(t, scalable)
	a.dest = a.destOf(b.qp.Endpoint(), uverbs.AHConfig{})
	handle := must(b.pd.NewAH(a.qp.Endpoint(), uverbs.AHConfig{}))(t)
	b.postRecv(0, nil)
	a.do(work.Send{})
	expect.OK(t, handle.Close())
	b.destOf(uverbs.Endpoint{GID: netip.MustParseAddr("fe80::dead")}, uverbs.AHConfig{}) // it gets the same number
	equal(t, "the sender", b.receiveDatagram().From.GID, a.qp.Endpoint().GID)
}

func TestReplyOutlastsTheLimitOnHandlesInProcess(t *testing.T) {
	nodes := testbed.InProcessEFAs(t, 3, sim.EFA{})
	server := newEnd(t, nodes[0], scalable)
	for range must(server.Device.Attr())(t).MaxAHs - 1 {
		server.destOf(server.qp.Endpoint(), uverbs.AHConfig{})
	}
	for _, node := range nodes[1:] {
		client := newEnd(t, node, scalable)
		server.postRecv(0, nil)
		client.postRecv(1, nil)
		client.do(work.Send{Dest: client.destOf(server.qp.Endpoint(), uverbs.AHConfig{})})
		expect.OK(t, server.qp.Reply(server.receiveDatagram(), work.Send{}))
		server.expect(0, work.OpSend)
		client.expect(1, work.OpRecv)
	}
}

func TestSRDWaitMissesNoCompletion(t *testing.T) {
	onEverySRD(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		parking := func(node *testbed.Node) *end {
			return newEnd(t, node, uverbs.QPConfig{Transport: uverbs.SRD, SendCQ: must(node.Device.NewCQ(uverbs.CQConfig{Spin: -1}))(t)})
		}
		a, b := introduce(parking(nodeA), parking(nodeB))
		for range 10 + scaled(100) { // more events than a doorbell counts
			transfer(a, b, work.OpSend, 8)
		}
	})
}
