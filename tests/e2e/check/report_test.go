//go:build kernel

package check

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// command runs each test once. Emulated guests share their processors, so their speeds are not compared.
const command = "pureverbs check --json --duration 0 --min-percent 0"

// A report is the output of --json, as a user's script would read it.
type report struct {
	Format             int
	OK                 bool
	Failures, Warnings []finding
	Hosts              []struct {
		Name, State, Version, Kernel string
		Ports                        []struct {
			Name, Driver, Firmware string
			RisenErrors            []struct{ Name string } `json:"risen_errors"`
		}
	}
	Rails []struct {
		A, B     end
		Passed   []string
		Failures []struct{ Cause string }
		Out      float64 `json:"gbps_a_to_b"`
		In       float64 `json:"gbps_b_to_a"`
		Latency  float64 `json:"latency_us"`
	}
}

type end struct{ Host, Port string }

func (e end) String() string { return strings.TrimSpace(e.Host + " " + e.Port) }

type finding struct {
	Cause, Detail, Remedy string
	Suspect               *end
	Pairs                 []struct{ A, B end }
}

// heading is written as in "mtu at node1 rxe0: node0 rxe0 to node1 rxe0, node1 rxe0 to node2 rxe0".
func (f finding) heading() string {
	text := f.Cause
	if f.Suspect != nil {
		text += fmt.Sprint(" at ", f.Suspect)
	}
	for i, pair := range f.Pairs {
		text += fmt.Sprintf("%s %v to %v", []string{":", ","}[min(i, 1)], pair.A, pair.B)
	}
	return text
}

func parse(t *testing.T, output string) (r report) {
	t.Helper()
	expect.OK(t, json.Unmarshal([]byte(output), &r))
	if r.Format != 1 || r.OK != (len(r.Failures) == 0) {
		t.Errorf("the report is %s", output)
	}
	return r
}

// A failure is what a test wants: a heading, and a text of the detail and of the remedy.
type failure struct{ heading, detail, remedy string }

func (r report) wantFailures(t *testing.T, want ...failure) {
	t.Helper()
	if !slices.EqualFunc(r.Failures, want, func(got finding, want failure) bool {
		return got.heading() == want.heading && strings.Contains(got.Detail, want.detail) && strings.Contains(got.Remedy, want.remedy)
	}) {
		t.Errorf("the failures are\n%+v\nwant\n%+v", r.Failures, want)
	}
}

// wantPassed checks how many rails have passed, and that each of those was measured and has passed the given tests.
func (r report) wantPassed(t *testing.T, count int, tests ...string) {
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

// orderedTests are those that rxe and mlx5 have, and EFA lacks.
var orderedTests = []string{"RC operations", "UC operations", "shared receive queue", "memory windows", "meeting over TCP"}
