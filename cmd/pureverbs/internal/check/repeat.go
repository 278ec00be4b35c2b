package check

import (
	"cmp"
	"context"
	"slices"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
)

// Pairs that run side by side can share a link between switches. A fabric that spreads its flows by a hash or by
// fixed routes then halves their bandwidth, although nothing is broken, and a busy moment on a host does the same.
// So slow pairs get a second run, in less company.

// minRepeatRounds lets --quick, which has few rounds, thin out its slow pairs too.
const minRepeatRounds = 8

// A match is the ranks of a pair: the leader, and then the follower.
type match [2]int

// repeatSlowPairs runs the rounds that the reporter announces, and adds their results to o.
func (m *member) repeatSlowPairs(ctx context.Context, o *outcome) error {
	var plan [][]match
	err := m.onReporter(ctx, func() {
		o.slowAtFirst = doubtfulRails(o.report(m.config))
		plan = spread(o.slowAtFirst, max(o.schedule.rounds(), minRepeatRounds))
	})
	if err != nil {
		return err
	}
	shown := m.showProgress("repeating the slow pairs", len(plan))
	defer shown.bar.Finish()
	for round := 0; ; round++ {
		var matches []match
		if round < len(plan) {
			matches = plan[round]
		}
		announced, err := exchange(ctx, m, matches)
		if err != nil || len(*announced[m.reporter]) == 0 {
			return err
		}
		partners := map[int]int{}
		for _, ranks := range *announced[m.reporter] {
			partners[ranks[0]], partners[ranks[1]] = ranks[1], ranks[0]
		}
		pairs, err := m.testRound(ctx, o.schedule.rounds()+round, shown, func(rank int) int {
			partner, repeats := partners[rank]
			if _, tests := slices.BinarySearch(m.testers, partner); !repeats || !tests {
				return nobody
			}
			return partner
		})
		if err != nil {
			return err
		}
		o.absent = m.absent()
		for _, pair := range pairs {
			o.addSecondRun(pair)
		}
	}
}

// doubtfulRails returns the slow rails that congestion may explain. It does not explain a port that is slow with three partners or more.
func doubtfulRails(r *Report) (rails []Pair) {
	for _, f := range r.Failures {
		if f.Cause == causeSlow && (f.Suspect == nil || len(f.Pairs) < 3) {
			rails = append(rails, f.Pairs...)
		}
	}
	return rails
}

// spread deals the pairs of hosts of some rails evenly over at most the given number of rounds. It leaves out a pair that fits into none.
func spread(rails []Pair, rounds int) (plan [][]match) {
	type hostInRound struct{ rank, round int }
	plan = make([][]match, rounds)
	dealt, busy := map[match]bool{}, map[hostInRound]bool{}
	for _, rail := range rails {
		ranks := match{rail.A.Rank, rail.B.Rank}
		for i := 0; i < rounds && !dealt[ranks]; i++ {
			round := (len(dealt) + i) % rounds
			if a, b := (hostInRound{ranks[0], round}), (hostInRound{ranks[1], round}); !busy[a] && !busy[b] {
				plan[round] = append(plan[round], ranks)
				dealt[ranks], busy[a], busy[b] = true, true, true
			}
		}
	}
	return slices.DeleteFunc(plan, func(matches []match) bool { return matches == nil })
}

// addSecondRun keeps the better bandwidth of a pair's two runs, and the failures of both. It needs o.pairs sorted.
func (o *outcome) addSecondRun(second pairOutcome) {
	position, found := slices.BinarySearchFunc(o.pairs, second, comparePairs)
	if !found {
		return
	}
	first := &o.pairs[position]
	first.Error = cmp.Or(first.Error, second.Error)
	for _, again := range second.Rails {
		i := slices.IndexFunc(first.Rails, func(r pairtest.Result) bool {
			return r.LeaderPort == again.LeaderPort && r.FollowerPort == again.FollowerPort
		})
		if i < 0 {
			first.Rails = append(first.Rails, again)
			continue
		}
		rail := &first.Rails[i]
		rail.GbpsOut, rail.GbpsIn = max(rail.GbpsOut, again.GbpsOut), max(rail.GbpsIn, again.GbpsIn)
		rail.Checked, rail.Failures = rail.Checked+again.Checked, append(rail.Failures, again.Failures...)
	}
}

// judgeCongestion warns of the rails that have passed only at their second run.
func (r *Report) judgeCongestion(slowAtFirst []Pair) {
	wasSlow := map[Pair]bool{}
	for _, pair := range slowAtFirst {
		wasSlow[pair] = true
	}
	for i := range r.Rails {
		if rail := &r.Rails[i]; wasSlow[rail.pair()] && len(rail.Failures) == 0 {
			r.Warnings = append(r.Warnings, Finding{
				Cause: causeCongestion, Pairs: []Pair{rail.pair()}, Detail: "the rail was slow at first, and fast enough at a second run beside fewer pairs",
				Remedy: "look for other traffic, and for oversubscribed or unevenly used links between the switches",
			})
		}
	}
}
