package reactor

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func ExampleCond() {
	var (
		mu      sync.Mutex
		changed Cond
		ready   bool
	)
	mu.Lock()
	go func() {
		mu.Lock()
		defer mu.Unlock()
		ready = true
		changed.Signal()
	}()
	for !ready {
		_ = changed.Wait(context.Background(), nil, &mu) // a Set in place of nil would be polled meanwhile
	}
	fmt.Println("ready")
	// Output: ready
}

// A tally counts the completions of queue pairs that are connected to themselves.
type tally struct {
	mu      sync.Mutex
	changed Cond
	count   int
	cause   error
	ticks   atomic.Int32
	during  func()
}

func (s *tally) Complete(completions []work.Completion) {
	if s.during != nil {
		s.during()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.count += len(completions)
	s.changed.Broadcast()
}

func (s *tally) Fail(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cause = cause
	s.changed.Broadcast()
}

func (s *tally) Tick() int {
	s.ticks.Add(1)
	return 4
}

func (s *tally) await(t *testing.T, set *Set, count int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ctx := testbed.Context(t); s.count < count && s.cause == nil; {
		if err := s.changed.Wait(ctx, set, &s.mu); err != nil {
			return err
		}
	}
	return s.cause
}

func newReactor(t *testing.T, device *uverbs.Device, config Config) *Reactor {
	r, err := New(device, config)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, r.Close()) })
	return r
}

// attach returns the function that makes one completion for sink.
func attach(t *testing.T, p *Poller, sink Sink) (post func()) {
	const depth = 64
	pd, err := p.reactor.device.NewPD()
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, pd.Close()) })
	a, err := p.Reserve(depth)
	expect.OK(t, err)
	qp, err := pd.NewQP(uverbs.QPConfig{SendCQ: a.CQ(), SendDepth: depth, RecvDepth: 1})
	expect.OK(t, err)
	expect.OK(t, errors.Join(qp.Connect(qp.Endpoint(), uverbs.ConnectConfig{}), a.Attach(qp.Number(), sink)))
	return func() {
		if _, err := qp.PostSend(work.Send{Op: work.OpWrite}); err != nil {
			t.Error(err)
		}
	}
}

// bubble has time stand still until every goroutine waits, so a lost wake-up shows as a wait for a tick.
func bubble(t *testing.T, devices int, test func(*testing.T, []*testbed.Node)) {
	synctest.Test(t, func(t *testing.T) { test(t, testbed.InProcess(t, devices)) })
}

func TestWaiterIsWokenByEitherOfTwoDevices(t *testing.T) {
	bubble(t, 2, func(t *testing.T, nodes []*testbed.Node) {
		var (
			sink    tally
			pollers []*Poller
			posts   []func()
		)
		for _, node := range nodes {
			p := newReactor(t, node.Device, Config{}).NextPoller()
			pollers, posts = append(pollers, p), append(posts, attach(t, p, &sink))
		}
		start := time.Now()
		for round := range 6 {
			time.AfterFunc(time.Millisecond, posts[round%2])
			expect.OK(t, sink.await(t, NewSet(pollers...), round+1))
		}
		if took := time.Since(start); took >= TickInterval {
			t.Errorf("it took a tick to deliver: %v", took)
		}
	})
}

func TestHoldDeliversWithoutAWaiter(t *testing.T) {
	bubble(t, 1, func(t *testing.T, nodes []*testbed.Node) {
		p, sink := newReactor(t, nodes[0].Device, Config{}).NextPoller(), new(tally)
		post, set := attach(t, p, sink), NewSet(p)
		post()
		synctest.Wait()
		if sink.count != 0 {
			t.Fatal("somebody polls although nobody waits")
		}
		set.Hold()
		defer set.Release()
		post()
		synctest.Wait()
		if sink.count != 2 {
			t.Errorf("%d of 2 completions were delivered", sink.count)
		}
	})
}

func TestSinkMayPollAndTicksComeAsAsked(t *testing.T) {
	bubble(t, 1, func(t *testing.T, nodes []*testbed.Node) {
		p := newReactor(t, nodes[0].Device, Config{}).NextPoller()
		sink := &tally{during: func() { p.Poll(); p.pollEmpty() }}
		attach(t, p, sink)()
		expect.OK(t, sink.await(t, NewSet(p), 1))
		time.Sleep(12*TickInterval + time.Millisecond)
		if got := sink.ticks.Load(); got != 3 {
			t.Errorf("one in 4 of 12 ticks made %d calls", got)
		}
	})
}

func TestSpinningStopsWhereItDoesNotPay(t *testing.T) {
	bubble(t, 1, func(t *testing.T, nodes []*testbed.Node) {
		var (
			spinner Spinner
			counter atomic.Uint64
		)
		set, spins := NewSet(newReactor(t, nodes[0].Device, Config{}).NextPoller()), 0
		for range 1000 {
			if spinner.resting.Load() == 0 {
				spins++
			}
			spinner.Until(t.Context(), set, &counter, 1)
		}
		if spins > 12 || busyCPUs.Load() != 0 {
			t.Errorf("%d of 1,000 hopeless waits spun, and %d CPUs are still counted", spins, busyCPUs.Load())
		}
	})
}

func TestProcessBoundsItsSpinners(t *testing.T) {
	taken := int32(0)
	for takeCPU() {
		taken++
	}
	busyCPUs.Add(-taken)
	if want := max(procs.Load()/4, 2); taken != want {
		t.Errorf("%d goroutines may spin, want %d", taken, want)
	}
}

func TestPollerOutgrowsOneCQ(t *testing.T) {
	bubble(t, 1, func(t *testing.T, nodes []*testbed.Node) {
		r, err := New(nodes[0].Device, Config{})
		expect.OK(t, err)
		defer r.Close()
		r.maxCQSize = 255
		p, sink := r.NextPoller(), new(tally)
		for count := range 12 {
			attach(t, p, sink)()
			expect.OK(t, sink.await(t, NewSet(p), count+1))
		}
		if len(p.queues) != 4 {
			t.Errorf("12 queue pairs of 64 slots have %d CQs of 255", len(p.queues))
		}
	})
}

func TestCrowdMissesNoCompletion(t *testing.T) {
	for _, spin := range []time.Duration{0, -1, time.Millisecond} {
		p := newReactor(t, testbed.One(t).Device, Config{Spin: spin}).NextPoller()
		var callers sync.WaitGroup
		for range 8 {
			sink := new(tally)
			post := attach(t, p, sink)
			callers.Go(func() {
				for count := range 50 {
					post()
					if err := sink.await(t, NewSet(p), count+1); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		callers.Wait()
		if demand := p.demand.Load(); demand != 0 {
			t.Errorf("a demand of %d is left", demand)
		}
	}
}

func TestBrokenSharedReactorIsReplaced(t *testing.T) {
	device := testbed.One(t).Device
	first, giveBack, err := Borrow(device, 0)
	expect.OK(t, err)
	defer func() { expect.OK(t, giveBack()) }()
	sink := new(tally)
	attach(t, first.Pollers()[0], sink)
	first.Fail(uverbs.ErrOverrun)
	expect.Error(t, sink.await(t, nil, 1), uverbs.ErrOverrun)
	second, giveBackSecond, err := Borrow(device, 0)
	expect.OK(t, err)
	if second == first {
		t.Error("a new connection would get the broken reactor")
	}
	expect.OK(t, giveBackSecond())
}
