package conformance

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// parking returns connected ends whose waits never spin.
func parking(t *testing.T, nodeA, nodeB *testbed.Node) (a, b *end) {
	t.Helper()
	newParking := func(node *testbed.Node) *end {
		return newEnd(t, node, uverbs.QPConfig{SendCQ: must(node.Device.NewCQ(uverbs.CQConfig{Spin: -1}))(t)})
	}
	return connect(newParking(nodeA), newParking(nodeB), uverbs.ConnectConfig{})
}

func parkingPair(t *testing.T) (a, b *end) {
	t.Helper()
	nodeA, nodeB := testbed.Pair(t)
	return parking(t, nodeA, nodeB)
}

// rally answers each message with one, rounds times. A lost wake-up stops it for good.
func (e *end) rally(rounds int, serve bool) error {
	var done [1]work.Completion
	for round := range rounds {
		if serve || round > 0 {
			if _, err := e.qp.PostSend(work.Send{Dest: e.dest}); err != nil {
				return err
			}
		}
		for done[0].Op = work.OpSend; done[0].Op == work.OpSend; {
			if _, err := e.cq.Wait(e.ctx, done[:]); err != nil || done[0].Err() != nil {
				return errors.Join(err, done[0].Err())
			}
		}
		if _, err := e.qp.PostRecv(work.Recv{}); err != nil {
			return err
		}
	}
	if serve {
		return nil
	}
	return failure(e.qp.PostSend(work.Send{Dest: e.dest}))
}

func startRally(a, b *end, rounds int) (result func() error) {
	a.postRecv(0, nil)
	b.postRecv(0, nil)
	server, returner := inBackground(func() error { return a.rally(rounds, true) }), inBackground(func() error { return b.rally(rounds, false) })
	return func() error { return errors.Join(server(), returner()) }
}

func TestWaitMissesNoCompletion(t *testing.T) {
	inAnyOrder(t)
	onEveryKernelInterface(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		a, b := parking(t, nodeA, nodeB)
		expect.OK(t, startRally(a, b, scaled(200))())
	})
}

func TestWaitersProgressWithFewProcessors(t *testing.T) {
	inAnyOrder(t)
	a, b := newEnds(t, uverbs.QPConfig{})
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, procs := range []int{1, 2} {
		runtime.GOMAXPROCS(procs)
		var results []func() error
		// Waiters that park, that spin briefly, and that spin for ever.
		for _, spin := range []time.Duration{-1, 0, time.Hour} {
			config := func(e *end) uverbs.QPConfig {
				return uverbs.QPConfig{SendCQ: must(e.Device.NewCQ(uverbs.CQConfig{Spin: spin}))(t)}
			}
			server, returner := connect(a.sibling(config(a)), b.sibling(config(b)), uverbs.ConnectConfig{})
			results = append(results, startRally(server, returner, scaled(20)))
		}
		for _, result := range results {
			expect.OK(t, result())
		}
	}
}

func TestManyWaitersShareACQ(t *testing.T) {
	inAnyOrder(t)
	const waiters = 16
	a, b := parkingPair(t)
	var (
		seen  [waiters]atomic.Int32
		group sync.WaitGroup
	)
	for id := range uint64(waiters) {
		b.postRecv(id, nil)
		group.Go(func() {
			var done [1]work.Completion
			if _, err := b.cq.Wait(b.ctx, done[:]); err != nil {
				t.Error(err)
			}
			seen[done[0].ID].Add(1)
		})
	}
	a.post(make([]work.Send, waiters)...)
	group.Wait()
	for id := range seen {
		equal(t, "deliveries of a completion", seen[id].Load(), 1)
	}
}

func TestCancelledWaitLosesNothing(t *testing.T) {
	a, b := parkingPair(t)
	b.postRecv(1, b.local(0, 8))
	ctx, cancel := context.WithTimeout(b.ctx, time.Millisecond)
	defer cancel()
	expect.Error(t, failure(b.cq.Wait(ctx, make([]work.Completion, 1))), context.DeadlineExceeded)
	a.do(work.Send{Inline: testbed.Pattern(8, 1)})
	b.expect(1, work.OpRecv)
	testbed.Check(t, b.buf[:8], 1)

	// After Drain the buffer is the program's again, whatever the peer sends.
	reconnect(a, b, impatient)
	b.postRecv(2, b.local(0, 8))
	expect.OK(t, b.qp.Drain(b.ctx))
	testbed.Fill(b.buf[:8], 2)
	_ = a.fail(work.Send{Inline: testbed.Pattern(8, 3)}, work.StatusRetryExceeded)
	testbed.Check(t, b.buf[:8], 2)
}

// A parkedContext tells when a wait is about to block on it.
type parkedContext struct {
	context.Context
	parked chan struct{}
}

func (c parkedContext) Done() <-chan struct{} {
	select {
	case c.parked <- struct{}{}:
	default:
	}
	return c.Context.Done()
}

func TestWaitSolicitedSleepsThroughOthers(t *testing.T) {
	a, b := parkingPair(t)
	b.postRecv(1, nil)
	b.postRecv(2, nil)
	var (
		ctx  = parkedContext{b.ctx, make(chan struct{}, 1)}
		done [4]work.Completion
		n    int
	)
	result := inBackground(func() (err error) {
		n, err = b.cq.WaitSolicited(ctx, done[:])
		return err
	})
	<-ctx.parked
	a.do(work.Send{})
	transfer(a, b, work.OpRead, 4096) // time enough for a false wake-up
	a.do(work.Send{Flags: work.Solicited})
	expect.OK(t, result())
	equal(t, "completions at the wake-up", n, 2)
}

func TestWaitAnyAcrossDevices(t *testing.T) {
	inAnyOrder(t)
	a, b := parkingPair(t)
	idle := must(a.Device.NewCQ(uverbs.CQConfig{}))(t)
	b.postRecv(1, nil)
	ctx, index := parkedContext{b.ctx, make(chan struct{}, 1)}, 0
	result := inBackground(func() (err error) {
		index, err = uverbs.WaitAny(ctx, idle, b.cq)
		return err
	})
	<-ctx.parked
	a.post(work.Send{ID: 2})
	expect.OK(t, result())
	equal(t, "the ready CQ", index, 1)
	equal(t, "the ready CQ", must(uverbs.WaitAny(a.ctx, a.cq, idle))(t), 0)

	turns := map[int]bool{}
	for range 4 {
		turns[must(uverbs.WaitAny(a.ctx, a.cq, b.cq))(t)] = true
	}
	equal(t, "ready CQs that got a turn", len(turns), 2)
	a.expect(2, work.OpSend)
	b.expect(1, work.OpRecv)

	expect.OK(t, idle.Close())
	index, err := uverbs.WaitAny(a.ctx, b.cq, idle)
	equal(t, "the closed CQ", index, 1)
	expect.Error(t, err, uverbs.ErrClosed)
}

func TestResizeKeepsCompletions(t *testing.T) {
	onEveryKernelInterface(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		small := must(nodeB.Device.NewCQ(uverbs.CQConfig{Size: 4}))(t)
		a, b := connect(newEnd(t, nodeA, uverbs.QPConfig{}), newEnd(t, nodeB, uverbs.QPConfig{SendCQ: small}), uverbs.ConnectConfig{})
		var sent, polled uint64
		for _, step := range []struct{ send, resize, poll int }{{3, 100, 1}, {60, 200, 62}, {2, 4, 1}, {1, 16, 2}} {
			for range step.send {
				b.postRecv(sent, nil)
				a.do(work.Send{})
				sent++
			}
			expect.OK(t, small.Resize(step.resize))
			if granted := small.Config().Size; granted < step.resize {
				t.Errorf("asked for %d entries, and got %d", step.resize, granted)
			}
			for range step.poll {
				b.expect(polled, work.OpRecv)
				polled++
			}
		}
		b.expectNothing()
	})
}

func TestOverrunFailsPollAndWait(t *testing.T) {
	node := testbed.One(t)
	e := newEnd(t, node, uverbs.QPConfig{SendCQ: must(node.Device.NewCQ(uverbs.CQConfig{Size: 4}))(t)}).loopback()
	first, second := e.Device.Events(e.ctx), e.Device.Events(e.ctx)
	e.post(slices.Repeat([]work.Send{{Op: work.OpWrite}}, 64)...)
	equal(t, "the first listener's CQ", awaitEvent(t, first, uverbs.EventCQError).CQ, e.cq)
	equal(t, "the second listener's CQ", awaitEvent(t, second, uverbs.EventCQError).CQ, e.cq)
	expect.Error(t, failure(e.cq.Poll(make([]work.Completion, 64))), uverbs.ErrOverrun, "lost", "Size")
	expect.Error(t, e.waiter()(), uverbs.ErrOverrun)

	other := e.sibling(uverbs.QPConfig{}).loopback()
	exchange(other, other, 100)
}

func TestTimestamps(t *testing.T) {
	node := testbed.One(t)
	cq, err := node.Device.NewCQ(uverbs.CQConfig{Timestamps: true})
	if !node.Device.Features().Timestamps {
		expect.Error(t, err, uverbs.ErrUnsupported, "Features.Timestamps")
		expect.Error(t, failure(node.Device.Time(1)), uverbs.ErrUnsupported)
		return
	}
	expect.OK(t, err)
	e := newEnd(t, node, uverbs.QPConfig{SendCQ: cq}).loopback()
	stamp := func() time.Time { return must(e.Device.Time(e.do(work.Send{Op: work.OpWrite}).Timestamp))(t) }
	if first, second := stamp(), stamp(); !second.After(first) {
		t.Errorf("a completion at %v came after one at %v", second, first)
	}
}

func TestPostAndPollAllocateNothing(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	full := a.sibling(uverbs.QPConfig{RecvDepth: 1})
	full.postRecv(0, nil)
	var failed error
	poll := func(cq *uverbs.CQ, count int) {
		var done [4]work.Completion
		for ; count > 0 && failed == nil && a.ctx.Err() == nil; runtime.Gosched() {
			n, err := cq.Poll(done[:])
			count, failed = count-n, errors.Join(err, done[0].Err())
		}
	}
	allocations := testing.AllocsPerRun(scaled(100), func() {
		var inline [8]byte
		_, recvErr := b.qp.PostRecv(work.Recv{Local: []work.SGE{b.mr.Slice(0, 8)}})
		_, sendErr := a.qp.PostSend(
			work.Send{Inline: inline[:]},
			work.Send{Op: work.OpWrite, Flags: work.Unsignaled, Local: []work.SGE{a.mr.Slice(0, 4), a.mr.Slice(8, 12)}, Remote: b.remote(8, 16)},
			work.Send{Op: work.OpRead, Local: []work.SGE{a.mr.Slice(16, 24)}, Remote: b.remote(16, 24)})
		if _, err := full.qp.PostRecv(work.Recv{}); !errors.Is(err, uverbs.ErrQueueFull) {
			t.Errorf("post to a full queue: %v", err)
		}
		failed = errors.Join(failed, recvErr, sendErr)
		poll(a.cq, 2)
		poll(b.cq, 1)
	})
	expect.OK(t, errors.Join(failed, a.ctx.Err()))
	equal(t, "allocations", allocations, 0)
}

func TestParkedWaitAllocatesNothing(t *testing.T) {
	inAnyOrder(t)
	a, b := parkingPair(t)
	var (
		parked                 = make(chan struct{}, 1)
		ctx    context.Context = parkedContext{b.ctx, parked}
		turn                   = make(chan struct{})
	)
	sender := inBackground(func() (err error) {
		var done [1]work.Completion
		for range turn {
			<-parked
			err = errors.Join(err, failure(a.qp.PostSend(work.Send{Dest: a.dest})), failure(a.cq.Wait(a.ctx, done[:])))
		}
		return err
	})
	allocations := testing.AllocsPerRun(50, func() {
		var done [1]work.Completion
		b.postRecv(0, nil)
		turn <- struct{}{}
		if _, err := b.cq.Wait(ctx, done[:]); err != nil {
			t.Fatal(err)
		}
		select {
		case <-parked: // a wait that was woken early has parked twice
		default:
		}
	})
	close(turn)
	expect.OK(t, sender())
	equal(t, "allocations", allocations, 0)
}

// The only order between the two goroutines is the one through the device, which
// the race detector must know of.
func TestHandoverIsNoRace(t *testing.T) {
	const messages = 32
	a, b := connected(t, uverbs.QPConfig{})
	var notes [messages]uint64
	for id := range messages {
		b.postRecv(uint64(id), b.local(id*8, id*8+8))
	}
	poster := inBackground(func() (err error) {
		for id := range messages {
			notes[id] = uint64(id) + 1
			testbed.Fill(a.buf[id*8:][:8], notes[id])
			err = errors.Join(err, failure(a.qp.PostSend(work.Send{ID: uint64(id), Local: a.local(id*8, id*8+8)})))
		}
		return err
	})
	for id := range messages {
		b.expect(uint64(id), work.OpRecv)
		testbed.Check(t, b.buf[id*8:][:8], notes[id])
		a.expect(uint64(id), work.OpSend)
		clear(a.buf[id*8:][:8])
	}
	expect.OK(t, poster())
}

// The peer's message is repeated until the connection is there, so only the device orders the two accesses to greeting.
func TestSettingUpAheadOfConnectIsNoRace(t *testing.T) {
	a, b := newEnds(t, uverbs.QPConfig{})
	b.postRecv(1, b.local(0, 8))
	a.connectTo(b, uverbs.ConnectConfig{AckTimeout: time.Second})
	a.post(work.Send{Op: work.OpSend, Local: a.local(0, 8)})
	var greeting string
	received := inBackground(func() error {
		for done := make([]work.Completion, 1); b.ctx.Err() == nil; runtime.Gosched() {
			if n, err := b.cq.Poll(done); n > 0 || err != nil {
				equal(t, "the greeting", greeting, "hello")
				return cmp.Or(err, done[0].Err())
			}
		}
		return b.ctx.Err()
	})

	greeting = "hello"
	b.connectTo(a, uverbs.ConnectConfig{})
	expect.OK(t, received())
}

func TestWatchingAWordIsNoRace(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	flag := wordAt(b.buf)
	poster := inBackground(func() error {
		return failure(a.qp.PostSend(
			work.Send{Op: work.OpWrite, Inline: make([]byte, 8), Remote: b.remote(0, 8)},
			work.Send{Op: work.OpFetchAdd, Add: 7, Local: a.local(0, 8), Remote: b.remote(0, 8)}))
	})
	testbed.Await(t, "the add", func() bool { return flag.Load() == 7 })
	expect.OK(t, poster())
}

func wordAt(b []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&b[0])) }
