package sequences

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var (
	seeds    = flag.Int("seeds", 0, "how many sequences to run; by default what takes a few seconds")
	patience = flag.Duration("patience", time.Minute, "after how long a sequence has hung")
)

const stepsInSequence = 250

func TestMain(m *testing.M) { testbed.Main(m) }

func TestRandomSequences(t *testing.T) {
	count := 100
	switch {
	case *seeds > 0:
		count = *seeds
	case testbed.Real() && (testing.Short() || testbed.One(t).Device.Info().PCI != ""): // its commands are slow
		count = 2
	case testbed.Real():
		count = 6
	}
	seen := map[string]int{}
	ran := 0
	for seed := range count {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			ran++
			newRun(t, uint64(seed), seen).play()
		})
	}
	for _, outcome := range slices.Sorted(maps.Keys(seen)) {
		t.Logf("%6d %s", seen[outcome], outcome)
	}
	// A generator that has drifted into making only refused calls would prove nothing.
	for _, outcome := range []string{
		"write: success", "receive: success", "receive: flushed", uverbs.ErrQueueFull.Error(), uverbs.ErrState.Error(),
		"bind: success", "write: local protection error", "messages on UC",
	} {
		if ran == count && count > 2 && !slices.ContainsFunc(slices.Collect(maps.Keys(seen)), func(s string) bool { return strings.HasPrefix(s, outcome) }) {
			t.Errorf("no sequence met %q", outcome)
		}
	}
}

// A run is one sequence: the real objects, each with its model.
type run struct {
	*rand.Rand
	t     *testing.T
	ctx   context.Context
	node  *testbed.Node
	trace []string
	seen  map[string]int // outcomes, over all runs

	lastID  uint64
	device  *object
	objects []*object
	pds     []*pd
	cqs     []*cq
	mrs     []*mr
	mws     []*mw
	ahs     []*ah
	srqs    []*srq
	qps     []*qp
}

func newRun(t *testing.T, seed uint64, seen map[string]int) *run {
	ctx, cancel := context.WithTimeout(t.Context(), *patience)
	t.Cleanup(cancel)
	r := &run{Rand: rand.New(rand.NewPCG(seed, 0)), t: t, ctx: ctx, node: testbed.One(t), seen: seen}
	r.device = &object{name: "device", closer: r.node.Device, probe: func() error { return second(r.node.Device.NewPD()) }}
	return r
}

var steps = []struct {
	weight int
	take   func(*run)
}{
	{1, (*run).newPD}, {2, (*run).newCQ}, {5, (*run).newMR}, {1, (*run).newMW}, {2, (*run).newAH}, {1, (*run).newSRQ}, {8, (*run).newQP},
	{3, (*run).closeOne}, {2, (*run).closeInUse}, {2, (*run).probe},
	{1, (*run).resizeCQ}, {1, (*run).reregister}, {1, (*run).bind}, {1, (*run).changeSRQ},
	{10, (*run).connect}, {2, (*run).activate}, {6, (*run).transition}, {3, (*run).query},
	{16, (*run).postReceives}, {22, (*run).postBatch}, {2, (*run).postDoomed}, {4, (*run).postDatagram}, {3, (*run).postUnconnected},
	{7, (*run).postUnreliable}, {6, (*run).useWindow},
}

func (r *run) play() {
	var deck []func(*run)
	for _, step := range steps {
		deck = append(deck, slices.Repeat([]func(*run){step.take}, step.weight)...)
	}
	r.newPD()
	r.newCQ()
	const afterTheEnd = 20
	for i := range stepsInSequence {
		if i == stepsInSequence-afterTheEnd {
			r.closeWhileUsed(r.device)
		}
		deck[r.IntN(len(deck))](r)
		r.settle()
	}
}

func (r *run) fatalf(format string, args ...any) {
	r.t.Helper()
	r.t.Fatalf("%s\n%s", strings.Join(r.trace, "\n"), fmt.Sprintf(format, args...))
}

// judge compares the result of a call with the model's, and reports whether it succeeded.
func (r *run) judge(call string, err error, refusals ...refusal) bool {
	r.t.Helper()
	r.trace = append(r.trace, fmt.Sprintf("%s: %v", call, err))
	var want []error
	for _, refusal := range refusals {
		if refusal.applies && errors.Is(err, refusal.err) {
			r.seen[refusal.err.Error()]++
			return false
		} else if refusal.applies {
			want = append(want, refusal.err)
		}
	}
	if err != nil || len(want) > 0 {
		r.fatalf("the last call should have returned %q", want)
	}
	r.seen["accepted"]++
	return true
}

// collect waits for the completions that are due, and checks that no others have come.
func (r *run) collect() {
	r.t.Helper()
	for _, queue := range r.cqs {
		for len(queue.due) > 0 {
			r.await(queue)
		}
		var got [1]work.Completion
		if n, err := queue.real.Poll(got[:]); n > 0 || errors.Is(err, uverbs.ErrClosed) != queue.closed() {
			r.fatalf("%v should be empty, but Poll returned %+v and %v", queue, got[:n], err)
		}
	}
}

// settle is collect, after which memory must be as the model has it.
func (r *run) settle() {
	r.t.Helper()
	r.collect()
	for _, region := range r.mrs {
		if !bytes.Equal(region.real.Bytes(), region.bytes) {
			r.fatalf("%v holds\n%x, not\n%x", region, region.real.Bytes(), region.bytes)
		}
	}
}

// await waits for one completion, which must be the first that is due from its queue pair's queue.
func (r *run) await(queue *cq) {
	r.t.Helper()
	var one [1]work.Completion
	if _, err := queue.real.Wait(r.ctx, one[:]); err != nil {
		r.fatalf("waiting on %v for %+v: %v", queue, queue.due, err)
	}
	c := one[0]
	if c.Status == work.StatusLocalOperation { // what rxe makes of a bad local key
		c.Status = work.StatusLocalProtection
	}
	i := slices.IndexFunc(queue.due, func(due work.Completion) bool { return due.QPN == c.QPN && due.Op.IsRecv() == c.Op.IsRecv() })
	got := work.Completion{ID: c.ID, QPN: c.QPN, Op: c.Op, Status: c.Status, Len: c.Len, Imm: c.Imm, HasImm: c.HasImm}
	if i < 0 || got != queue.due[i] {
		r.fatalf("%v yielded %+v, but these are due: %+v", queue, got, queue.due)
	}
	queue.due = slices.Delete(queue.due, i, i+1)
	r.seen[fmt.Sprintf("%v: %v", c.Op, c.Status)]++
}

func (r *run) oneIn(n int) bool { return r.IntN(n) == 0 }

func (r *run) newID() uint64 {
	r.lastID++
	return r.lastID
}

// choose returns one of the items that fit, or nil.
func choose[T any](r *run, items []*T, fits func(*T) bool) *T {
	fitting := slices.DeleteFunc(slices.Clone(items), func(item *T) bool { return !fits(item) })
	if len(fitting) == 0 {
		return nil
	}
	return fitting[r.IntN(len(fitting))]
}

// pick prefers an item that is open and fits, but now and then takes any. It returns nil if there are none.
func pick[T any, P interface {
	*T
	closed() bool
}](r *run, items []*T, fits ...func(*T) bool) *T {
	best := choose(r, items, func(item *T) bool { return !P(item).closed() && (len(fits) == 0 || fits[0](item)) })
	if best != nil && !r.oneIn(8) {
		return best
	}
	return choose(r, items, func(*T) bool { return true })
}

func oneOf[T any](r *run, values ...T) T { return values[r.IntN(len(values))] }

func second[T any](_ T, err error) error { return err }
