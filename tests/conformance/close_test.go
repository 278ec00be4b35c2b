package conformance

import (
	"context"
	"errors"
	"io"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func permutations(n int) (all [][]int) {
	if n == 0 {
		return [][]int{nil}
	}
	for _, shorter := range permutations(n - 1) {
		for at := range n {
			all = append(all, slices.Insert(slices.Clone(shorter), at, n-1))
		}
	}
	return all
}

func TestCloseInEveryOrderTwice(t *testing.T) {
	inAnyOrder(t)
	node := testbed.One(t)
	newEnd(t, node, uverbs.QPConfig{}) // drivers make objects of their own at first use
	before, _ := node.Objects(t)
	for _, order := range permutations(4) {
		e := newEnd(t, node, uverbs.QPConfig{SendDepth: 1, RecvDepth: 1})
		e.postRecv(0, e.local(0, 8))
		objects := []io.Closer{e.pd, e.cq, e.mr, e.qp}
		for _, i := range slices.Concat(order, order) {
			if err := objects[i].Close(); err != nil {
				t.Errorf("order %v: %v", order, err)
			}
		}
	}
	after, _ := node.Objects(t)
	equal(t, "the number of objects", after, before)
}

func TestClosingTheDeviceClosesEverything(t *testing.T) {
	onEveryKernelInterface(t, func(t *testing.T, node, _ *testbed.Node) {
		e := newEnd(t, node, uverbs.QPConfig{}).loopback()
		srq := must(e.pd.NewSRQ(uverbs.SRQConfig{}))(t)
		e.sibling(uverbs.QPConfig{Transport: uverbs.UD, SRQ: srq})
		must(e.pd.NewAH(e.qp.Endpoint(), uverbs.AHConfig{}))(t)
		events := e.Device.Events(e.ctx)
		expect.OK(t, e.Device.Close())

		for range events { // must end
		}
		expect.OK(t, e.ctx.Err())
		for _, err := range []error{
			failure(e.Device.NewPD()), failure(e.Device.NewCQ(uverbs.CQConfig{})), failure(e.Device.Port(0)), failure(e.Device.GIDs(0)),
			failure(e.pd.Alloc(8, 0)), failure(e.pd.NewQP(uverbs.QPConfig{SendCQ: e.cq})), e.mr.Reregister(nil, 0),
			failure(e.cq.Poll(nil)), e.waiter()(), e.cq.Resize(8), failure(srq.PostRecv(work.Recv{})), srq.SetLimit(1),
			failure(e.qp.PostSend(work.Send{})), failure(e.qp.PostRecv(work.Recv{})), failure(e.qp.Query()), e.qp.Reset(), e.qp.Drain(e.ctx),
		} {
			expect.Error(t, err, uverbs.ErrClosed)
		}
		testbed.Fill(e.mr.Bytes(), 1)
		testbed.Check(t, e.buf, 1)
	})
}

func TestCloseWakesWaitersAndIgnoresUnreadEvents(t *testing.T) {
	inAnyOrder(t)
	a, b := parkingPair(t)
	// A wait that gives up leaves the CQ armed, so that the next completion raises an event for nobody.
	cancelled, cancel := context.WithCancel(a.ctx)
	cancel()
	expect.Error(t, failure(a.cq.Wait(cancelled, make([]work.Completion, 1))), context.Canceled)
	a.needs(work.OpWrite)
	a.post(a.writeTo(b))
	expect.OK(t, a.cq.Close())

	ctx := parkedContext{b.ctx, make(chan struct{}, 1)}
	result := inBackground(func() error { return failure(b.cq.Wait(ctx, make([]work.Completion, 1))) })
	<-ctx.parked
	expect.OK(t, b.cq.Close())
	expect.Error(t, result(), uverbs.ErrClosed)
}

func TestClosedQPLeavesNoCompletions(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	survivor := b.sibling(uverbs.QPConfig{SendCQ: b.cq}).loopback()
	b.postRecv(1, nil)
	a.do(work.Send{})
	survivor.post(work.Send{ID: 2, Op: work.OpWrite})
	expect.OK(t, b.qp.Close())
	survivor.expect(2, work.OpWrite)
	survivor.expectNothing()
}

func TestSuccessorOfAClosedQPGetsItsOwnCompletions(t *testing.T) {
	e := newEnd(t, testbed.One(t), uverbs.QPConfig{})
	for id := range uint64(3) {
		e.loopback().post(work.Send{ID: id, Op: work.OpWrite})
		e.expect(id, work.OpWrite)
		expect.OK(t, e.qp.Close())
		e = e.sibling(uverbs.QPConfig{SendCQ: e.cq})
	}
}

func TestCloseRacesWithPostPollAndWait(t *testing.T) { raceWithClose(t, false) }

func TestCloseRacesWithSingleGoroutines(t *testing.T) { raceWithClose(t, true) }

func raceWithClose(t *testing.T, single bool) {
	inAnyOrder(t)
	for round := range max(scaled(12), 4) {
		node := testbed.One(t)
		e := newEnd(t, node, uverbs.QPConfig{SendDepth: 8, RecvDepth: 8})
		if single {
			cq := must(e.Device.NewCQ(uverbs.CQConfig{SingleGoroutine: true}))(t)
			e = e.sibling(uverbs.QPConfig{SendCQ: cq, SendDepth: 8, RecvDepth: 8, SingleGoroutine: true})
		}
		e.loopback()
		uses := []func([]work.Completion) error{
			func([]work.Completion) error {
				return failure(e.qp.PostSend(work.Send{Local: e.local(0, 8), Dest: e.dest}))
			},
			func([]work.Completion) error { return failure(e.qp.PostRecv(work.Recv{Local: e.local(8, 16)})) },
			func(dst []work.Completion) error { return failure(e.cq.Poll(dst)) },
			func(dst []work.Completion) error { return failure(e.cq.Wait(e.ctx, dst)) },
		}
		if single { // only one may poll
			uses = slices.Delete(uses, 2+round/2%2, 3+round/2%2)
		}
		var users, started sync.WaitGroup
		for _, use := range uses {
			started.Add(1)
			users.Go(func() {
				dst := make([]work.Completion, 4)
				err := use(dst)
				for started.Done(); err == nil || errors.Is(err, uverbs.ErrQueueFull); runtime.Gosched() {
					err = use(dst)
				}
				expect.Error(t, err, uverbs.ErrClosed)
			})
		}
		started.Wait()
		first := inBackground([]io.Closer{e.qp, e.cq, e.pd, e.mr}[round%4].Close)
		expect.OK(t, errors.Join(e.Device.Close(), first()))
		users.Wait()
	}
}

func TestDroppedRegionStaysValid(t *testing.T) {
	inAnyOrder(t)
	const size = 32 << 10
	a, b := connected(t, uverbs.QPConfig{})
	a.needs(work.OpWrite)
	dropped := must(b.pd.Register(make([]byte, size), rightsOf(b.Node)))(t).Remote()
	runtime.GC()
	runtime.GC()
	// Had the collector freed the region, these would take its place.
	successors := make([][]byte, 16)
	for i := range successors {
		successors[i] = make([]byte, size)
	}
	testbed.Fill(a.buf[:size], 1)
	a.do(work.Send{Op: work.OpWrite, Local: a.local(0, size), Remote: dropped})
	a.do(work.Send{Op: work.OpRead, Local: a.local(size, 2*size), Remote: dropped})
	testbed.Check(t, a.buf[size:], 1)
	for _, successor := range successors {
		untouched(t, "a later allocation", successor)
	}
}
