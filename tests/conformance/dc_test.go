package conformance

import (
	"errors"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const dcKey = 0x0102030405060708

var initiating = uverbs.QPConfig{Transport: uverbs.DCI}

func newTarget(t *testing.T, node *testbed.Node, config uverbs.TargetConfig) *end {
	t.Helper()
	e := newEnd(t, node, initiating)
	return e.sibling(uverbs.QPConfig{Transport: uverbs.DCT, SRQ: must(e.pd.NewSRQ(uverbs.SRQConfig{}))(t), Target: config})
}

// dcDestOf uses only what the token of S3 over RDMA carries, and the key.
func (e *end) dcDestOf(target *end, key uint64) work.Dest {
	e.t.Helper()
	there := target.qp.Endpoint()
	return must(e.pd.NewAH(uverbs.Endpoint{GID: there.GID, LID: there.LID}, uverbs.AHConfig{}))(e.t).DCDest(there.QPN, key)
}

func dcEnds(t *testing.T) (initiator, target *end) {
	t.Helper()
	nodes := testbed.Offering(t, uverbs.DCI, 2)
	initiator, target = newEnd(t, nodes[0], initiating), newTarget(t, nodes[1], uverbs.TargetConfig{Key: dcKey})
	initiator.dest = initiator.dcDestOf(target, dcKey)
	return initiator, target
}

func TestDCIsRefusedWhereItIsNotSupported(t *testing.T) {
	node := testbed.One(t)
	equal(t, "the support of targets", node.Device.Supports(uverbs.DCT), node.Device.Supports(uverbs.DCI))
	newEnd(t, node, initiating)
}

func TestDCOperations(t *testing.T) {
	a, b := dcEnds(t)
	for _, op := range []work.Op{work.OpSend, work.OpSendImm, work.OpWrite, work.OpWriteImm, work.OpRead} {
		for _, size := range sizes {
			transfer(a, b, op, size)
		}
	}
	if a.Device.Supports(uverbs.DCI, work.OpFetchAdd) {
		atomics(a, b)
	}
	a.do(work.Send{Op: work.OpWrite, Inline: testbed.Pattern(64, 1), Remote: b.remote(0, 64)})
	a.do(work.Send{Op: work.OpWrite, Local: []work.SGE{a.mr.Slice(0, 1), a.mr.Slice(9, 9), a.mr.Slice(1, 8)}, Remote: b.remote(64, 72)})
	testbed.Check(t, b.buf[:64], 1)
	equal(t, "the gathered word", word(b.buf[64:]), word(a.buf))
	a.expectNothing()
	b.expectNothing()
}

// Each batch goes round the targets, one of which is on the initiator's own device, and laps its ring.
func TestOneInitiatorReachesManyTargets(t *testing.T) {
	const count, rounds = 5, 30
	nodes := testbed.Offering(t, uverbs.DCI, 3)
	a := newEnd(t, nodes[0], uverbs.QPConfig{Transport: uverbs.DCI, SendDepth: 2 * count})
	targets, dests := make([]*end, count), make([]work.Dest, count)
	for i := range targets {
		targets[i] = newTarget(t, nodes[i%len(nodes)], uverbs.TargetConfig{Key: uint64(i) << 40})
		dests[i] = a.dcDestOf(targets[i], uint64(i)<<40)
	}
	for round := range rounds {
		var reqs []work.Send
		for i, target := range targets {
			remote := target.remote(0, 50)
			reqs = append(reqs,
				work.Send{Op: work.OpWrite, Flags: work.Unsignaled, Inline: testbed.Pattern(50, uint64(round*count+i)), Remote: remote, Dest: dests[i]},
				work.Send{Op: work.OpRead, Flags: work.Unsignaled, Local: a.local(i*50, i*50+50), Remote: remote, Dest: dests[i]})
		}
		reqs[len(reqs)-1].Flags = 0
		a.post(reqs...)
		a.expect(0, work.OpRead)
		for i, target := range targets {
			testbed.Check(t, target.buf[:50], uint64(round*count+i))
			testbed.Check(t, a.buf[i*50:][:50], uint64(round*count+i))
		}
	}
}

func TestFailedInitiatorRecoversAndCostsTheTargetNothing(t *testing.T) {
	a, b := dcEnds(t)
	settings := uverbs.ConnectConfig{AckTimeout: 10 * time.Millisecond, Retries: 1, RNRRetries: 1, MaxReads: 4}
	expect.OK(t, errors.Join(a.qp.Reset(), a.qp.ActivateWith(settings)))
	before := must(a.qp.Query())(t)
	bystander := a.sibling(initiating)
	gone, denying := newTarget(t, b.Node, uverbs.TargetConfig{Key: dcKey}), newTarget(t, b.Node, uverbs.TargetConfig{Key: dcKey, Deny: uverbs.RemoteWrite})
	toGone := a.dcDestOf(gone, dcKey)
	expect.OK(t, gone.qp.Close())
	testbed.Fill(a.buf[:8], 1)

	write := func(dest work.Dest, remote work.Remote) work.Send {
		return work.Send{ID: 1, Op: work.OpWrite, Local: a.local(0, 8), Remote: remote, Dest: dest}
	}
	for name, test := range map[string]struct {
		req      work.Send
		statuses []work.Status
	}{
		"low half of the key":  {write(a.dcDestOf(b, dcKey^1), b.remote(0, 8)), []work.Status{work.StatusRemoteAccess, work.StatusRemoteOperation, work.StatusRetryExceeded}},
		"high half of the key": {write(a.dcDestOf(b, dcKey^1<<63), b.remote(0, 8)), []work.Status{work.StatusRemoteAccess, work.StatusRemoteOperation, work.StatusRetryExceeded}},
		"remote key":           {write(a.dest, b.alloc(8, 0).Remote()), []work.Status{work.StatusRemoteAccess}},
		"denied right":         {write(a.dcDestOf(denying, dcKey), denying.remote(0, 8)), []work.Status{work.StatusRemoteInvalid, work.StatusRemoteAccess}},
		"closed target":        {write(toGone, gone.remote(0, 8)), []work.Status{work.StatusRetryExceeded}},
		"no receive":           {work.Send{ID: 1}, []work.Status{work.StatusRNRRetryExceeded}},
	} {
		t.Log(name)
		later := write(a.dest, b.remote(0, 8))
		later.ID = 2
		a.post(test.req, later)
		cause := a.expectFailure(1, test.req.Op, test.statuses...)
		expect.Error(t, a.qp.Err(), errors.Unwrap(cause))
		bystander.do(work.Send{Op: work.OpWrite, Local: a.local(0, 8), Remote: b.remote(8, 16)})

		expect.OK(t, a.qp.Recover(a.ctx))
		_ = a.expectFailure(2, work.OpWrite, work.StatusFlushed)
		expect.OK(t, errors.Join(a.qp.Err(), b.qp.Err()))
		a.do(write(a.dest, b.remote(16, 24)))
		for _, target := range []*end{b, gone, denying} {
			untouched(t, "a target's memory", target.buf[:8])
		}
	}
	after := must(a.qp.Query())(t)
	after.PSN = before.PSN
	if after != before || after.Retries != 1 || after.RNRRetries != 1 || after.MaxReadsIssued != 4 || after.AckTimeout < settings.AckTimeout || after.AckTimeout > 2*settings.AckTimeout {
		t.Errorf("activated with %+v, it had %+v, and has %+v", settings, before, after)
	}
}

func TestDCMistakesAreExplained(t *testing.T) {
	a, b := dcEnds(t)
	expect.Error(t, failure(a.qp.PostSend(a.writeTo(b))), uverbs.ErrInvalid, "needs a Dest")
	expect.Error(t, failure(a.qp.PostRecv(work.Recv{})), uverbs.ErrInvalid, "receives nothing")
	expect.Error(t, failure(b.qp.PostSend(work.Send{})), uverbs.ErrInvalid, "sends nothing")
	expect.Error(t, failure(b.pd.NewQP(uverbs.QPConfig{Transport: uverbs.DCT, SendCQ: b.cq})), uverbs.ErrInvalid, "needs an SRQ")
	expect.Error(t, failure(b.pd.NewQP(uverbs.QPConfig{SendCQ: b.cq, Target: uverbs.TargetConfig{Key: 1}})), uverbs.ErrInvalid, "only for a DCT")
	expect.Error(t, failure(b.pd.NewQP(uverbs.QPConfig{Transport: uverbs.DCT, SendCQ: b.cq, SRQ: b.qp.Config().SRQ, Target: uverbs.TargetConfig{MTU: 100}})), uverbs.ErrInvalid, "MTU")
	for _, err := range []error{b.qp.Fail(), b.qp.Reset(), b.qp.Activate(), b.qp.Drain(b.ctx), b.qp.Recover(b.ctx), b.qp.Update(uverbs.UpdateAttr{})} {
		expect.Error(t, err, uverbs.ErrUnsupported, "until it is closed")
	}
	expect.Error(t, must(a.pd.NewQP(uverbs.QPConfig{Transport: uverbs.DCI, SendCQ: a.cq}))(t).Recover(a.ctx), uverbs.ErrState, "Activate")
	expect.Error(t, a.sibling(uverbs.QPConfig{}).qp.Recover(a.ctx), uverbs.ErrInvalid, "both sides")
	transfer(a, b, work.OpSend, 8)

	attr := must(newTarget(t, b.Node, uverbs.TargetConfig{Deny: uverbs.RemoteRead, MTU: 512, RNRDelay: 120 * time.Microsecond}).qp.Query())(t)
	if attr.State != uverbs.StateReadyToReceive || attr.Deny != uverbs.RemoteRead || attr.MTU != 512 || attr.RNRDelay != 120*time.Microsecond {
		t.Errorf("the target has %+v", attr)
	}
}

func TestSharedBuffersOutliveATarget(t *testing.T) {
	a, b := dcEnds(t)
	b.postRecv(1, b.local(0, 8))
	b.postRecv(2, b.local(8, 16))
	a.do(work.Send{Inline: []byte("first")})
	expect.OK(t, b.qp.Close())
	b.expect(1, work.OpRecv)

	next := b.sibling(b.qp.Config())
	a.do(work.Send{Inline: []byte("second"), Dest: a.dcDestOf(next, dcKey)})
	next.expect(2, work.OpRecv)
	equal(t, "what arrived", string(b.buf[:5])+string(b.buf[8:14]), "firstsecond")
}
