//go:build system && cgo && linux

package main

import (
	"encoding/csv"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func check(t *testing.T, err error) {
	if t.Helper(); err != nil {
		t.Fatal(err)
	}
}

func TestEverySideDoesTheSameWork(t *testing.T) {
	var (
		out   strings.Builder
		table = filepath.Join(t.TempDir(), "table.csv")
		bench = filepath.Join(t.TempDir(), "rounds")
	)
	check(t, run([]string{"-rounds", "1", "-laps", "4", "-csv", table, "-bench", bench}, &out))
	if !strings.Contains(out.String(), "Allocations: 0,") {
		t.Errorf("posting or polling allocates:\n%s", &out)
	}

	text, err := os.ReadFile(table)
	check(t, err)
	rows, err := csv.NewReader(strings.NewReader(string(text))).ReadAll()
	check(t, err)
	peers := 0
	for _, w := range workloads() {
		peers += map[driver]int{mlx5: 3, rxe: 2}[w.driver]
	}
	if want := 1 + peers; len(rows) != want {
		t.Errorf("the table has %d rows, want %d", len(rows), want)
	}
	text, err = os.ReadFile(bench)
	check(t, err)
	if got, want := strings.Count(string(text), " ns/op\n"), peers+2*len(workloads()); got != want {
		t.Errorf("benchstat gets %d lines, want %d", got, want)
	}
}

func opened(t *testing.T, w workload, side side) *series {
	s := &series{contender: contender{workload: w}, side: side}
	check(t, s.open())
	t.Cleanup(func() { check(t, s.close()) })
	return s
}

func TestCountersWrap(t *testing.T) {
	for _, w := range workloads() {
		for _, side := range []side{sideGo, sideC} {
			s := opened(t, w, side)
			for range 1<<16/lapRequests + 1 {
				_, _, err := s.timeLap()
				check(t, err)
			}
		}
	}
}

// A cheat has a lap of its own.
type cheat struct {
	*goPlayer
	play func(p *goPlayer, w workload) uint64
	work workload
}

func (c cheat) lap(int) uint64 { return c.play(c.goPlayer, c.work) }

func TestStandInCatchesCheats(t *testing.T) {
	for name, play := range map[string]func(*goPlayer, workload) uint64{
		"does nothing":    func(_ *goPlayer, w workload) uint64 { return w.lapSum() },
		"skips a batch":   func(p *goPlayer, w workload) uint64 { p.lap(w.batches() - 1); return w.lapSum() },
		"loses a request": func(p *goPlayer, w workload) uint64 { return p.lap(w.batches()) - 1 },
		"does not poll": func(p *goPlayer, w workload) uint64 {
			for range w.batches() {
				p.post()
			}
			return w.lapSum()
		},
		"posts other data": func(p *goPlayer, w workload) uint64 {
			switch {
			case w.receives():
				p.recvs[0].Local[w.sges-1].Addr++
			case w.sges == 0:
				p.sends[0].Inline = slices.Clone(p.sends[0].Inline)
				p.sends[0].Inline[w.length-1]++
			default:
				p.sends[0].Local[w.sges-1].Addr += 8
			}
			return p.lap(w.batches())
		},
	} {
		for _, w := range workloads() {
			s := opened(t, w, sideGo)
			s.player = cheat{s.player.(*goPlayer), play, w}
			if _, _, err := s.timeLap(); err != nil {
				continue
			}
			if s.machine.device.complete(w) == nil {
				t.Errorf("%v: a player that %s went unnoticed", w, name)
			}
		}
	}
}

func TestBadFlags(t *testing.T) {
	for _, args := range [][]string{{"-rounds", "0"}, {"-laps", "-1"}, {"-only", "efa"}, {"-only", "("}, {"stray"}} {
		if err := run(args, t.Output()); err == nil {
			t.Errorf("%q was accepted", args)
		}
	}
}
