//go:build kernel

package bench

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// timedLaps follow one lap that warms up.
const timedLaps = 4

// A side is a layer of the library, set up to follow a plan.
type side interface {
	lap() error
	// finish checks that the work of so many laps was done, and frees the queues.
	finish(t testing.TB, laps int)
}

var layers = map[layer]func(t testing.TB, node *testbed.Node, p *plan, singleGoroutine bool) side{
	verbsLayer: newVerbsSide,
	connLayer:  newConnSide,
}

// A run is the timed laps of one side.
type run struct {
	Way  string
	Laps []lap
}

// A lap's times are instructions where the guest counts them. Empty is what reading the clock adds to Elapsed.
type lap struct{ Elapsed, Empty time.Duration }

// least returns the instructions of the shortest lap. Interrupts and other threads only ever
// add instructions, and they are too rare to meet every lap of a run.
func (r run) least() float64 {
	elapsed := slices.MinFunc(r.Laps, func(a, b lap) int { return cmp.Compare(a.Elapsed, b.Elapsed) }).Elapsed
	empty := slices.MinFunc(r.Laps, func(a, b lap) int { return cmp.Compare(a.Empty, b.Empty) }).Empty
	return float64(elapsed - empty)
}

func fastest(runs []run) run {
	return slices.MinFunc(runs, func(a, b run) int { return cmp.Compare(a.least(), b.least()) })
}

// runOurs also returns the allocations in a lap.
func runOurs(t testing.TB, s side) (ours run, allocations int) {
	laps, base := make([]lap, 0, 1+timedLaps), time.Now()
	settle()
	mean := testing.AllocsPerRun(timedLaps, func() { // it adds the lap that warms up
		before := time.Since(base)
		start := time.Since(base)
		err := s.lap()
		laps = append(laps, lap{Elapsed: time.Since(base) - start, Empty: start - before})
		expect.OK(t, err)
	})
	s.finish(t, len(laps))
	return run{Laps: laps[1:]}, int(mean)
}

// settle outlasts the time for which the Go runtime's monitor wakes every few microseconds after
// the blocking system calls of a set-up. It must stay busy, or the monitor would start over.
func settle() {
	for start := time.Now(); time.Since(start) < 30*time.Millisecond; {
		spin() // reading the clock is slow to emulate
	}
}

func spin() {
	for range 10_000 {
	}
}

// requireCountingClock ends the test unless the same instructions keep taking the same time.
func requireCountingClock(t testing.TB) {
	const samples = 20
	seen, most := map[time.Duration]int{}, 0
	settle()
	for range samples {
		start := time.Now()
		spin()
		elapsed := time.Since(start)
		seen[elapsed]++
		if elapsed > 0 {
			most = max(most, seen[elapsed])
		}
	}
	if most <= samples/2 {
		t.Fatalf("the clock does not count instructions (the times of one loop were %v); give the guest --count-instructions", seen)
	}
}
