package group_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/launcher"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/uverbs"
)

// jobConfigs returns the Configs of members that have no list of addresses.
func jobConfigs(nodes []*testbed.Node) (configs []group.Config) {
	job := rand.Text()
	for rank, node := range nodes {
		configs = append(configs, group.Config{Rank: rank, Size: len(nodes), Meeting: "127.0.0.1", Job: job, Device: node.Device})
	}
	return configs
}

func TestMembersWithoutAListJoin(t *testing.T) {
	for _, size := range []int{1, 2, 5} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			groups, ctx := testgroup.JoinAs(t, jobConfigs(newNodes(t, size))), testbed.Context(t)
			testgroup.Each(t, groups, func(g *group.Group) error { return testgroup.Relay(ctx, g, 3, 1000) })
			expect.Error(t, groups[0].Add(ctx, size, "10.0.0.99:7000"), uverbs.ErrInvalid, "form the group from Members")
		})
	}
}

func TestTwoJobsOnTheSameHostsStayApart(t *testing.T) {
	nodes, ctx := newNodes(t, 3), testbed.Context(t)
	testgroup.Each(t, slices.Concat(jobConfigs(nodes), jobConfigs(nodes)), func(config group.Config) error {
		g, err := group.Join(ctx, config)
		if err != nil {
			return err
		}
		m, err := g.NewMulticast(ctx, group.MulticastConfig{})
		heard := []byte(config.Job)
		if err == nil && g.Rank() == 0 {
			err = m.Send(ctx, heard)
		} else if err == nil {
			heard, err = m.Recv(ctx, nil)
		}
		if err == nil && string(heard) != config.Job {
			err = errors.New("it has heard another job's root")
		}
		return errors.Join(err, g.Close())
	})
}

func TestJoinEnv(t *testing.T) {
	configs, ctx := jobConfigs(newNodes(t, 2)), testbed.Context(t)
	_, err := group.JoinEnv(ctx, group.Config{})
	expect.Error(t, err, group.ErrNoLauncher, "SLURM_PROCID")

	t.Setenv("SLURM_PROCID", "1")
	t.Setenv("SLURM_NTASKS", "2")
	t.Setenv("SLURM_STEP_ID", "0")
	_, err = group.JoinEnv(ctx, group.Config{Job: configs[0].Job})
	expect.Error(t, err, uverbs.ErrInvalid, "SLURM_STEP_NODELIST")

	t.Setenv("SLURM_STEP_NODELIST", "127.0.0.[1-2]")
	joins := []func() (*group.Group, error){
		func() (*group.Group, error) { return group.Join(ctx, configs[0]) },
		func() (*group.Group, error) {
			return group.JoinEnv(ctx, group.Config{Job: configs[0].Job, Device: configs[1].Device})
		},
	}
	testgroup.Each(t, []int{0, 1}, func(rank int) error {
		g, err := joins[rank]()
		if err != nil {
			return err
		}
		if g.Rank() != rank || len(g.Members()) != 2 {
			t.Errorf("rank %d is %d of %v", rank, g.Rank(), g.Members())
		}
		return errors.Join(g.Barrier(ctx), g.Close())
	})
}

func TestAJobNamesWhoIsMissing(t *testing.T) {
	configs := jobConfigs(newNodes(t, 3))
	_, err := group.Join(soon(t), configs[0])
	wantMember(t, err, 1, context.DeadlineExceeded)
	expect.Text(t, err, "ranks 1, 2")
	_, err = group.Join(soon(t), configs[2])
	wantMember(t, err, 0, context.DeadlineExceeded)
}

func TestAMemberThatGivesUpEndsItsJobsJoin(t *testing.T) {
	configs, ctx := jobConfigs(newNodes(t, 3)), testbed.Context(t)
	testgroup.Each(t, configs, func(config group.Config) error {
		if config.Rank == 2 {
			meeting, err := launcher.Meet(ctx, launcher.Job{Rank: 2, Size: 3, Meeting: config.Meeting, ID: config.Job}, launcher.Config{Purpose: "group"})
			if err != nil {
				return err
			}
			// It has one lane and one device, and names a port, but then never dials.
			for range 3 {
				if _, err := meeting.Exchange(ctx, expect.Unhex("01 0001"), 0); err != nil {
					return err
				}
			}
			meeting.Abort(errors.New("out of memory"))
			return nil
		}
		_, err := group.Join(ctx, config)
		wantMember(t, err, 2, nil)
		return wantText(err, "out of memory")
	})
}

func wantText(err error, text string) error {
	if err == nil || !strings.Contains(err.Error(), text) {
		return errors.Join(fmt.Errorf("the error does not say %q", text), err)
	}
	return nil
}

func TestAJobWithDifferentLanesFails(t *testing.T) {
	configs, ctx := jobConfigs(newNodes(t, 3)), testbed.Context(t)
	configs[1].Lanes = 2
	testgroup.Each(t, configs, func(config group.Config) error {
		_, err := group.Join(ctx, config)
		return wantText(err, "same Lanes")
	})
}

func TestMistakesInAJobsConfig(t *testing.T) {
	for complaint, config := range map[string]group.Config{
		"needs a meeting point":      {Size: 2},
		"between 1 and":              {Meeting: "a"},
		"the ranks 0 to 1":           {Rank: 2, Size: 2, Meeting: "a"},
		"host with an optional port": {Size: 2, Meeting: "a b"},
		"leave out one or the other": {Size: 1, Members: map[int]string{0: "a:1"}},
		"Lanes is 65":                {Size: 1, Lanes: 65},
	} {
		_, err := group.Join(t.Context(), config)
		expect.Error(t, err, uverbs.ErrInvalid, complaint)
	}
}
