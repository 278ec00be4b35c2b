package engine

import (
	"context"
	"errors"
	"io"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// joined returns two connections, each of which takes the other for a correct peer with its own settings.
func joined(t *testing.T, first, second Config) (a, b *Conn) {
	t.Helper()
	var conns [2]*Conn
	for i, node := range testbed.Nodes(t, 2) {
		config := [...]Config{first, second}[i]
		config.Device = node.Device
		c, err := Prepare(config)
		expect.OK(t, err)
		t.Cleanup(func() { expect.OK(t, c.Close()) })
		conns[i] = c
	}
	for i, c := range conns {
		if peer := conns[1-i]; !c.config.Foreign {
			c.meet(peer.hello())
		}
		expect.OK(t, c.Connect(conns[1-i].qp.Endpoint(), uverbs.ConnectConfig{}))
	}
	return conns[0], conns[1]
}

func TestPeerThatBreaksTheProtocolIsCutOff(t *testing.T) {
	message := work.Send{Op: work.OpSend}
	for phrase, requests := range map[string][]work.Send{
		"returned 1 credits":  {controlRequest(controlCredit, 1)},
		"0xf1af0000":          {controlRequest(controlKindMask, 0)},
		"after its last":      {controlRequest(controlEnd, 0), message},
		"more than the 2 mes": {message, message, message},
	} {
		victim, rogue := joined(t, Config{RecvDepth: 2}, Config{Foreign: true})
		_ = rogue.Do(testbed.Context(t), requests...) // may or may not outrun the victim's reaction
		testbed.Await(t, "the end", func() bool { victim.domain.Poll(); return victim.Err() != nil })
		if err := victim.Err(); !errors.Is(err, ErrProtocol) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want a protocol error with %q", err, phrase)
		}
	}
}

// A recorder is a Completer and a Handler.
type recorder struct {
	mu      sync.Mutex
	changed Cond
	ids     []uint64
	errs    []error
}

func (r *recorder) Complete(id uint64, result Result) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ids, r.errs = append(r.ids, id), append(r.errs, result.Err)
	r.changed.Broadcast()
}

func (r *recorder) Message(c *Conn, m Message) {
	r.Complete(uint64(m.Imm), Result{})
	c.Release(m)
}

func (r *recorder) Ended(_ *Conn, err error) { r.Complete(0, Result{Err: err}) }

func (r *recorder) await(t *testing.T, d *Domain, count int) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	for ctx := testbed.Context(t); len(r.ids) < count; {
		expect.OK(t, r.changed.Wait(ctx, d, &r.mu))
	}
}

func TestEverySubmissionCompletesOnce(t *testing.T) {
	// The peer takes two messages, and leaves the rest pending.
	sender, receiver := joined(t, Config{SendDepth: 6}, Config{DirectRecv: true})
	var sent, got recorder
	for id := range uint64(2) {
		expect.OK(t, receiver.SubmitRecv(&got, id, work.SGE{}))
	}
	for id := range uint64(5) {
		expect.OK(t, sender.TrySubmit(&sent, id, work.Send{Op: work.OpSend}))
	}
	sent.await(t, sender.domain, 2)
	got.await(t, receiver.domain, 2)
	if err := sender.TrySubmit(&sent, 9, make([]work.Send, 3)...); !errors.Is(err, uverbs.ErrQueueFull) {
		t.Fatalf("three requests for two places: %v", err)
	}
	expect.OK(t, sender.Close())
	if len(sent.ids) != 5 {
		t.Fatalf("completed %v", sent.ids)
	}
	for i, id := range sent.ids {
		if id != uint64(i) || (i < 2) != (sent.errs[i] == nil) {
			t.Errorf("completion %d is for %d, with error %v", i, id, sent.errs[i])
		}
	}
}

func TestHandlerGetsWaitingMessagesFirst(t *testing.T) {
	sender, receiver := joined(t, Config{}, Config{})
	ctx := testbed.Context(t)
	const count = 30
	expect.OK(t, sender.Send(ctx, work.OpSendImm, nil, 0))
	testbed.Await(t, "the first message", func() bool {
		receiver.domain.Poll()
		receiver.mu.Lock()
		defer receiver.mu.Unlock()
		return receiver.inbox.Len() == 1
	})
	var got recorder
	receiver.Handle(&got)
	sent := make(chan error)
	go func() {
		var errs []error
		for imm := uint32(1); imm < count; imm++ {
			errs = append(errs, sender.Send(ctx, work.OpSendImm, nil, imm))
		}
		sent <- errors.Join(append(errs, sender.Shutdown(ctx))...)
	}()
	got.await(t, receiver.domain, count+1)
	expect.OK(t, <-sent)
	for i, id := range got.ids[:count] {
		if id != uint64(i) {
			t.Fatalf("messages came as %v", got.ids)
		}
	}
	if !errors.Is(got.errs[count], io.EOF) {
		t.Fatalf("they ended with %v", got.errs[count])
	}
}

func TestWaitingRequestsShareADoorbell(t *testing.T) {
	c, _ := joined(t, Config{KeepAlive: -1}, Config{})
	const callers = 40
	// While one goroutine is at the doorbell, the others only stage.
	c.mu.Lock()
	c.ringing = true
	c.mu.Unlock()
	var group sync.WaitGroup
	for range callers {
		group.Go(func() {
			if err := c.Do(testbed.Context(t), work.Send{Op: work.OpWrite}); err != nil {
				t.Error(err)
			}
		})
	}
	testbed.Await(t, "all requests to be staged", func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.staged == callers
	})
	c.mu.Lock()
	signalled := 0
	for _, request := range c.next {
		if request.Flags&work.Unsignaled == 0 {
			signalled++
		}
	}
	c.ringing = false
	c.ring()
	c.mu.Unlock()
	if group.Wait(); c.doorbells != 1 || signalled != 2 {
		t.Fatalf("%d requests took %d doorbells and %d completions, want 1 and 2", callers, c.doorbells, signalled)
	}
}

func TestCrowdOnSmallQueuesMakesProgress(t *testing.T) {
	sender, receiver := joined(t, Config{SendDepth: 2}, Config{RecvDepth: 1})
	const callers, rounds = 20, 5
	ctx := testbed.Context(t)
	var (
		got   recorder
		group sync.WaitGroup
	)
	receiver.Handle(&got)
	for caller := range callers {
		group.Go(func() {
			for range rounds {
				if err := errors.Join(sender.Send(ctx, work.OpSend, make([]byte, 50*caller), 0), sender.Do(ctx, work.Send{Op: work.OpWrite})); err != nil {
					t.Error(err)
				}
				runtime.Gosched()
			}
		})
	}
	got.await(t, receiver.domain, callers*rounds)
	group.Wait()
}

func TestDomainOutgrowsOneCQ(t *testing.T) {
	d, err := NewDomain(testbed.InProcess(t, 1)[0].Device, DomainConfig{SharedBuffers: 4, MaxMessage: 64})
	expect.OK(t, err)
	defer d.Close()
	d.attr.MaxCQSize = 255
	for range 12 {
		c, err := Loopback(Config{Domain: d})
		expect.OK(t, err)
		expect.OK(t, c.Send(testbed.Context(t), work.OpSend, nil, 0))
		expect.OK(t, c.Recv(testbed.Context(t), nil).Err)
	}
	if rooms := len(*d.cqs.Load()); rooms != 4 {
		t.Fatalf("12 connections of 64 places have %d CQs of 255", rooms)
	}
}

func TestPoolWaitsForABuffer(t *testing.T) {
	c, _ := joined(t, Config{}, Config{})
	pool := c.domain.NewPool(100, 1)
	first, err := pool.Get(t.Context())
	expect.OK(t, err)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := pool.Get(ended); !errors.Is(err, context.Canceled) {
		t.Fatalf("Get from an empty pool: %v", err)
	}
	go first.Release()
	if second, err := pool.Get(testbed.Context(t)); second != first {
		t.Fatalf("got another buffer, or %v", err)
	}
}

func TestEndOfAConnectionWakesItsWaitForABuffer(t *testing.T) {
	c, _ := joined(t, Config{CopyBuffers: 1}, Config{})
	ctx, pool := testbed.Context(t), c.domain.large
	held, err := pool.Get(ctx) // as another connection of the domain might
	expect.OK(t, err)
	defer held.Release()
	sent := make(chan error, 1)
	go func() { sent <- c.Send(ctx, work.OpSend, make([]byte, 1000), 0) }()
	testbed.Await(t, "the wait for a buffer", func() bool {
		pool.mu.Lock()
		defer pool.mu.Unlock()
		return pool.returned.first != nil
	})
	c.Fail(io.ErrClosedPipe)
	if err := <-sent; !errors.Is(err, io.ErrClosedPipe) || ctx.Err() != nil {
		t.Fatalf("got %v with a context in state %v, want the connection's error at once", err, ctx.Err())
	}
}
