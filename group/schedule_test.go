package group

import (
	"fmt"
	"math/bits"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// play checks every member's plan against the others', and returns the steps and the blocks that the root sends.
func play(s schedule, blocks int) (steps, fromRoot int, err error) {
	plans := make([]plan, s.members)
	arrival := make([][]move, s.members) // by member and block
	for member := range plans {
		p, peers := s.plan(member, blocks), s.peers(member)
		plans[member], arrival[member] = p, make([]move, blocks)
		for _, moves := range [][]move{p.sends, p.recvs} {
			for i, m := range moves {
				if i > 0 && m.step <= moves[i-1].step || m.step < 0 || m.peer == member || !slices.Contains(peers, m.peer) {
					return 0, 0, fmt.Errorf("member %d has the move %+v out of order, or to none of its peers %v", member, m, peers)
				}
				steps = max(steps, m.step+1)
			}
		}
		got := map[int]bool{}
		for _, m := range p.recvs {
			got[m.block], arrival[member][m.block] = true, m
		}
		if want := min(member, 1) * blocks; len(got) != want || len(p.recvs) != want {
			return 0, 0, fmt.Errorf("member %d receives %d blocks, of which %d differ", member, len(p.recvs), len(got))
		}
	}
	sent := 0
	for member, p := range plans {
		for _, m := range p.sends {
			if member != 0 && arrival[member][m.block].step >= m.step {
				return 0, 0, fmt.Errorf("member %d sends %+v before it has the block", member, m)
			}
			if m.peer == 0 || arrival[m.peer][m.block] != (move{m.step, member, m.block}) {
				return 0, 0, fmt.Errorf("member %d sends %+v, which its peer does not expect", member, m)
			}
		}
		sent += len(p.sends)
	}
	if sent != (s.members-1)*blocks {
		return 0, 0, fmt.Errorf("%d blocks are sent", sent)
	}
	return steps, len(plans[0].sends), nil
}

func checkSchedule(s schedule, blocks int) error {
	steps, _, err := play(s, blocks)
	n := s.members
	want := map[Algorithm]int{
		BinomialPipeline: blocks + bits.Len(uint(n-1)) - 1,
		Chain:            blocks + n - 2,
		Tree:             2 * (blocks + bits.Len(uint(n)) - 2),
		Sequential:       blocks * (n - 1),
	}[s.algorithm]
	if n == 1 {
		want = 0
	}
	if err == nil && (steps > want || steps < want && s.algorithm != Tree) {
		err = fmt.Errorf("it takes %d steps, want %d", steps, want)
	}
	if err != nil {
		return fmt.Errorf("%v for %d members and %d blocks: %w", s.algorithm, n, blocks, err)
	}
	return nil
}

func onHost(t *testing.T) {
	t.Helper()
	if testbed.Guest() {
		t.Skip("it needs no device, and runs on the host")
	}
}

func TestEveryScheduleUpTo512Members(t *testing.T) {
	onHost(t)
	for algorithm := range Sequential + 1 {
		for members := 1; members <= 512; members++ {
			s := schedule{algorithm, members}
			expect.OK(t, checkSchedule(s, 1+members%7))
			for blocks := 1; members <= 33 && blocks <= 12; blocks++ {
				expect.OK(t, checkSchedule(s, blocks))
			}
			if members > 70 && members%64 > 1 {
				continue
			}
			for member := range members {
				for _, peer := range s.peers(member) {
					if theirs := s.peers(peer); len(slices.DeleteFunc(theirs, func(m int) bool { return m != member })) != 1 {
						t.Fatalf("%+v: %d is not once among the peers of its peer %d", s, member, peer)
					}
				}
			}
		}
	}
}

func TestRandomSchedules(t *testing.T) {
	onHost(t)
	rapid.Check(t, func(t *rapid.T) {
		s := schedule{Algorithm(rapid.IntRange(0, int(Sequential)).Draw(t, "algorithm")), rapid.IntRange(1, 512).Draw(t, "members")}
		if err := checkSchedule(s, rapid.IntRange(1, 300).Draw(t, "blocks")); err != nil {
			t.Fatal(err)
		}
	})
}

func TestBinomialPipelineOf512(t *testing.T) {
	onHost(t)
	for _, members := range []int{257, 511, 512} {
		if steps, fromRoot, err := play(schedule{BinomialPipeline, members}, 256); err != nil || steps != 264 || fromRoot > 264 {
			t.Errorf("%d members: %d steps, and %d blocks from the root: %v", members, steps, fromRoot, err)
		}
	}
}
