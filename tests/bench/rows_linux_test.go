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
	rowsFlag   = flag.String("rows", "", "count the rows whose names match `REGEXP`, and compare them with their record")
	recordFlag = flag.Bool("record", false, "record the rows of -rows, or all, and also count them without locks")
	lapsFlag   = flag.Bool("laps", false, "print every lap of every side")
)

func TestMain(m *testing.M) { testbed.Main(m) }

// A comparison runs rows on a device, in Go and in C.
type comparison struct {
	node      *testbed.Node
	c         *twin
	lockFreeC *twin // if set, both sides also run without locks
}

func (c comparison) count(t testing.TB, r row) counts.Row {
	attr, err := c.node.Device.Attr()
	expect.OK(t, err)
	p := r.load.plan(attr.MaxInline)
	each := func(label string, runs ...run) float64 {
		if *lapsFlag {
			fmt.Printf("  %s: %d\n", label, lapsByWay(runs))
		}
		return fastest(runs).least() / float64(p.slots)
	}
	ours, allocations := runOurs(t, layers[r.layer](t, c.node, p, false))
	ways := c.c.run(t, p)
	result := counts.Row{
		Name: r.name, Goal: r.goal, Allocations: allocations,
		Ours: each("pureverbs", ours), C: each("C", ways...), Way: fastest(ways).Way,
	}
	if c.lockFreeC != nil && r.layer == verbsLayer {
		single, _ := runOurs(t, newVerbsSide(t, c.node, p, true))
		result.SingleGoroutine, result.LockFreeC = each("SingleGoroutine", single), each("lock-free C", c.lockFreeC.run(t, p)...)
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

const layout = "%-50s %9v %9v %6v %5v %8v %6v  %s\n"

func printRow(result, recorded counts.Row) {
	verdict, before := "met", "-"
	if result.Ratio() > result.Goal {
		verdict = "MISS"
	}
	if recorded.C > 0 {
		before = fmt.Sprintf("%.3f", recorded.Ratio())
	}
	fmt.Printf(layout, result.Name, fmt.Sprintf("%.1f", result.Ours), fmt.Sprintf("%.1f", result.C),
		fmt.Sprintf("%.3f", result.Ratio()), verdict, before, result.Allocations, result.Way)
}

// TestCounts fails if a row allocates, has no record, or has a ratio to C that is more than 5% worse than its record.
func TestCounts(t *testing.T) {
	if *rowsFlag == "" && !*recordFlag {
		t.Skip("it needs -rows or -record, in a guest with --count-instructions")
	}
	selected, err := regexp.Compile("(?i)" + *rowsFlag)
	expect.OK(t, err)
	node := testbed.One(t)
	driver := node.Device.Info().Driver
	rows := rowsByDriver[driver]
	if !slices.ContainsFunc(namesOf(rows), selected.MatchString) {
		t.Fatalf("no row of %s matches %q; they are %q", driver, *rowsFlag, namesOf(rows))
	}
	recorded, err := counts.Read(recordPath(driver))
	if !*recordFlag || !errors.Is(err, fs.ErrNotExist) {
		expect.OK(t, err)
	}
	requireCountingClock(t)
	c := comparison{node: node, c: startTwin(t, node)}
	if *recordFlag && driver == "mlx5" { // librxe always locks
		c.lockFreeC = startTwin(t, node, "-l")
	}

	fmt.Printf(layout, "instructions for each request", "pureverbs", "C", "ratio", "goal", "recorded", "allocs", "fastest C")
	var current counts.Record
	for _, r := range rows {
		old, found := recorded.Find(r.name)
		if !selected.MatchString(r.name) {
			if found {
				current = append(current, old)
			}
			continue
		}
		result := c.count(t, r)
		current = append(current, result)
		printRow(result, old)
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
	node := testbed.One(t)
	c := comparison{node: node, c: startTwin(t, node)}
	c.count(t, row{load: smallSend.inBatchesOf(16)})
	c.count(t, blockingWrite)
}
