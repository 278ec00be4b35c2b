//go:build system && cgo && linux

package main

import (
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// goal returns the most that our time may be of a side's, or 0 if there is no goal.
func (w workload) goal(side side) float64 {
	switch {
	case side == sideC && w.driver == rxe:
		return 0.8
	case side == sideC && w.batch == 1:
		return 1.0
	case side == sideC:
		return 0.7
	case side == sideCgo && w.driver == mlx5 && w.batch == 1:
		return 0.4
	}
	return 0
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "MISSED"
}

// table has a heading, and a row for each workload and peer. The columns
// named single repeat those before them with SingleGoroutine set.
func table(results []result) [][]string {
	rows := [][]string{strings.Fields("driver request batch signalled peer peer_ns goal ns ratio verdict single_ns single_ratio single_verdict peer_calls")}
	for _, side := range []side{sideC, sideCgo, sideLockFree} {
		for _, r := range results {
			peer, w, goal := r.fastest(side), r.workload, "-"
			if peer == nil {
				continue
			}
			if most := w.goal(side); most != 0 {
				goal = fmt.Sprintf("%.1f", most)
			}
			rows = append(rows, slices.Concat(
				[]string{string(w.driver), w.name, strconv.Itoa(w.batch), strconv.Itoa(w.completions()), string(side), fmt.Sprintf("%.1f", median(peer.times)), goal},
				r.compare(sideGo, side), r.compare(sideSingle, side), []string{peer.calls.String()}))
		}
	}
	return rows
}

// compare returns our time, its ratio to the peer's, and the verdict.
func (r result) compare(ours, peer side) []string {
	ratio, outcome := r.ratio(ours, peer), "-"
	if most := r.workload.goal(peer); most != 0 {
		outcome = verdict(ratio <= most)
	}
	return []string{fmt.Sprintf("%.1f", median(r.fastest(ours).times)), fmt.Sprintf("%.3f", ratio), outcome}
}

func writeText(out io.Writer, results []result) error {
	columns := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, row := range table(results) {
		fmt.Fprintln(columns, strings.Join(row, "\t"))
	}
	var (
		allocations  uint64
		ours, theirs []float64
	)
	for _, r := range results {
		allocations += r.allocations
		ours, theirs = append(ours, r.fastest(sideGo).standIn...), append(theirs, r.fastest(sideC).standIn...)
	}
	fmt.Fprintf(columns, "\nTimes are for each request, post and poll together; \"single\" is with SingleGoroutine.\nAllocations: %d, goal 0, %s.\n", allocations, verdict(allocations == 0))
	fmt.Fprintf(columns, "The stand-in, outside those times: %.1f ns for pureverbs, %.1f ns for C.\n", median(ours), median(theirs))
	return columns.Flush()
}

func writeCSV(out io.Writer, results []result) error {
	return csv.NewWriter(out).WriteAll(table(results))
}

// writeRounds writes each side's fastest series in the format of Go's benchmarks, for benchstat.
func writeRounds(out io.Writer, results []result) error {
	var text strings.Builder
	for _, r := range results {
		for _, side := range sides {
			if s := r.fastest(side); s != nil {
				for _, ns := range s.times {
					fmt.Fprintf(&text, "BenchmarkNative/%v/side=%s %d %.3f ns/op\n", r.workload, side, lapRequests, ns)
				}
			}
		}
	}
	_, err := io.WriteString(out, text.String())
	return err
}
