package main

import (
	"encoding/csv"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// A timing is a line of a table of tests/bench/native: one workload against one peer, in one run.
type timing struct {
	driver, request, peer  string
	shape                  shape
	ns, ratio, singleRatio float64
}

// A shape is the requests of a batch, and how many of them are signalled.
type shape struct{ batch, signalled int }

var (
	alone        = shape{1, 1}
	lastSignaled = shape{16, 1}
	allSignaled  = shape{16, 16}
)

type timings []timing

func readTimings(pattern string) (all timings, runs int, err error) {
	paths, err := filepath.Glob(pattern)
	if err != nil || len(paths) == 0 {
		return nil, 0, fmt.Errorf("no file is named like %s", pattern)
	}
	for _, path := range paths {
		text, err := readText(path)
		if err != nil {
			return nil, 0, err
		}
		lines, err := csv.NewReader(strings.NewReader(text)).ReadAll()
		if err != nil {
			return nil, 0, fmt.Errorf("%s: %w", path, err)
		}
		for i := 1; i < len(lines); i++ {
			t, err := parseTiming(lines[0], lines[i])
			if err != nil {
				return nil, 0, fmt.Errorf("%s:%d: %w", path, i+1, err)
			}
			all = append(all, t)
		}
	}
	return all, len(paths), nil
}

func parseTiming(header, cells []string) (t timing, err error) {
	byName := map[string]string{}
	for i, name := range header {
		byName[name] = cells[i]
	}
	number := func(name string) float64 {
		value, parseErr := strconv.ParseFloat(byName[name], 64)
		if parseErr != nil {
			err = fmt.Errorf("column %s: %w", name, parseErr)
		}
		return value
	}
	t = timing{
		driver: byName["driver"], request: byName["request"], peer: byName["peer"],
		shape: shape{int(number("batch")), int(number("signalled"))},
		ns:    number("ns"), ratio: number("ratio"), singleRatio: number("single_ratio"),
	}
	return t, err
}

func (ts timings) where(keep func(timing) bool) timings {
	return slices.DeleteFunc(slices.Clone(ts), func(t timing) bool { return !keep(t) })
}

func (ts timings) of(driver, peer string) timings {
	return ts.where(func(t timing) bool { return t.driver == driver && t.peer == peer })
}

func (ts timings) in(s shape) timings { return ts.where(func(t timing) bool { return t.shape == s }) }

func (ts timings) named(request string) timings {
	return ts.where(func(t timing) bool { return t.request == request })
}

func (ts timings) requests() (names []string) {
	for _, t := range ts {
		if !slices.Contains(names, t.request) {
			names = append(names, t.request)
		}
	}
	return names
}

func ratio(t timing) float64       { return t.ratio }
func singleRatio(t timing) float64 { return t.singleRatio }

// spans returns the range of a value for each shape.
func (ts timings) spans(label string, value func(timing) float64) []string {
	row := []string{label}
	for _, s := range []shape{alone, lastSignaled, allSignaled} {
		cell := "none"
		if values := collect(ts.in(s), value); len(values) > 0 {
			cell = span(values)
		}
		row = append(row, cell)
	}
	return row
}

func shapeHeading(first string) []string {
	return []string{first, "Alone", "In 16s, the last signaled", "In 16s, all signaled"}
}

// timedBlocks returns the summary for the page, and a record with a line for each request.
func timedBlocks(dir string) (_ blocks, record string, err error) {
	stock, runs, err := readTimings(filepath.Join(dir, "stock-*.csv"))
	if err != nil {
		return nil, "", err
	}
	unfenced, _, err := readTimings(filepath.Join(dir, "unfenced-*.csv"))
	if err != nil {
		return nil, "", err
	}
	mlx5, rxe, lockFree := stock.of("mlx5", "C"), stock.of("rxe", "C"), stock.of("mlx5", "C-lock-free")
	fence, err := fenceShare(mlx5.in(allSignaled), unfenced.of("mlx5", "C").in(allSignaled))
	if err != nil {
		return nil, "", err
	}
	nanoseconds := collect(mlx5.in(alone), func(t timing) float64 { return t.ns })
	if len(nanoseconds) == 0 {
		return nil, "", fmt.Errorf("the tables in %s have no lone request on mlx5", dir)
	}

	byRequest := table{shapeHeading(fmt.Sprintf("Ratio to thread-safe C, over %d runs", runs))}
	for _, ts := range []timings{mlx5, rxe} {
		for _, request := range ts.requests() {
			byRequest = append(byRequest, ts.named(request).spans(ts[0].driver+" "+request, ratio))
		}
	}
	byRequest = append(byRequest, mlx5.spans("mlx5, all requests, with SingleGoroutine", singleRatio), rxe.spans("rxe, all requests, with SingleGoroutine", singleRatio))
	summary := table{
		shapeHeading(fmt.Sprintf("Over %d runs", runs)),
		mlx5.spans("mlx5", ratio),
		lockFree.spans("mlx5, against lock-free C", ratio),
		lockFree.spans("mlx5, both lock-free", singleRatio),
		stock.of("mlx5", "cgo").spans("mlx5, against cgo", ratio),
		rxe.spans("rxe", ratio),
	}
	return blocks{
		"timed": fmt.Sprintf("%v\nA lone request on mlx5 took pureverbs %.0f to %.0f ns.", summary, slices.Min(nanoseconds), slices.Max(nanoseconds)),
		"fence": fence,
	}, byRequest.tsv(), nil
}

// fenceShare says how much of our lead over C goes when C has no fences. It works
// from ratios, since the two were timed in different runs of a machine whose speed varies.
func fenceShare(stock, unfenced timings) (string, error) {
	var lead, leadWithout float64
	for _, request := range stock.requests() {
		without := collect(unfenced.named(request), ratio)
		if len(without) == 0 {
			return "", fmt.Errorf("%s was not timed without fences", request)
		}
		lead += 1/median(collect(stock.named(request), ratio)) - 1
		leadWithout += 1/median(without) - 1
	}
	if lead <= 0 {
		return "", fmt.Errorf("the %d timings of batches with every request signalled show no lead", len(stock))
	}
	return fmt.Sprintf("Against a libmlx5 without those fences, the last column is %s, so they make %.0f%% of our lead there.",
		span(collect(unfenced, ratio)), 100*(1-leadWithout/lead)), nil
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
