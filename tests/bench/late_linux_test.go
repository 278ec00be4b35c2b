//go:build kernel

package bench

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// withLateCompletions opens a node's device again, with a provider that makes completions come late.
// The model cannot do that, since it sees neither polls nor the guest's clock.
func withLateCompletions(t testing.TB, node *testbed.Node) *testbed.Node {
	drivers := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Drivers
	usual := slices.Clone(drivers)
	defer copy(drivers, usual)
	for i, driver := range usual {
		drivers[i].Open = func(k *kernel.Context) (provider.Context, error) {
			inner, err := driver.Open(k)
			return &lateContext{Context: inner}, err
		}
	}
	return node.Through(t, node.System)
}

// After a post through a lateContext, the first poll of each CQ finds nothing. The
// completions arrive, on all CQs, as soon as one is polled for a second time or is armed.
type lateContext struct {
	provider.Context
	posts    atomic.Uint64
	inFlight atomic.Bool
}

type lateCQ struct {
	provider.CQ
	context *lateContext
	empty   provider.CQ // which is polled instead, so that finding nothing has its true cost
	seen    uint64      // the posts before the last poll
}

type lateQP struct {
	provider.QP
	context *lateContext
}

func (c *lateContext) NewCQ(spec provider.CQSpec) (provider.CQ, error) {
	inner, err := c.Context.NewCQ(spec)
	if err != nil {
		return nil, err
	}
	spec.Size = 1
	empty, err := c.Context.NewCQ(spec)
	if err != nil {
		return nil, errors.Join(err, inner.Destroy(), inner.Free())
	}
	return &lateCQ{CQ: inner, context: c, empty: empty}, nil
}

func (c *lateContext) NewQP(spec provider.QPSpec) (provider.QP, error) {
	spec.SendCQ, spec.RecvCQ = spec.SendCQ.(*lateCQ).CQ, spec.RecvCQ.(*lateCQ).CQ
	inner, err := c.Context.NewQP(spec)
	return &lateQP{inner, c}, err
}

func (c *lateContext) ModifyQP(qp provider.QP, in abi.ModifyQP) error {
	c.inFlight.Store(false) // a queue pair that is taken down needs all its completions
	return c.Context.ModifyQP(qp.(*lateQP).QP, in)
}

func (q *lateQP) PostSend(reqs []work.Send) (int, error) {
	q.context.posts.Add(1)
	q.context.inFlight.Store(true)
	return q.QP.PostSend(reqs)
}

func (q *lateCQ) Poll(dst []work.Completion) (int, error) {
	if posts := q.context.posts.Load(); posts != q.seen && q.context.inFlight.Load() {
		q.seen = posts
		return q.empty.Poll(dst)
	}
	q.context.inFlight.Store(false)
	return q.CQ.Poll(dst)
}

func (q *lateCQ) Arm(solicitedOnly bool) error {
	q.context.inFlight.Store(false)
	return q.CQ.Arm(solicitedOnly)
}

func (q *lateCQ) Destroy() error { return errors.Join(q.CQ.Destroy(), q.empty.Destroy()) }
func (q *lateCQ) Free() error    { return errors.Join(q.CQ.Free(), q.empty.Free()) }

func TestTheFirstPollAfterAPostFindsNothing(t *testing.T) {
	p := smallWrite.inBatchesOf(1).plan(0)
	v := newVerbsSide(t, withLateCompletions(t, testbed.One(t)), p, false).(*verbsSide)
	for _, s := range v.steps[:3] {
		_, err := s.sender.PostSend(s.sends...)
		expect.OK(t, err)
		poll := func() bool {
			n, err := v.cq.Poll(v.polled[:])
			expect.OK(t, err)
			return n > 0
		}
		if poll() {
			t.Fatal("the first poll found the completion")
		}
		testbed.Await(t, "the completion", poll)
	}
}
