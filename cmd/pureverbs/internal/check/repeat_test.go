package check

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
)

// runMeasured runs a job whose rails have the results that measure gives, for the first run of a pair and for the second.
func (b *bed) runMeasured(measure func(ranks match, second bool) pairtest.Result) (report *Report) {
	b.configs[0].Limits = usualLimits.Limits
	b.joinAll(func(rank int, m *member) {
		met := map[int]bool{}
		m.test = func(_ context.Context, _, partner int, _ pairtest.Config) ([]pairtest.Result, error) {
			result := measure(match{min(rank, partner), max(rank, partner)}, met[partner])
			result.LeaderPort, result.FollowerPort, met[partner] = "rail0", "rail0", true
			return []pairtest.Result{result}, nil
		}
		own, err := m.check(b.t.Context(), time.Now())
		if err != nil && !errors.Is(err, ErrFailed) {
			b.t.Error(err)
		}
		if rank == 0 {
			report = own
		}
	})
	if report == nil {
		b.t.FailNow()
	}
	return report
}

func TestSlowPairsGetASecondRun(t *testing.T) {
	r := newBed(t, 6, 1).runMeasured(func(ranks match, second bool) pairtest.Result {
		result := pairtest.Result{GbpsOut: 400, GbpsIn: 400}
		congested, broken, flaky := ranks == match{0, 3} || ranks == match{1, 2}, ranks == match{2, 4}, ranks == match{4, 5}
		switch {
		case broken, !second && (congested || flaky):
			result.GbpsIn = 40
		case second && flaky:
			result.Failures = []pairtest.Failure{{Cause: pairtest.CauseCorrupt}}
		case second && !congested:
			t.Errorf("the sound pair %v has run twice", ranks)
		}
		return result
	})
	wantFindings(t, r.Failures, "slow: node2 rail0 and node4 rail0", "corrupt: node4 rail0 and node5 rail0")
	wantFindings(t, r.Warnings, "congestion: node0 rail0 and node3 rail0, node1 rail0 and node2 rail0")
}

func TestAPortThatIsSlowWithAllGetsNoSecondRun(t *testing.T) {
	o := soundOutcome(4)
	o.change(2, nobody, func(r *pairtest.Result) { r.GbpsIn = 100 })
	if r := o.report(usualLimits); r.OK || doubtfulRails(r) != nil {
		t.Errorf("the failures are %v, and the doubtful rails %v", r.Failures, doubtfulRails(r))
	}
}

func TestSecondRunsAreSpreadOverFewRounds(t *testing.T) {
	var rails []Pair
	for _, ranks := range []match{{0, 1}, {0, 1}, {2, 3}, {0, 2}, {4, 5}, {0, 3}} {
		rails = append(rails, Pair{End{Rank: ranks[0]}, End{Rank: ranks[1]}})
	}
	for rounds, want := range map[int]string{
		8: "[[[0 1]] [[2 3]] [[0 2]] [[4 5]] [[0 3]]]",
		2: "[[[0 1] [4 5]] [[2 3]]]",
	} {
		if got := fmt.Sprint(spread(rails, rounds)); got != want {
			t.Errorf("the plan for %d rounds is %s, want %s", rounds, got, want)
		}
	}
}

func TestProgressComesAsLinesUnderALauncher(t *testing.T) {
	for launcher, want := range map[string]string{"": "", "Slurm": "checking 3 hosts in 3 rounds\n1 of 3 rounds done\n2 of 3 rounds done\n"} {
		b, outputs := newBed(t, 3, 1), make([]strings.Builder, 3)
		for rank := range b.configs {
			b.configs[rank].Job.Launcher, b.configs[rank].Progress = launcher, &outputs[rank]
		}
		b.runMeasured(func(match, bool) pairtest.Result { return pairtest.Result{} })
		if outputs[0].String() != want || outputs[1].Len()+outputs[2].Len() > 0 {
			t.Errorf("under the launcher %q, rank 0 has printed %q and rank 1 %q", launcher, &outputs[0], &outputs[1])
		}
	}
}
