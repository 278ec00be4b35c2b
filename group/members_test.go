package group_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestConfigIsChecked(t *testing.T) {
	one := map[int]string{0: "a:1"}
	for text, config := range map[string]group.Config{
		"no address for rank 1": {Rank: 1, Members: one},
		"Lanes":                 {Members: one, Lanes: 65},
		"Mode":                  {Members: one, Mode: 9},
		"rank -1":               {Members: map[int]string{0: "a:1", -1: "b:1"}},
		`rank 1: "b"`:           {Members: map[int]string{0: "a:1", 1: "b"}},
		`"b:0"`:                 {Members: map[int]string{0: "b:0"}},
		"both have":             {Members: map[int]string{0: "a:1", 4: "A:1"}},
	} {
		_, err := group.Join(t.Context(), config)
		expect.Error(t, err, uverbs.ErrInvalid, text)
	}
}

// TestStartInAnyOrder staggers the starts. It passes for any timing.
func TestStartInAnyOrder(t *testing.T) {
	for name, order := range map[string][]int{"up": {0, 1, 2}, "down": {2, 1, 0}} {
		t.Run(name, func(t *testing.T) {
			configs, ctx := testgroup.Configs(newNodes(t, 3), group.Config{Lanes: 3}), testbed.Context(t)
			testgroup.Each(t, []int{0, 1, 2}, func(turn int) error {
				time.Sleep(time.Duration(turn) * 40 * time.Millisecond)
				g, err := group.Join(ctx, configs[order[turn]])
				if err != nil {
					return err
				}
				return errors.Join(g.Barrier(ctx), g.Close())
			})
		})
	}
}

func TestMembersThatDisagree(t *testing.T) {
	for text, change := range map[string]func(*group.Config){
		"same Lanes": func(c *group.Config) { c.Lanes = 2 },
		"same list":  func(c *group.Config) { c.Members = map[int]string{0: c.Members[0], 1: c.Members[1], 9: "10.0.0.9:1"} },
	} {
		t.Run(text, func(t *testing.T) {
			configs, ctx := testgroup.Configs(newNodes(t, 2), group.Config{}), testbed.Context(t)
			change(&configs[1])
			testgroup.Each(t, configs, func(config group.Config) error {
				_, err := group.Join(ctx, config)
				wantMember(t, err, 1-config.Rank, nil)
				expect.Error(t, err, uverbs.ErrInvalid, text)
				return nil
			})
		})
	}
}

func TestJoinNamesWhoIsMissing(t *testing.T) {
	configs, ctx := testgroup.Configs(newNodes(t, 3), group.Config{}), testbed.Context(t)
	log, connected := testgroup.Connections()
	impatient, giveUp := context.WithCancel(ctx)
	configs[2].Logger, configs[0].Logger = log, log
	var results []<-chan error
	for rank, ctx := range map[int]context.Context{0: ctx, 2: impatient} {
		results = append(results, inBackground(func() error {
			_, err := group.Join(ctx, configs[rank])
			if rank == 2 {
				expect.Error(t, err, context.Canceled, configs[1].Members[1])
			}
			return err
		}))
	}
	receive(t, connected)
	receive(t, connected)
	giveUp()
	for _, result := range results {
		wantMember(t, receive(t, result), 1, nil)
	}
}

func TestDeathDuringJoin(t *testing.T) {
	nodes := newNodes(t, 4)
	configs, ctx := testgroup.Configs(nodes, group.Config{}), testbed.Context(t)
	log, connected := testgroup.Connections()
	var results []<-chan error
	for _, config := range configs[:3] {
		config.Logger = log
		results = append(results, inBackground(func() error {
			_, err := group.Join(ctx, config)
			return err
		}))
	}
	for range 6 {
		receive(t, connected)
	}
	expect.OK(t, nodes[1].Device.Close())
	wantMember(t, receive(t, results[0]), 1, nil)
	wantMember(t, receive(t, results[2]), 1, nil)
	if receive(t, results[1]) == nil {
		t.Error("the member without a device has joined")
	}
}

func TestFailedMemberIsReportedAndReplaced(t *testing.T) {
	nodes := newNodes(t, 5)
	configs := testgroup.Configs(nodes[:4], group.Config{})
	groups, ctx := testgroup.JoinAs(t, configs), testbed.Context(t)
	survivors := []*group.Group{groups[0], groups[2], groups[3]}
	first := inBackground(func() error { return groups[0].Barrier(ctx) })
	expect.OK(t, kill(groups[1]))
	wantMember(t, receive(t, first), 1, nil)
	testgroup.Each(t, survivors, func(g *group.Group) error {
		wantMember(t, g.Barrier(ctx), 1, nil)
		<-g.Done()
		wantMember(t, g.Err(), 1, nil)
		_, err := g.Exchange(ctx, []int{0, 2, 3}, nil)
		if err := errors.Join(err, g.Remove(1), g.Err()); err != nil {
			return err
		}
		select {
		case <-g.Done():
			return errors.New("Done is still closed")
		default:
			return nil
		}
	})
	passBarriers(t, survivors, 2)
	passBarriers(t, append(survivors, add(t, survivors, configs[0].Members, nodes[4], 1)), 2)
}

// add brings a new member into a group.
func add(t *testing.T, groups []*group.Group, members map[int]string, node *testbed.Node, rank int) *group.Group {
	t.Helper()
	config, ctx := testgroup.Configs([]*testbed.Node{node}, group.Config{})[0], testbed.Context(t)
	addr := config.Members[0]
	config.Rank, config.Members = rank, maps.Clone(members)
	config.Members[rank] = addr
	var newcomer *group.Group
	testgroup.Each(t, append([]*group.Group{nil}, groups...), func(g *group.Group) (err error) {
		if g != nil {
			return g.Add(ctx, rank, addr)
		}
		if newcomer, err = group.Join(ctx, config); err == nil {
			t.Cleanup(func() { expect.OK(t, newcomer.Close()) })
		}
		return err
	})
	return newcomer
}

func TestAddAndRemove(t *testing.T) {
	nodes := append(newNodes(t, 2), testbed.One(t)) // so that it runs in guests too
	configs := testgroup.Configs(nodes[:2], group.Config{})
	groups, ctx := testgroup.JoinAs(t, configs), testbed.Context(t)
	passBarriers(t, groups, 1)
	wantMember(t, groups[0].Add(soon(t), 70, "10.0.0.9:1"), 70, context.DeadlineExceeded)
	expect.Error(t, groups[0].Add(ctx, 1, "10.0.0.9:1"), uverbs.ErrInvalid, "already")
	expect.Error(t, groups[0].Add(soon(t), 70, configs[0].Members[1]), uverbs.ErrInvalid, "ranks 1 and 70")
	expect.Error(t, groups[0].Remove(0), uverbs.ErrInvalid, "Close")
	expect.Error(t, groups[0].Remove(70), uverbs.ErrInvalid, "not a member")

	groups = append(groups, add(t, groups, configs[0].Members, nodes[2], 70))
	passBarriers(t, groups, 2)
	link, _ := connect(t, groups[1], groups[0], group.LinkConfig{})
	for _, g := range groups[1:] {
		if expect.OK(t, g.Remove(0)); !slices.Equal(g.Members(), []int{1, 70}) {
			t.Errorf("the members are %v", g.Members())
		}
	}
	receive(t, link.Done())
	wantMember(t, link.Err(), 0, group.ErrLeft)
	passBarriers(t, groups[1:], 2)
	expect.Error(t, groups[0].Barrier(ctx), group.ErrLeft)
	expect.OK(t, errors.Join(groups[0].Err(), groups[1].Err(), groups[2].Err()))
}

func TestBarrierNamesWhoLeft(t *testing.T) {
	groups, ctx := join(t, 5), testbed.Context(t)
	expect.OK(t, groups[4].Close())
	expect.Error(t, groups[4].Barrier(ctx), uverbs.ErrClosed)
	testgroup.Each(t, groups[:4], func(g *group.Group) error {
		wantMember(t, g.Barrier(ctx), 4, group.ErrLeft)
		wantMember(t, g.Barrier(ctx), 4, group.ErrLeft)
		return g.Err()
	})
}

// TestSilentFailure cuts one member off, so that only the keep-alive can find out.
func TestSilentFailure(t *testing.T) {
	if testbed.Real() {
		t.Skip("tests/e2e/groups cuts a real link")
	}
	t.Parallel()
	nodes := newNodes(t, 4)
	groups := testgroup.Join(t, nodes, group.Config{})
	for _, node := range nodes[:3] {
		testbed.Cut(t, node, nodes[3])
	}
	start := time.Now()
	for _, g := range groups[:3] {
		receive(t, g.Done())
		wantMember(t, g.Err(), 3, nil)
	}
	if took := time.Since(start); took > 5*time.Second {
		t.Errorf("the report took %v", took)
	}
}
