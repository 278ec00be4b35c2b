package mesh_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/uverbs"
)

const roundHeader = "04 63616c6c" // of the call "call"

func sized(size int) func(from, to int) int { return func(_, _ int) int { return size } }

func TestRelayBeyondOneMail(t *testing.T) {
	groups, all := threeTeams(t, 1)
	ctx := testbed.Context(t)
	testgroup.Each(t, groups, func(g *group.Group) error {
		const header = 5
		for _, size := range []int{mesh.MaxMail - header - 1, mesh.MaxMail - header, mesh.MaxMail - header + 4, 3 * mesh.MaxMail} {
			got, err := all[g.Rank()].Relay(ctx, []byte("call"), mesh.Pass{ToAll: testbed.Pattern(size, uint64(g.Rank())), Size: sized(size)}, nil)
			for rank := range groups {
				if err != nil || !bytes.Equal(got[rank], testbed.Pattern(size, uint64(rank))) {
					return errors.Join(fmt.Errorf("%d bytes of member %d are wrong", size, rank), err)
				}
			}
		}
		return nil
	})
}

// The test plays all members but 0 of five, and so sees each round's message. These bytes must never change.
func TestGoldenRounds(t *testing.T) {
	type round struct{ sent, received string }
	for name, c := range map[string]struct {
		pass   mesh.Pass
		rounds []round
		want   string
	}{
		"to all": {
			mesh.Pass{ToAll: []byte{0xa0}, Size: sized(1)},
			[]round{{roundHeader + "a0", roundHeader + "a4"}, {roundHeader + "a0 a4", roundHeader + "a3 a2"}, {roundHeader + "a0", roundHeader + "a1"}},
			"a0 a1 a2 a3 a4",
		},
		// A part's digits are the ranks that it goes from and to.
		"to each": {
			mesh.Pass{ToEach: [][]byte{{0}, {1}, {2}, {3}, {4}}, Size: sized(1)},
			[]round{{roundHeader + "01 03", roundHeader + "40 42"}, {roundHeader + "02 42", roundHeader + "30 20"}, {roundHeader + "04", roundHeader + "10"}},
			"00 10 20 30 40",
		},
		"mismatch": {
			mesh.Pass{},
			[]round{{roundHeader, "04 656c7365"}, {"00 00000004 00000000", roundHeader}, {"00 00000004 00000000", "00 00000001 00000002"}},
			"",
		},
	} {
		t.Run(name, func(t *testing.T) {
			var teams []*mesh.Team
			for _, g := range testgroup.Join(t, onHost(t, 5), group.Config{}) {
				team, err := mesh.Of(g).Team("test", nil)
				expect.OK(t, err)
				teams = append(teams, team)
			}
			ctx := testbed.Context(t)
			var parts [][]byte
			ended := inBackground(func() (err error) {
				parts, err = teams[0].Relay(ctx, []byte("call"), c.pass, nil)
				return err
			})
			for i, round := range c.rounds {
				sent, err := teams[1<<i].Receive(ctx, 0)
				expect.OK(t, err)
				expect.Hex(t, fmt.Sprint("round ", i), sent, round.sent)
				teams[5-1<<i].Send(0, expect.Unhex(round.received))
			}
			if c.want == "" {
				expect.Error(t, <-ended, uverbs.ErrInvalid, "ranks 0 and 4 differ")
				return
			}
			expect.OK(t, <-ended)
			expect.Hex(t, "the result", bytes.Join(parts, nil), c.want)
		})
	}
}

func TestMalformedRoundFailsItsSender(t *testing.T) {
	const channel = "0000000000000100"
	for name, message := range map[string]string{
		"too little data":       roundHeader + "01",
		"too much data":         roundHeader + channel + "01",
		"an unknown leaver":     "00000009",
		"an unknown mismatch":   "00 00000001 00000009",
		"no channel":            roundHeader + "0000000000000000",
		"a channel of a digest": roundHeader + "0000000000000101",
	} {
		t.Run(name, func(t *testing.T) {
			groups, all := threeTeams(t, 1)
			all[1].Send(0, expect.Unhex(roundHeader+channel))
			all[2].Send(0, expect.Unhex(message))
			_, err := all[0].Split(testbed.Context(t), []byte("call"), []int{0, 1, 2})
			expect.Error(t, err, session.ErrProtocol, "member 2")
			expect.Error(t, groups[0].Err(), session.ErrProtocol)
		})
	}
}

func TestSplitsLeaveNothing(t *testing.T) {
	groups, _ := threeTeams(t, 1)
	ctx := testbed.Context(t)
	heaps := make([]*shmem.Heap, len(groups))
	testgroup.Each(t, groups, func(g *group.Group) (err error) {
		heap, err := shmem.New(ctx, g, 64)
		if err != nil {
			return err
		}
		heaps[g.Rank()] = heap
		if _, _, err := heap.Split2D(ctx, 1+g.Rank()); !errors.Is(err, uverbs.ErrInvalid) {
			return errors.Join(errors.New("different widths give no mismatch"), err)
		}
		row, _, err := heap.Split2D(ctx, 2)
		if err != nil {
			return err
		}
		return errors.Join(row.Barrier(ctx), row.Close(), heap.Barrier(ctx))
	})

	// Member 0 begins a split that it never repeats.
	before := mesh.Of(groups[1]).Remnants()
	short, cancel := context.WithCancel(ctx)
	defer cancel()
	ended := inBackground(func() error { _, err := heaps[0].SplitStrided(short, 0, 1, 3); return err })
	testbed.Await(t, "the first round", func() bool { return mesh.Of(groups[1]).Remnants() > before })
	cancel()
	expect.Error(t, <-ended, context.Canceled)
	testgroup.Each(t, heaps, (*shmem.Heap).Close)
	wantNoRemnants(t, groups)
}
