package sendq

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func ExampleLength() {
	fmt.Println(Length(&work.Send{Local: []work.SGE{{Len: 100}, {Len: 28}}}), IsMessage(work.OpWriteImm))
	// Output: 128 true
}

// A rig is a queue whose queue pair is connected to itself. A message stays pending until receive is called.
type rig struct {
	Queue
	poller   *reactor.Poller
	region   *uverbs.MR
	received []uint32 // the immediates; the poller's turn guards it
}

func newRig(t *testing.T, depth int) *rig {
	device := testbed.InProcess(t, 1)[0].Device
	pd, err := device.NewPD()
	expect.OK(t, err)
	pollers, err := reactor.New(device, reactor.Config{})
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, errors.Join(pollers.Close(), pd.Close())) })
	r := &rig{poller: pollers.NextPoller()}
	r.region, err = pd.Alloc(8, uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RemoteAtomic)
	expect.OK(t, err)
	const receives = 1024
	attachment, err := r.poller.Reserve(depth + receives)
	expect.OK(t, err)
	qp, err := pd.NewQP(uverbs.QPConfig{SendCQ: attachment.CQ(), SendDepth: depth, RecvDepth: receives})
	expect.OK(t, err)
	expect.OK(t, errors.Join(qp.Connect(qp.Endpoint(), uverbs.ConnectConfig{}), attachment.Attach(qp.Number(), rigSink{r}),
		r.Init(qp, depth, reactor.NewSet(r.poller), func(err error) { t.Error(err) })))
	return r
}

type rigSink struct{ *rig }

func (s rigSink) Complete(completions []work.Completion) {
	for _, wc := range completions {
		switch {
		case wc.Op.IsRecv():
			s.received = append(s.received, wc.Imm)
		case wc.Status == work.StatusSuccess:
			s.Succeeded(wc.ID)
		default:
			s.Failed(wc.ID)
		}
	}
}

func (rigSink) Fail(error) {}

func (rigSink) Tick() int { return 1 }

func (r *rig) receive(t *testing.T, count int) {
	_, err := r.qp.PostRecv(make([]work.Recv, count)...)
	expect.OK(t, err)
}

func (r *rig) wantReceived(t *testing.T, want ...uint32) {
	t.Helper()
	r.poller.Flush()
	r.poller.Exclusively(func() {
		if !slices.Equal(r.received, want) {
			t.Errorf("messages %v have arrived, want %v", r.received, want)
		}
	})
}

func (r *rig) do(t *testing.T, request work.Send) {
	if _, err := r.Do(testbed.Context(t), &request, 0); err != nil {
		t.Error(err)
	}
}

var write = work.Send{Op: work.OpWrite}

func message(imm uint32) work.Send { return work.Send{Op: work.OpSendImm, Imm: imm} }

func TestWaitingRequestsShareADoorbell(t *testing.T) {
	const callers = 40
	r := newRig(t, 64)
	r.ringing = true // while one goroutine is at the doorbell, the others only stage
	var group sync.WaitGroup
	for range callers {
		group.Go(func() { r.do(t, write) })
	}
	testbed.Await(t, "all requests to be staged", func() bool { return r.Status().Staged == callers })
	r.mu.Lock()
	signaled := len(slices.DeleteFunc(slices.Clone(r.next), func(s work.Send) bool { return s.Flags&work.Unsignaled != 0 }))
	r.ringing = false
	r.ring()
	r.mu.Unlock()
	group.Wait()
	if r.doorbells != 1 || signaled != 2 {
		t.Fatalf("%d requests took %d doorbells and %d completions, want 1 and 2", callers, r.doorbells, signaled)
	}
}

func TestFullQueueRingsForCallersThatHaveYielded(t *testing.T) {
	r := newRig(t, 4)
	for r.Status().HasRoom {
		expect.OK(t, r.Submit(new(write), nil, 0, More))
	}
	r.callers.Add(crowdSize)
	r.do(t, write)
}

func TestCallerThatLooksLateGetsItsOwnOutcome(t *testing.T) {
	r, ctx := newRig(t, 8), testbed.Context(t)
	first, err := r.Post(ctx, new(write), 0)
	expect.OK(t, err)
	second, err := r.Post(ctx, new(message(0)), 0)
	expect.OK(t, err)
	r.poller.Flush()
	r.poller.Exclusively(func() { r.End(io.ErrClosedPipe) })
	_, err = r.Wait(ctx, first)
	expect.OK(t, err)
	_, err = r.Wait(ctx, second)
	expect.Error(t, err, io.ErrClosedPipe)
}

func TestCallDoesNotWaitForALaterCallsMessage(t *testing.T) {
	r := newRig(t, 8)
	r.mu.Lock()
	r.stage(new(write), 0, 0) // as by a caller that has yielded
	r.mu.Unlock()
	expect.OK(t, r.Start(new(Op), []work.Send{write, message(0)}))
	_, err := r.Wait(testbed.Context(t), Await(1))
	expect.OK(t, err)
}

func TestCrowdStopsYieldingWhileEveryPIsBusy(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	r := newRig(t, 8)
	r.callers.Add(crowdSize)
	joinsBatch := func() bool {
		before := r.doorbells
		r.do(t, write)
		return r.doorbells != before
	}
	var over atomic.Bool
	defer over.Store(true)
	go func() {
		for !over.Load() { // to keep the P busy
		}
	}()
	testbed.Await(t, "a write that does not yield", func() bool { return !joinsBatch() })
	over.Store(true)
	testbed.Await(t, "a write that yields again", func() bool {
		r.Tick()
		return joinsBatch()
	})
}

func TestAtomicsWaitForEarlierWritesOnRxe(t *testing.T) {
	r := newRig(t, 8)
	r.holdsAtomics = true
	request := func(op work.Op) work.Send {
		return work.Send{Op: op, Add: 1, Local: []work.SGE{r.region.Slice(0, 8)}, Remote: r.region.Remote()}
	}
	read, put, add := request(work.OpRead), request(work.OpWrite), request(work.OpFetchAdd)
	for _, batch := range []struct {
		requests []work.Send
		held     int
	}{
		{[]work.Send{read, add, add, put}, 0},
		{[]work.Send{put, add, add}, 2},
		{[]work.Send{put, read, add, put, add}, 3},
	} {
		var op Op
		r.poller.Exclusively(func() {
			if err := r.Start(&op, batch.requests); err != nil || len(r.next) != batch.held {
				t.Errorf("%d of %d requests are held back (%v), want %d", len(r.next), len(batch.requests), err, batch.held)
			}
		})
		if batch.held > 0 {
			testbed.Await(t, "the held requests to go with no caller polling", func() bool {
				r.mu.Lock()
				defer r.mu.Unlock()
				return len(r.next) == 0
			})
		}
		expect.OK(t, op.Wait(testbed.Context(t)))
	}
}

func TestEmptyWritesWaitForEarlierReads(t *testing.T) {
	r := newRig(t, 8)
	r.receive(t, 3)
	read := work.Send{Op: work.OpRead, Local: []work.SGE{r.region.Slice(0, 8)}, Remote: r.region.Remote()}
	empty := func(imm uint32) work.Send { return work.Send{Op: work.OpWriteImm, Imm: imm} }
	var op Op
	r.poller.Exclusively(func() { // so that no read is seen to complete
		if err := r.Start(&op, []work.Send{read, empty(0), message(1), read, empty(2)}); err != nil || len(r.next) != 4 {
			t.Errorf("%d requests are held back (%v), want all 4 behind the first read", len(r.next), err)
		}
	})
	expect.OK(t, op.Wait(testbed.Context(t)))
	r.wantReceived(t, 0, 1, 2)
}

func TestOnlyMessagesWaitForCredits(t *testing.T) {
	r := newRig(t, 4)
	r.Agree(Terms{Window: 2})
	r.receive(t, 8)
	var op Op
	expect.OK(t, r.Start(&op, []work.Send{message(0), message(1), message(2), write, message(3)}))
	r.do(t, write)
	r.wantReceived(t, 0, 1)
	if messages := r.Unacknowledged(); r.waiting != 3 || messages != 2 {
		t.Errorf("%d requests wait, of which %d are messages; want 3 and 2", r.waiting, messages)
	}
	r.poller.Exclusively(func() {
		if r.AddCredits(3) || !r.AddCredits(2) {
			t.Error("the peer can return only the 2 credits that were spent")
		}
	})
	expect.OK(t, op.Wait(testbed.Context(t)))
	r.wantReceived(t, 0, 1, 2, 3)
}

func TestWithdrawnRequestIsNeverPostedAndKeepsItsCredit(t *testing.T) {
	r, ctx := newRig(t, 2), testbed.Context(t)
	r.Agree(Terms{Window: 2})
	expect.OK(t, r.Submit(new(message(0)), nil, 0, 0))
	pending, err := r.Post(ctx, new(message(1)), 0)
	expect.OK(t, err)
	if last, whole := r.Withdraw(pending); last != 0 || whole || r.Credits() != 1 {
		t.Errorf("it got the ticket %d (whole: %t), and %d credits are left", last, whole, r.Credits())
	}
	r.receive(t, 2)
	r.do(t, message(2))
	r.wantReceived(t, 0, 2)
}

func TestBacklogIsBounded(t *testing.T) {
	r := newRig(t, 2)
	expect.OK(t, r.Start(new(Op), make([]work.Send, MaxBacklog+1)))
	expect.Error(t, r.Start(new(Op), []work.Send{write}), uverbs.ErrQueueFull, "65536 requests")
	r.poller.Exclusively(func() { r.End(io.ErrClosedPipe) })
}
