package mesh_test

import (
	"context"
	"errors"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/shmem"
)

// wantNoRemnants first brings in all that the members have sent to each other.
func wantNoRemnants(t *testing.T, groups []*group.Group) {
	t.Helper()
	for _, g := range groups {
		all, err := mesh.Of(g).Team("sounding", nil)
		expect.OK(t, err)
		for _, rank := range all.Ranks() {
			all.Sound(rank)
		}
		if count := mesh.Of(g).Remnants(); count > 0 {
			t.Errorf("member %d still holds %d things", g.Rank(), count)
		}
	}
}

func TestFinishedCallsLeaveNothing(t *testing.T) {
	groups, _ := threeTeams(t, 1)
	ctx := testbed.Context(t)
	testgroup.Each(t, groups, func(g *group.Group) error {
		_, err := g.Exchange(ctx, nil, nil)
		cast, castErr := g.NewMulticast(ctx, group.MulticastConfig{Name: "once"})
		heap, heapErr := shmem.New(ctx, g, 64)
		if err := errors.Join(err, castErr, heapErr); err != nil {
			return err
		}
		return errors.Join(heap.Barrier(ctx), heap.Close(), cast.Close(), g.Barrier(ctx))
	})
	wantNoRemnants(t, groups)
}

func TestFailedLinksLeaveNothing(t *testing.T) {
	groups, _ := threeTeams(t, 1)
	ctx := testbed.Context(t)
	testgroup.Each(t, groups[:2], func(g *group.Group) error {
		_, err := g.Connect(ctx, 1-g.Rank(), group.LinkConfig{Name: "once", Prepare: func(*group.Link) error { return errors.New("no room") }})
		if err == nil {
			return errors.New("the link was made")
		}
		return nil
	})
	wantNoRemnants(t, groups)
}

func TestRemovalEndsUnfinishedCalls(t *testing.T) {
	groups, all := threeTeams(t, 1)
	ctx, cancel := context.WithCancel(testbed.Context(t))
	defer cancel()
	ended := make(chan error, 1)
	go func() {
		_, err := groups[0].NewMulticast(ctx, group.MulticastConfig{})
		ended <- err
	}()
	testbed.Await(t, "the terms", func() bool { return mesh.Of(groups[1]).Remnants() > 0 })
	if cancel(); !errors.Is(<-ended, context.Canceled) {
		t.Fatal("the call was not cancelled")
	}
	all[0].Sound(0)
	expect.OK(t, groups[0].Remove(2))
	wantNoRemnants(t, groups[:1])
}

// Each member that fails in a barrier leaves tokens of the others behind, which no call will take.
func TestMailOfFormerTeamsDoesNotFailItsSender(t *testing.T) {
	groups, all := threeTeams(t, 1)
	ctx := testbed.Context(t)
	for i := range uint64(mesh.MaxUnread) {
		all[1].Sub("barrier", i).Send(0, nil)
	}
	testbed.Await(t, "the tokens", func() bool { return mesh.Of(groups[0]).Remnants() == 2*mesh.MaxUnread })
	testgroup.Each(t, groups[:2], func(g *group.Group) error { return g.Remove(2) })
	testgroup.Each(t, groups[:2], func(g *group.Group) error { return errors.Join(g.Barrier(ctx), g.Barrier(ctx)) })
}
