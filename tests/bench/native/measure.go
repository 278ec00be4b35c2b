//go:build system && cgo && linux

package main

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
)

// A side is a column of the results.
type side string

const (
	sideGo       side = "pureverbs"
	sideSingle   side = "pureverbs-single" // with SingleGoroutine
	sideC        side = "C"
	sideLockFree side = "C-lock-free"
	sideCgo      side = "cgo"
)

var sides = []side{sideC, sideGo, sideSingle, sideCgo, sideLockFree}

func (s side) ours() bool { return s == sideGo || s == sideSingle }

// A series is a contender's times in nanoseconds for each request, one for each round.
type series struct {
	contender
	side           side
	calls          cCalls
	times, standIn []float64
}

func (s *series) String() string {
	if s.side.ours() {
		return fmt.Sprintf("%v/side=%s", s.workload, s.side)
	}
	return fmt.Sprintf("%v/side=%s/calls=%v", s.workload, s.side, s.calls)
}

// lineUp returns every way to do a workload.
func lineUp(w workload) []*series {
	all := []*series{{side: sideGo}, {side: sideSingle}}
	for _, side := range []side{sideC, sideCgo, sideLockFree} {
		for _, calls := range []cCalls{{}, {iterator: true}, {builder: true}, {builder: true, iterator: true}} {
			calls.lockFree = side == sideLockFree
			// Receives have one call, and librxe has no mode without locks.
			if (!calls.builder || !w.receives()) && (!calls.lockFree || w.driver != rxe) {
				all = append(all, &series{side: side, calls: calls})
			}
		}
	}
	for _, s := range all {
		s.workload = w
	}
	return all
}

func (s *series) open() (err error) {
	s.machine = newMachine(s.workload.driver)
	if s.side.ours() {
		s.player, err = openGo(s.machine, s.workload, s.side == sideSingle)
	} else {
		var c cPlayer
		c, err = openC(s.machine, s.workload, s.calls)
		s.player = c
		if s.side == sideCgo {
			s.player = cgoPlayer{c}
		}
	}
	if err != nil {
		return err
	}
	if err := s.begin(); err != nil {
		return errors.Join(err, s.close())
	}
	return nil
}

// round adds one time, from queues of its own: where memory happens to lie changes
// a time by several percent. From it goes that of a lap without requests, which is
// the clock and, for C, the way there and back.
func (s *series) round(laps int) (err error) {
	if err := s.open(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.close()) }()
	full, empty, standIn := make([]float64, laps), make([]float64, laps), make([]float64, laps)
	for i := range laps {
		player, rest, err := s.timeLap()
		if err != nil {
			return err
		}
		idle, _ := s.clock(0)
		full[i], empty[i], standIn[i] = float64(player), float64(idle), float64(rest)
	}
	s.times = append(s.times, (midmean(full)-midmean(empty))/lapRequests)
	s.standIn = append(s.standIn, midmean(standIn)/lapRequests)
	return nil
}

// allocations returns those of a lap. Like testing.AllocsPerRun it rounds down,
// since the count is the whole process's.
func (s *series) allocations() (_ uint64, err error) {
	const laps = 32
	if err := s.open(); err != nil {
		return 0, err
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for i := 0; i < laps && err == nil; i++ {
		_, _, err = s.timeLap()
	}
	runtime.ReadMemStats(&after)
	return (after.Mallocs - before.Mallocs) / laps, errors.Join(err, s.close())
}

// A result is a workload's series.
type result struct {
	workload    workload
	series      []*series
	allocations uint64 // of package uverbs, in a lap
}

// measure interleaves the rounds, so that what else the machine does hits all sides alike.
func measure(list []workload, rounds, laps int) ([]result, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	results := make([]result, len(list))
	for i, w := range list {
		results[i] = result{workload: w, series: lineUp(w)}
		for _, s := range results[i].series {
			if !s.side.ours() {
				continue
			}
			count, err := s.allocations()
			if err != nil {
				return nil, fmt.Errorf("%v: %w", s, err)
			}
			results[i].allocations += count
		}
	}
	for round := range rounds {
		for _, r := range results {
			for i := range r.series {
				s := r.series[(i+round)%len(r.series)]
				if err := s.round(laps); err != nil {
					return nil, fmt.Errorf("%v: %w", s, err)
				}
			}
		}
	}
	return results, nil
}

// fastest returns the series of a side with the lowest median, or nil if the side has none.
func (r result) fastest(side side) (best *series) {
	for _, s := range r.series {
		if s.side == side && (best == nil || median(s.times) < median(best.times)) {
			best = s
		}
	}
	return best
}

// ratio returns the median, over the rounds, of one side's time by another's.
func (r result) ratio(ours, peer side) float64 {
	ratios := slices.Clone(r.fastest(ours).times)
	for i, theirs := range r.fastest(peer).times {
		ratios[i] /= theirs
	}
	return median(ratios)
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// midmean is the mean of the middle half. It ignores laps that were cold or
// interrupted, and unlike a median it is finer than the clock's tick.
func midmean(values []float64) (mean float64) {
	middle := slices.Sorted(slices.Values(values))[len(values)/4 : len(values)-len(values)/4]
	for _, value := range middle {
		mean += value / float64(len(middle))
	}
	return mean
}
