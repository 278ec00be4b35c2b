//go:build kernel

package bench

import (
	"cmp"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
)

// A side is a layer of the library, set up to follow a plan.
type side interface {
	lap() error
	// requests returns the number in a lap.
	requests() int
	// finish checks that the work of so many laps was done.
	finish(t testing.TB, laps int)
}

func newSide(t testing.TB, node *testbed.Node, r row, p *plan) side {
	switch r.layer {
	case verbsLayer:
		return newVerbsSide(t, node, p, false)
	case connLayer:
		return newConnSide(t, node, p, r.callers)
	case doLayer:
		return newBatchSide(t, node, p, (*qp.Conn).Do)
	case startLayer:
		return newBatchSide(t, node, p, startAndWait)
	case roundTripLayer:
		return newRoundTripSide(t, node, p)
	case oneWayLayer:
		return newOneWaySide(t, node, p)
	case pooledMessageLayer, registeredMessageLayer:
		return newMessageSide(t, node, p, r.layer == pooledMessageLayer)
	case objectLayer:
		return newObjectSide(t, node, p)
	case heapLayer:
		return newHeapSide(t, node, p)
	case transferLayer:
		return newTransferSide(t, node, p.first().op, r.traffic)
	case heapBarrierLayer:
		return newBarrierSide(t, p, newHeaps(t, node))
	case groupBarrierLayer:
		return newBarrierSide(t, p, newGroups(t, node))
	}
	panic("the layer of this row has no side: " + r.name)
}

// A tallied side knows how many laps it has run.
type tallied struct {
	side
	laps int
}

func (s *tallied) lap() error {
	s.laps++
	return s.side.lap()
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
func runOurs(t testing.TB, s side) (ours run, allocations float64) {
	laps, base := make([]lap, 0, 1+timedLaps), time.Now()
	// A collection, or the sweep after one, can last for several laps.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	runtime.GC()
	settle()
	allocations = testing.AllocsPerRun(timedLaps, func() { // it adds the lap that warms up
		before := time.Since(base)
		start := time.Since(base)
		err := s.lap()
		laps = append(laps, lap{Elapsed: time.Since(base) - start, Empty: start - before})
		expect.OK(t, err)
	})
	return run{Laps: laps[1:]}, allocations
}

// countDoorbells returns those that the ConnectX model gets in one more lap.
func countDoorbells(t testing.TB, s side) float64 {
	before := doorbellsSoFar(t)
	expect.OK(t, s.lap())
	return float64(doorbellsSoFar(t) - before)
}

// doorbellsSoFar keeps the CPU busy while it asks. The clock of an idle guest would
// jump from timer to timer, until connections probe their peers.
func doorbellsSoFar(t testing.TB) int64 {
	var answered atomic.Bool
	defer answered.Store(true)
	go func() {
		for !answered.Load() {
			spin()
		}
	}()
	counters, err := control.Counters(control.AllQPs)
	expect.OK(t, err)
	return int64(counters.Doorbells)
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
