package session

import (
	"errors"
	"io"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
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
		testbed.Await(t, "the end", func() bool { victim.set.Poll(); return victim.Err() != nil })
		if err := victim.Err(); !errors.Is(err, ErrProtocol) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want a protocol error with %q", err, phrase)
		}
	}
}

// A recorder is a Completer, a Receiver and a Handler.
type recorder struct {
	mu      sync.Mutex
	changed reactor.Cond
	ids     []uint64
	errs    []error
}

func (r *recorder) Complete(id uint64, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ids, r.errs = append(r.ids, id), append(r.errs, err)
	r.changed.Broadcast()
}

func (r *recorder) Message(c *Conn, m Message) {
	r.Complete(uint64(m.Imm), nil)
	c.Release(&m)
}

func (r *recorder) Ended(_ *Conn, err error) { r.Complete(0, err) }

func (r *recorder) Received(result Result) { r.Complete(0, result.Err) }

func (r *recorder) await(t *testing.T, d *Domain, count int) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	for ctx := testbed.Context(t); len(r.ids) < count; {
		expect.OK(t, r.changed.Wait(ctx, d.set, &r.mu))
	}
}

func TestEverySubmissionCompletesOnce(t *testing.T) {
	// The peer takes two messages, and leaves the rest pending.
	sender, receiver := joined(t, Config{SendDepth: 6}, Config{DirectRecv: true})
	var sent, got recorder
	for range 2 {
		expect.OK(t, receiver.SubmitRecv(&got, work.SGE{}))
	}
	for id := range uint64(20) { // most of which wait in the backlog
		expect.OK(t, sender.queue.Submit(&work.Send{Op: work.OpSend}, &sent, id, 0))
	}
	sent.await(t, sender.domain, 2)
	got.await(t, receiver.domain, 2)
	expect.OK(t, sender.Close())
	if len(sent.ids) != 20 {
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
		receiver.set.Poll()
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

func TestEndOfAConnectionWakesItsWaitForABuffer(t *testing.T) {
	inProcess(t, func(t *testing.T, a, _ *testbed.Node) {
		c, err := Loopback(Config{Device: a.Device})
		closeLater(t, c, err)
		for held := new(bufpool.Buffer); held != nil; {
			held, err = c.copies.TryGet(1000)
			expect.OK(t, err)
		}
		sent := make(chan error, 1)
		go func() { sent <- c.Send(t.Context(), work.OpSend, make([]byte, 1000), 0) }()
		synctest.Wait()
		began := time.Now()
		c.Fail(io.ErrClosedPipe)
		if err := <-sent; !errors.Is(err, io.ErrClosedPipe) || time.Since(began) > 0 {
			t.Fatalf("got %v after %v, want the connection's error at once", err, time.Since(began))
		}
	})
}
