package main

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// A column shows one metric of a Go benchmark.
type column struct {
	heading, unit string
	goal          float64 // if the metric is a ratio that has one
}

// A benchmarkTable has a row for each sub-benchmark. Its block has the benchmark's name.
type benchmarkTable struct {
	firstHeading string
	columns      []column
}

var benchmarkTables = map[string]benchmarkTable{
	"Echo": {"Pause before each request", []column{
		{"Spinning, µs", "spin-µs", 0}, {"Not spinning, µs", "no-spin-µs", 0}, {"Ratio", "spin/no-spin", 1.25}, {"Loopback TCP, µs", "tcp-µs", 0},
	}},
	"Idle": {"Idle streams", []column{{"Percent of a core", "%core", 0}, {"Goroutines", "goroutines", 0}}},
	"Scale": {"Connections", []column{
		{"For a write", "ns/msg", 0}, {"Against one connection", "msg/one-conn", 0}, {"To set one up", "ns/set-up", 0},
	}},
	"ServerMemory": {"Clients × size of each object", []column{{"Server's memory, MiB", "MiB", 0}}},
	"Streams": {"Size", []column{
		{"Stream", "stream-µs", 0}, {"rsockets", "rsockets-blocking-µs", 0}, {"rsockets, not spinning", "rsockets-no-spin-µs", 0},
		{"Ratio", "stream/rsockets", 1}, {"TCP in C", "tcp-c-µs", 0}, {"TCP in Go", "tcp-go-µs", 0},
	}},
	"Wake": {"Waiter/other goroutines", []column{{"Time to wake, µs", "µs/wake", 0}}},
}

// resultLine takes the benchmark, the value or name of the sub-benchmark, and the metrics.
var resultLine = regexp.MustCompile(`(?m)^Benchmark(\w+)/(?:\w+=)?(\S+?)(?:-\d+)?\s+\d+[ \t]+(\d.*)$`)

// benchmarkBlocks makes a table of each benchmark in the output of go test.
func benchmarkBlocks(output string) (blocks, error) {
	tables := map[string]table{}
	for _, match := range resultLine.FindAllStringSubmatch(output, -1) {
		name, metrics := match[1], map[string]string{}
		for words := strings.Fields(match[3]); len(words) >= 2; words = words[2:] {
			metrics[words[1]] = words[0]
		}
		layout, known := benchmarkTables[name]
		if !known {
			return nil, fmt.Errorf("there is no table for Benchmark%s", name)
		}
		headings, row := []string{layout.firstHeading}, []string{match[2]}
		for _, c := range layout.columns {
			value, err := strconv.ParseFloat(metrics[c.unit], 64)
			if err != nil {
				return nil, fmt.Errorf("the %s of Benchmark%s: %w", c.unit, name, err)
			}
			headings, row = append(headings, c.heading), append(row, c.format(value))
		}
		if tables[name] == nil {
			tables[name] = table{headings}
		}
		tables[name] = append(tables[name], row)
	}
	made := blocks{}
	for name, t := range tables {
		made[name] = t.String()
	}
	return made, nil
}

func (c column) format(value float64) string {
	switch {
	case c.goal > 0:
		return against(value, c.goal)
	case value >= 100:
		return grouped(value)
	case value < 10:
		return fmt.Sprintf("%.2f", value)
	}
	return fmt.Sprintf("%.3g", value)
}
