//go:build kernel

package bench

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/counts"
)

var (
	rowsFlag    = flag.String("rows", "", "count the rows whose names match `REGEXP`, and compare them with their record")
	recordFlag  = flag.Bool("record", false, "record the rows of -rows, and also count the verbs without locks")
	profileFlag = flag.Int("profile", 0, "print the instructions of each function on our side, from `N` samples; 2000 is a good number")
	libefaFlag  = flag.String("libefa", "", "on EFA, count the writes, against the libefa in `DIR`")
	lapsFlag    = flag.Bool("laps", false, "print every lap of every side")
)

// A comparison runs rows on a device, in Go and in C.
type comparison struct {
	node     *testbed.Node
	peers    *peers
	lockFree bool // whether the verbs also run without locks, on both sides
}

func newComparison(t testing.TB) comparison {
	node := testbed.One(t)
	return comparison{node: node, peers: newPeers(t, node)}
}

func (c comparison) count(t testing.TB, r row) counts.Row {
	attr, err := c.node.Device.Attr()
	expect.OK(t, err)
	p := r.load.plan(attr.MaxInline)
	each := func(label string, requests int, runs ...run) float64 {
		if *lapsFlag {
			fmt.Printf("  %s: %d\n", label, lapsByWay(runs))
		}
		return fastest(runs).least() / float64(requests)
	}
	ways := c.peers.run(t, r.layer, p)
	result := counts.Row{Name: r.name, Goal: r.goal, Concurrent: r.concurrent(), C: each("C", p.slots, ways...), Way: fastest(ways).Way}

	node := c.node
	if p.late {
		node = withLateCompletions(t, node)
	}
	s := &tallied{side: newSide(t, node, r, p)}
	ours, allocations := runOurs(t, s)
	result.Ours, result.Allocations = each("pureverbs", s.requests(), ours), allocations/float64(s.requests())
	if c.node.Device.Info().Driver == "mlx5" && *rowsFlag != "" && (r.layer == oneWayLayer || r.callers > 1) {
		result.Doorbells = countDoorbells(t, s) / float64(s.requests())
	}
	if *profileFlag > 0 {
		printProfile(t, s, result.Ours, *profileFlag)
	}
	s.finish(t, s.laps)

	if c.lockFree && r.layer == verbsLayer {
		s = &tallied{side: newVerbsSide(t, node, p, true)}
		single, _ := runOurs(t, s)
		s.finish(t, s.laps)
		result.SingleGoroutine = each("SingleGoroutine", p.slots, single)
		result.LockFreeC = each("lock-free C", p.slots, c.peers.runVerbs(t, p, "-l")...)
	}
	return result
}

func lapsByWay(runs []run) (laps [][]int64) {
	for _, r := range runs {
		var elapsed []int64
		for _, l := range r.Laps {
			elapsed = append(elapsed, int64(l.Elapsed))
		}
		laps = append(laps, elapsed)
	}
	return laps
}

const layout = "%-52s %9v %9v %6v %9v %8v %6v %9v  %s\n"

func printRow(result, recorded counts.Row) {
	verdict, before, doorbells := "met", "-", "-"
	if result.Doorbells > 0 {
		doorbells = fmt.Sprintf("%.2f", result.Doorbells)
	}
	if result.Ratio() > result.Goal {
		verdict = "MISS"
	}
	if recorded.C > 0 {
		before = fmt.Sprintf("%.3f", recorded.Ratio())
	}
	fmt.Printf(layout, result.Name, fmt.Sprintf("%.1f", result.Ours), fmt.Sprintf("%.1f", result.C),
		fmt.Sprintf("%.3f", result.Ratio()), fmt.Sprintf("%.1f %s", result.Goal, verdict), before,
		fmt.Sprintf("%.2f", result.Allocations), doorbells, result.Way)
}

// TestCounts fails if a row has no record, or its ratio to C or its allocations are worse than its record allows.
func TestCounts(t *testing.T) {
	if *rowsFlag == "" {
		t.Skip("it needs -rows, in a guest with --count-instructions")
	}
	selected, err := regexp.Compile("(?i)" + *rowsFlag)
	expect.OK(t, err)
	c := newComparison(t)
	driver := c.node.Device.Info().Driver
	if *libefaFlag != "" {
		driver += "-writes"
		t.Setenv("LD_LIBRARY_PATH", *libefaFlag)
	}
	rows := rowsByDriver[driver]
	if !slices.ContainsFunc(namesOf(rows), selected.MatchString) {
		t.Fatalf("no row of %s matches %q; they are %q", driver, *rowsFlag, namesOf(rows))
	}
	recorded, err := counts.Read(recordPath(driver))
	if !*recordFlag || !errors.Is(err, fs.ErrNotExist) {
		expect.OK(t, err)
	}
	requireCountingClock(t)
	c.lockFree = *recordFlag && driver == "mlx5" // librxe and libefa always lock

	fmt.Printf(layout, "instructions for each request", "pureverbs", "C", "ratio", "goal", "recorded", "allocs", "doorbells", "fastest C")
	var current counts.Record
	for _, r := range rows {
		old, found := recorded.Find(r.name)
		result := old
		if selected.MatchString(r.name) {
			t.Run(r.name, func(t *testing.T) {
				result, found = c.count(t, r), true
				printRow(result, old)
			})
		}
		if found {
			current = append(current, result)
		}
	}

	if *recordFlag {
		recorded = current
	}
	for _, result := range current {
		if err := recorded.Judge(result); err != nil {
			t.Error(err)
		}
	}
	if !*recordFlag {
		expect.OK(t, recorded.Covers(namesOf(rows)))
	} else if !t.Failed() {
		expect.OK(t, recorded.Write(recordPath(driver)))
	}
}

// Each side fails unless its data and its completions arrive.
func TestBothSidesRun(t *testing.T) {
	c := newComparison(t)
	c.count(t, row{load: smallSend.inBatchesOf(16)})
	c.count(t, blockingWrite)
}

// An unsignaled request has no completion, so only its data can show that it is missing.
func TestASkippedRequestIsNoticed(t *testing.T) {
	p := smallWrite.inBatchesOf(16).plan(0)
	v := newVerbsSide(t, testbed.One(t), p, false).(*verbsSide)
	v.steps[0].sends = v.steps[0].sends[1:]
	expect.OK(t, v.lap())
	for _, r := range p.requests() {
		if got, want := v.arrived(r, 1), r.slot != 0; got != want {
			t.Errorf("request %d arrived: %v, want %v", r.slot, got, want)
		}
	}
}
