package group_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/uverbs"
)

// passBarriers fails if a member gets through a barrier that another has not reached.
func passBarriers(t *testing.T, groups []*group.Group, rounds int) {
	t.Helper()
	ctx := testbed.Context(t)
	var arrivals atomic.Int64
	testgroup.Each(t, groups, func(g *group.Group) error {
		for round := 1; round <= rounds; round++ {
			arrivals.Add(1)
			if err := g.Barrier(ctx); err != nil {
				return err
			}
			if n := int(arrivals.Load()); n < round*len(groups) {
				return fmt.Errorf("passed barrier %d after %d arrivals", round, n)
			}
		}
		return nil
	})
}

func TestBarrierThenLeave(t *testing.T) {
	for _, count := range []int{1, 2, 5} {
		t.Run(fmt.Sprint(count), func(t *testing.T) {
			groups := testgroup.Join(t, newNodes(t, count), group.Config{Lanes: 2})
			passBarriers(t, groups, 30)
			ctx := testbed.Context(t)
			testgroup.Each(t, groups, func(g *group.Group) error {
				if err := g.Barrier(ctx); err != nil {
					return err
				}
				if err := g.Err(); err != nil {
					return err
				}
				return g.Close()
			})
		})
	}
}

func TestExchangeAmongSubsets(t *testing.T) {
	groups, ctx := join(t, 4), testbed.Context(t)
	regions := make([]*uverbs.MR, len(groups))
	for rank, g := range groups[:3] {
		var err error
		regions[rank], err = g.PD().Alloc(100+rank, uverbs.RemoteRead)
		expect.OK(t, err)
	}
	testgroup.Each(t, groups, func(g *group.Group) error {
		rank := g.Rank()
		for _, members := range [][]int{{rank, rank ^ 2}, nil, {rank}} {
			remotes, err := g.Exchange(ctx, members, regions[rank])
			if err != nil {
				return err
			}
			if members == nil {
				members = g.Members()
			}
			for _, other := range members {
				if regions[other] != nil && remotes[other] == regions[other].Remote() {
					delete(remotes, other)
				} else if regions[other] != nil {
					return fmt.Errorf("rank %d offers %v", other, remotes[other])
				}
			}
			if len(remotes) > 0 {
				return fmt.Errorf("extra regions %v", remotes)
			}
		}
		return nil
	})
}

func TestCancelledCollectivesGoOn(t *testing.T) {
	groups, ctx := join(t, 3), testbed.Context(t)
	region := alloc(t, groups[0], 8)
	for range 2 {
		expect.Error(t, groups[0].Barrier(soon(t)), context.DeadlineExceeded, "member 2")
		_, err := groups[0].Exchange(soon(t), nil, region)
		expect.Error(t, err, context.DeadlineExceeded, "member 1")
	}
	_, err := groups[0].Exchange(ctx, nil, nil)
	expect.Error(t, err, uverbs.ErrInvalid, "cancelled")
	_, err = groups[1].Exchange(ctx, nil, region)
	expect.Error(t, err, uverbs.ErrInvalid, "another PD")
	testgroup.Each(t, groups, func(g *group.Group) error {
		remotes, err := g.Exchange(ctx, nil, map[int]*uverbs.MR{0: region}[g.Rank()])
		if err == nil && remotes[0] != region.Remote() {
			return fmt.Errorf("got %v", remotes)
		}
		return errors.Join(err, g.Barrier(ctx))
	})
	expect.Error(t, groups[1].Barrier(soon(t)), context.DeadlineExceeded)
}

func TestEveryMode(t *testing.T) {
	for _, mode := range []group.Mode{group.Adaptive, group.Polling, group.Interrupt} {
		t.Run(fmt.Sprint(mode), func(t *testing.T) {
			groups := testgroup.Join(t, newNodes(t, 2), group.Config{Mode: mode})
			passBarriers(t, groups, 3)
			a, b := connect(t, groups[0], groups[1], group.LinkConfig{})
			kind, completions := collect(t, groups[1])
			expect.OK(t, b.PostRecv(group.Recv{Type: kind}))
			expect.OK(t, a.PostSend(group.Send{}))
			expect.OK(t, receive(t, completions).Err)
		})
	}
}
