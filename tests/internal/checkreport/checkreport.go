// Package checkreport reads the output of `pureverbs check --json` as a user's script would, for the tests of that command.
package checkreport

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

// Command runs each test once. Emulated guests share their processors, so their speeds are not compared.
const Command = "pureverbs check --json --duration 0 --min-percent 0"

// A Report has the keys that tests look at.
type Report struct {
	Format             int
	OK                 bool
	Failures, Warnings []Finding
	Hosts              []struct {
		Name, State, Version, Kernel string
		Ports                        []struct {
			Name, Driver, Firmware string
			RisenErrors            []struct{ Name string } `json:"risen_errors"`
		}
	}
	Rails []struct {
		A, B     End
		Passed   []string
		Failures []struct{ Cause string }
		Out      float64 `json:"gbps_a_to_b"`
		In       float64 `json:"gbps_b_to_a"`
		Latency  float64 `json:"latency_us"`
	}
}

// An End is a port of a host.
type End struct{ Host, Port string }

func (e End) String() string { return strings.TrimSpace(e.Host + " " + e.Port) }

// A Finding is a failure or a warning.
type Finding struct {
	Cause, Detail, Remedy string
	Suspect               *End
	Pairs                 []struct{ A, B End }
}

// Heading is written as in "mtu at node1 rxe0: node0 rxe0 to node1 rxe0, node1 rxe0 to node2 rxe0".
func (f Finding) Heading() string {
	text := f.Cause
	if f.Suspect != nil {
		text += fmt.Sprint(" at ", f.Suspect)
	}
	for i, pair := range f.Pairs {
		text += fmt.Sprintf("%s %v to %v", []string{":", ","}[min(i, 1)], pair.A, pair.B)
	}
	return text
}

// Parse reads a report, and checks its format and its verdict.
func Parse(t *testing.T, output string) (r Report) {
	t.Helper()
	expect.OK(t, json.Unmarshal([]byte(output), &r))
	if r.Format != 1 || r.OK != (len(r.Failures) == 0) {
		t.Errorf("the report is %s", output)
	}
	return r
}

// A Failure is what a test wants: a heading, and a text of the detail and of the remedy.
type Failure struct{ Heading, Detail, Remedy string }

// WantFailures checks that the report has exactly the given failures.
func (r Report) WantFailures(t *testing.T, want ...Failure) {
	t.Helper()
	if !slices.EqualFunc(r.Failures, want, func(got Finding, want Failure) bool {
		return got.Heading() == want.Heading && strings.Contains(got.Detail, want.Detail) && strings.Contains(got.Remedy, want.Remedy)
	}) {
		t.Errorf("the failures are\n%+v\nwant\n%+v", r.Failures, want)
	}
}

// WantPassed checks how many rails have passed, and that each of those was measured and has passed the given tests.
func (r Report) WantPassed(t *testing.T, count int, tests ...string) {
	t.Helper()
	tests = append(tests, "full packet", "UD operations", "many threads", "whole at completion")
	for _, rail := range r.Rails {
		if len(rail.Failures) > 0 {
			continue
		}
		count--
		lacks := func(test string) bool { return !slices.Contains(rail.Passed, test) }
		if slices.ContainsFunc(tests, lacks) || rail.In <= 0 || rail.Out <= 0 || rail.Latency <= 0 {
			t.Errorf("the rail %+v should have figures, and have passed %q", rail, tests)
		}
	}
	if count != 0 {
		t.Errorf("%d more rails should have passed: %+v", count, r.Rails)
	}
}

// OrderedTests are those that rxe and mlx5 have, and EFA lacks.
var OrderedTests = []string{"RC operations", "UC operations", "shared receive queue", "memory windows", "meeting over TCP"}
