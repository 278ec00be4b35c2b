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

func TestEveryTransitionKeepsItsAttributes(t *testing.T) {
	onEveryKernelInterface(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		a, b := newEnd(t, nodeA, uverbs.QPConfig{}), newEnd(t, nodeB, uverbs.QPConfig{})
		equal(t, "the state of a new QP", a.state(), uverbs.StateInit)
		expect.OK(t, a.qp.Reset())
		equal(t, "the state", a.state(), uverbs.StateReset)
		expect.OK(t, a.qp.Init(uverbs.InitAttr{Deny: uverbs.RemoteRead}))

		// Sequence numbers wrap during the first message.
		psn, here, there := uint32(1<<24-2), a.qp.Endpoint(), b.qp.Endpoint()
		path := uverbs.Path{TrafficClass: 40, FlowLabel: 0x12345, HopLimit: 9}
		expect.OK(t, a.qp.ReadyToReceive(uverbs.ReceiveAttr{Remote: there, Path: path, MTU: 512, MaxReads: 4, RNRDelay: time.Millisecond}))
		equal(t, "the state", a.state(), uverbs.StateReadyToReceive)
		expect.OK(t, a.qp.ReadyToSend(uverbs.SendAttr{PSN: &psn, AckTimeout: time.Second, Retries: 3, RNRRetries: 5, MaxReads: 2}))

		got := must(a.qp.Query())(t)
		equal(t, "State", got.State, uverbs.StateReadyToSend)
		equal(t, "Deny", got.Deny&fullAccess, uverbs.RemoteRead)
		equal(t, "Source", got.Source.Addr, here.GID)
		equal(t, "Remote.QPN", got.Remote.QPN, there.QPN)
		equal(t, "Remote.PSN", got.Remote.PSN, there.PSN)
		equal(t, "MTU", got.MTU, 512)
		equal(t, "PSN", got.PSN, psn)
		equal(t, "RNRDelay", got.RNRDelay, 1280*time.Microsecond)
		equal(t, "AckTimeout", got.AckTimeout, 4096*time.Nanosecond<<18)
		equal(t, "Retries", got.Retries, 3)
		equal(t, "RNRRetries", got.RNRRetries, 5)
		equal(t, "MaxReadsIssued", got.MaxReadsIssued, 2)
		equal(t, "MaxReadsServed", got.MaxReadsServed, 4)
		if must(a.Device.Port(0))(t).Ethernet {
			equal(t, "Remote.GID", got.Remote.GID, there.GID)
			equal(t, "TrafficClass", got.Path.TrafficClass, path.TrafficClass)
			equal(t, "FlowLabel", got.Path.FlowLabel, path.FlowLabel)
		}

		here.PSN = psn
		expect.OK(t, b.qp.Connect(here, uverbs.ConnectConfig{MTU: 512, MaxReads: 4}))
		exchange(a, b, 5000)
		exchange(b, a, 5000)

		expect.OK(t, a.qp.Update(uverbs.UpdateAttr{Deny: new(uverbs.RemoteWrite), RNRDelay: 10 * time.Microsecond}))
		equal(t, "the updated RNRDelay", must(a.qp.Query())(t).RNRDelay, 10*time.Microsecond)
		transfer(b, a, work.OpRead, 100)
		_ = b.fail(b.writeTo(a), work.StatusRemoteInvalid, work.StatusRemoteAccess)

		expect.OK(t, a.qp.Fail())
		equal(t, "the state", a.state(), uverbs.StateError)
	})
}

func TestZeroConfigsAreSound(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	got := must(a.qp.Query())(t)
	endless := isSoftware(a.Node) && got.Retries == uverbs.RetryForever // an adapter takes it as 7
	if got.RNRDelay >= time.Millisecond || endless || got.AckTimeout <= 0 || got.RNRRetries != uverbs.RetryForever {
		t.Errorf("default settings %+v", got)
	}
	equal(t, "MTU", got.MTU, min(must(a.Device.Port(0))(t).MTU, must(b.Device.Port(0))(t).MTU))
	if must(a.Device.Port(0))(t).Ethernet {
		equal(t, "the GID's type", got.Source.Type, uverbs.GIDRoCEv2)
		equal(t, "the GID", got.Source.Addr, a.Addr.WithZone(""))
	}
}

func TestConnectToItself(t *testing.T) {
	e := newEnd(t, testbed.One(t), uverbs.QPConfig{}).loopback()
	exchange(e, e, 5000)
	testbed.Fill(e.buf[:100], 1)
	e.do(work.Send{Op: work.OpRead, Local: e.local(100, 200), Remote: e.remote(0, 100)})
	testbed.Check(t, e.buf[100:200], 1)
	_ = e.fail(work.Send{Op: work.OpRead, Local: e.local(0, 8), Remote: e.alloc(8, 0).Remote()}, work.StatusRemoteAccess, work.StatusFlushed)
	equal(t, "the state", e.state(), uverbs.StateError)
}

func TestEndpointsTravelAsText(t *testing.T) {
	a, b := newEnds(t, uverbs.QPConfig{})
	var fromA, fromB uverbs.Endpoint
	expect.OK(t, fromA.UnmarshalText(must(a.qp.Endpoint().MarshalText())(t)))
	expect.OK(t, fromB.UnmarshalBinary(must(b.qp.Endpoint().MarshalBinary())(t)))
	expect.OK(t, errors.Join(a.qp.Connect(fromB, uverbs.ConnectConfig{}), b.qp.Connect(fromA, uverbs.ConnectConfig{})))
	exchange(a, b, 100)
}

func TestWrongStateIsExplained(t *testing.T) {
	a, b := newEnds(t, uverbs.QPConfig{})
	expect.Error(t, failure(a.qp.PostSend(a.writeTo(b))), uverbs.ErrState, "not ready to send", "call Connect")
	expect.Error(t, a.qp.ReadyToSend(uverbs.SendAttr{}), uverbs.ErrState, `"init"`, "call ReadyToReceive")
	if a.Device.Features().Pause {
		expect.Error(t, a.qp.Pause(), uverbs.ErrState, "connect it first")
	}
	expect.Error(t, a.qp.Activate(), uverbs.ErrInvalid, "call Connect")
	for field, config := range map[string]uverbs.ConnectConfig{
		"MaxGbps": {Path: uverbs.Path{MaxGbps: -1}}, "MTU": {MTU: 1000}, "Retries": {Retries: 8}, "RNRDelay": {RNRDelay: time.Hour}, "AckTimeout": {AckTimeout: 100 * time.Hour},
		"MaxReads": {MaxReads: 1000}, "FlowLabel": {Path: uverbs.Path{FlowLabel: 1 << 20}}, "ServiceLevel": {Path: uverbs.Path{ServiceLevel: 16}},
	} {
		expect.Error(t, a.qp.Connect(b.qp.Endpoint(), config), uverbs.ErrInvalid, field)
	}
	connect(a, b, uverbs.ConnectConfig{})
	a.expectNothing()
	exchange(a, b, 100)
	expect.Error(t, a.qp.Connect(b.qp.Endpoint(), uverbs.ConnectConfig{}), uverbs.ErrState, "ready to send", "call Reset")
	expect.OK(t, a.qp.Reset())
	expect.Error(t, failure(a.qp.PostRecv(work.Recv{})), uverbs.ErrState, "call Init")
}

// pause pauses the queue pair and reports true, or checks that a device without the feature refuses.
func pause(t *testing.T, e *end) bool {
	t.Helper()
	err := e.qp.Pause()
	if !e.Device.Features().Pause {
		expect.Error(t, err, uverbs.ErrUnsupported, "Features.Pause")
		equal(t, "the state", e.state(), uverbs.StateReadyToSend)
		return false
	}
	expect.OK(t, err)
	return true
}

func TestPauseHoldsRequestsBack(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	events := a.Device.Events(a.ctx)
	if !pause(t, a) {
		exchange(a, b, 100)
		return
	}
	equal(t, "the event's QP", awaitEvent(t, events, uverbs.EventQPPaused).QP, a.qp)
	equal(t, "the state", a.state(), uverbs.StatePaused)

	a.post(work.Send{ID: 9, Op: work.OpWrite, Inline: testbed.Pattern(8, 1), Remote: b.remote(1000, 1008)})
	exchange(b, a, 100)
	untouched(t, "the target of a held write", b.buf[1000:1008])
	expect.OK(t, a.qp.Resume())
	a.expect(9, work.OpWrite)
	testbed.Check(t, b.buf[1000:1008], 1)
}

func TestResetWhileAPauseIsUnderWay(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	a.post(work.Send{}) // which cannot end, since the peer posts no receive
	transfer(b, a, work.OpRead, 100)
	if pause(t, a) && !testbed.Real() { // a real device may pause between two retries
		expect.Error(t, a.qp.Resume(), uverbs.ErrState, "EventQPPaused")
	}
	reconnect(a, b, uverbs.ConnectConfig{})
	exchange(a, b, 100)
}

func TestDrainReturnsEveryBuffer(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	unsignaled := a.writeTo(b)
	unsignaled.Flags = work.Unsignaled
	a.postRecv(1, a.local(100, 200))
	a.postRecv(2, a.local(200, 300))
	// The peer posts no receive, so the send stays, and the write behind it.
	a.post(work.Send{ID: 3}, work.Send{ID: 4, Op: work.OpWrite, Flags: work.Unsignaled})
	expect.OK(t, a.qp.Drain(a.ctx))

	var done [8]work.Completion
	flushed := map[uint64]bool{}
	for _, c := range done[:must(a.cq.Poll(done[:]))(t)] {
		flushed[c.ID] = c.Status == work.StatusFlushed && c.Op.IsRecv() == (c.ID <= 2)
	}
	if len(flushed) != 4 || !flushed[1] || !flushed[2] || !flushed[3] || !flushed[4] {
		t.Errorf("after Drain the CQ had %+v", done)
	}
	expect.Error(t, a.qp.Err(), uverbs.ErrState, "Drain")

	// Later requests of both kinds are flushed as well.
	_ = a.fail(work.Send{ID: 5}, work.StatusFlushed)
	a.postRecv(6, nil)
	_ = a.expectFailure(6, work.OpRecv, work.StatusFlushed)

	// An unsignalled request that succeeded has no completion to wait for.
	reconnect(a, b, uverbs.ConnectConfig{})
	b.postRecv(0, nil)
	a.post(unsignaled, work.Send{Flags: work.Unsignaled})
	b.expect(0, work.OpRecv)
	expect.OK(t, a.qp.Drain(a.ctx))
}

// A write that nobody posted would end the second connection, whose peer denies writes.
func TestResetSendsNothingOfTheOldConnection(t *testing.T) {
	a, b := newEnds(t, uverbs.QPConfig{})
	expect.OK(t, b.qp.Init(uverbs.InitAttr{Deny: uverbs.RemoteWrite}))
	connect(a, b, uverbs.ConnectConfig{RNRDelay: 600 * time.Millisecond})
	a.post(work.Send{}, work.Send{})
	transfer(b, a, work.OpRead, 100)
	reconnect(a, b, uverbs.ConnectConfig{})
	exchange(a, b, 100)
}

func TestResetAndReuse(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{SendDepth: 4, RecvDepth: 4})
	bystander := a.sibling(uverbs.QPConfig{SendCQ: a.cq}).loopback()
	for round := range 5 {
		// Left behind: a completion that is not polled, a stuck send and unused receives.
		b.postRecv(0, nil)
		a.post(work.Send{ID: 50}, work.Send{ID: 51})
		b.expect(0, work.OpRecv)
		for range round % 4 {
			a.postRecv(52, nil)
		}
		bystander.post(work.Send{ID: 53, Op: work.OpWrite})
		reconnect(a, b, uverbs.ConnectConfig{})
		bystander.expect(53, work.OpWrite)
		expect.OK(t, a.qp.Err())
		exchange(a, b, 100)
		exchange(b, a, 100)
	}
	a.expectNothing()
}

func TestTransitionsRaceWithPostAndWait(t *testing.T) {
	const depth = 4
	node := testbed.One(t)
	// The CQ just fits both queues, so that a completion too many would end it.
	cq := must(node.Device.NewCQ(uverbs.CQConfig{Size: 2 * depth, Spin: -1}))(t)
	e := newEnd(t, node, uverbs.QPConfig{SendCQ: cq, SendDepth: depth, RecvDepth: depth}).loopback()
	completed := make(chan struct{}, 1)
	waiter := inBackground(func() error {
		for done := make([]work.Completion, depth); ; {
			if _, err := cq.Wait(e.ctx, done); err != nil {
				return err
			}
			select {
			case completed <- struct{}{}:
			default:
			}
		}
	})
	poster := inBackground(func() error {
		for ; ; time.Sleep(100 * time.Microsecond) { // leaves the processors to the others
			for _, err := range []error{
				failure(e.qp.PostRecv(work.Recv{})),
				failure(e.qp.PostSend(work.Send{Op: work.OpWrite, Flags: work.Unsignaled}, work.Send{})),
			} {
				if err != nil && !errors.Is(err, uverbs.ErrQueueFull) && !errors.Is(err, uverbs.ErrState) && !errors.Is(err, uverbs.ErrUnsignaled) {
					return err
				}
			}
		}
	})
	for round := range scaled(30) {
		select {
		case <-completed:
		case <-e.ctx.Done():
			t.Fatalf("nothing completed in round %d", round)
		}
		expect.OK(t, cq.Resize(2*depth<<(round%3)))
		if round%2 == 0 {
			expect.OK(t, e.qp.Fail())
		}
		expect.OK(t, e.qp.Reset())
		e.loopback()
	}
	expect.OK(t, cq.Close())
	expect.Error(t, waiter(), uverbs.ErrClosed)
	expect.Error(t, poster(), uverbs.ErrClosed)
}

func TestPauseAfterALapOfTheRing(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{SendDepth: 2})
	for range 16 {
		exchange(a, b, 8)
	}
	if events := a.Device.Events(a.ctx); pause(t, a) {
		awaitEvent(t, events, uverbs.EventQPPaused)
		expect.OK(t, a.qp.Resume())
	}
	exchange(a, b, 8)
}
