package engine

import (
	"context"
	"errors"
	"io"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestWriteInACrowd(t *testing.T) {
	c, peer := joined(t, Config{}, Config{})
	ctx := testbed.Context(t)
	source, err := c.domain.pd.Alloc(2*MaxInline, 0)
	expect.OK(t, err)
	target, err := peer.domain.pd.Alloc(2*MaxInline, uverbs.RemoteWrite)
	expect.OK(t, err)
	c.callers.Add(crowd)

	for i, size := range []int{8, MaxInline, 1, 0, 40, MaxInline + 1} {
		// Both of the batches that take turns have held a request with an SGE.
		for range 2 {
			expect.OK(t, c.Write(ctx, target.Remote(), source.Bytes()))
		}
		expect.OK(t, c.Write(ctx, target.Remote(), testbed.Pattern(size, uint64(i))))
		if testbed.Check(t, target.Bytes()[:size], uint64(i)); target.Bytes()[size] != 0 {
			t.Errorf("a write of %d bytes wrote more", size)
		}
	}

	ended, cancel := context.WithCancel(ctx)
	cancel()
	if err := c.Write(ended, target.Remote(), nil); !errors.Is(err, context.Canceled) {
		t.Errorf("with an ended context: %v", err)
	}
	if err := c.Write(ctx, target.Remote().Slice(0, 7), make([]byte, 8)); !errors.Is(err, uverbs.ErrInvalid) {
		t.Errorf("beyond the remote range: %v", err)
	}
	expect.OK(t, c.Write(ctx, target.Remote(), nil))

	stranger := target.Remote()
	stranger.Key++
	if err := c.Write(ctx, stranger, make([]byte, 8)); err == nil || !errors.Is(err, c.Err()) {
		t.Errorf("with a bad key: got %v, want the connection's error", err)
	}
	if left := c.callers.Load() - crowd; left != 0 {
		t.Errorf("%d calls are still counted", left)
	}
}

func TestFullQueueRingsForCallersThatHaveYielded(t *testing.T) {
	c, _ := joined(t, Config{SendDepth: 4, KeepAlive: -1}, Config{})
	c.mu.Lock()
	for c.hasRoom() {
		c.stage(&work.Send{Op: work.OpWrite}, slot{}, true)
	}
	c.mu.Unlock()
	c.callers.Add(crowd)
	expect.OK(t, c.Write(testbed.Context(t), work.Remote{}, nil))
}

func TestCallerThatLooksLateGetsItsOwnOutcome(t *testing.T) {
	// The peer posts no receive, so a message stays pending.
	c, _ := joined(t, Config{}, Config{DirectRecv: true})
	ctx := testbed.Context(t)
	write, err := c.begin(ctx, &work.Send{Op: work.OpWrite}, false)
	expect.OK(t, err)
	send, err := c.begin(ctx, &work.Send{Op: work.OpSend}, false)
	expect.OK(t, err)
	testbed.Await(t, "the write", func() bool { c.domain.Poll(); return c.hasSucceeded(write) })
	c.Fail(io.ErrClosedPipe)
	<-c.Done()
	expect.OK(t, c.awaitSend(ctx, write))
	if err := c.finishSend(ctx, send); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("the pending send ended with %v", err)
	}
}

// A spinning waiter yields after activity, which costs it a time slice if every P is busy.
func TestCompletionForNobodyIsNoActivity(t *testing.T) {
	c, _ := joined(t, Config{KeepAlive: -1}, Config{})
	before := c.domain.activity.Load()
	expect.OK(t, c.TrySubmit(nil, 0, work.Send{Op: work.OpWrite}))
	testbed.Await(t, "the completion", func() bool { c.domain.flushCQs(); return c.hasSucceeded(1) })
	if c.domain.activity.Load() != before {
		t.Error("a request that nobody waits for counted as activity")
	}
}

func TestCallDoesNotWaitForALaterCallsMessage(t *testing.T) {
	// The peer posts no receive, so a message stays pending.
	c, _ := joined(t, Config{KeepAlive: -1}, Config{DirectRecv: true})
	c.mu.Lock()
	c.stage(&work.Send{Op: work.OpWrite}, slot{}, true) // as by a caller that has yielded
	write := c.staged
	c.mu.Unlock()
	expect.OK(t, c.Submit(testbed.Context(t), nil, 0, work.Send{Op: work.OpWrite}, work.Send{Op: work.OpSend}))
	testbed.Await(t, "the first call's write", func() bool { c.domain.Poll(); return c.hasSucceeded(write) })
}

// In a crowd each piece would yield, which costs a time slice if every P is busy.
func TestPiecesOfOneTransferAreNoCrowd(t *testing.T) {
	const size = 2 * piecesInFlight * DefaultMaxMessage
	c, peer := joined(t, Config{KeepAlive: -1}, Config{})
	target, err := peer.domain.pd.Alloc(size, uverbs.RemoteWrite)
	expect.OK(t, err)
	expect.OK(t, c.Write(testbed.Context(t), target.Remote(), testbed.Pattern(size, 1)))
	if testbed.Check(t, target.Bytes(), 1); c.doorbells != 0 || c.callers.Load() != 0 {
		t.Errorf("%d pieces went by way of a batch, and %d calls are still counted", c.doorbells, c.callers.Load())
	}
}

func TestCrowdStopsYieldingWhileEveryPIsBusy(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	c, _ := joined(t, Config{KeepAlive: -1}, Config{})
	ctx := testbed.Context(t)
	c.callers.Add(crowd)
	joinsBatch := func() bool {
		before := c.doorbells
		expect.OK(t, c.Write(ctx, work.Remote{}, nil))
		return c.doorbells != before
	}

	var over atomic.Bool
	defer over.Store(true)
	go func() {
		for !over.Load() { // to keep the P busy
		}
	}()
	testbed.Await(t, "a write that does not yield", func() bool { return !joinsBatch() })
	over.Store(true)
	testbed.Await(t, "a write that yields again", joinsBatch)
}
