package check

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
)

// soundOutcome is that of hosts with a port of 400 Gb/s and one of 25, on which every rail reaches its link's speed.
func soundOutcome(hosts int) *outcome {
	o := &outcome{schedule: schedule{hosts: hosts}}
	speeds := map[string]float64{"fast": 400, "storage": 25}
	for rank := range hosts {
		host := &Host{Name: fmt.Sprint("n", rank)}
		for _, name := range []string{"fast", "storage"} {
			host.Ports = append(host.Ports, Port{PortInfo: pairtest.PortInfo{Name: name, Driver: "mlx5", PCI: "0000:01:00.0", Gbps: speeds[name]}})
		}
		o.hosts, o.counters = append(o.hosts, host), append(o.counters, nil)
		o.introductions = append(o.introductions, &introduction{Version: wireVersion, Identity: host.Name, Usable: true})
		for leader := range rank {
			pair := pairOutcome{leader: leader, follower: rank}
			for _, p := range host.Ports {
				pair.Rails = append(pair.Rails, pairtest.Result{LeaderPort: p.Name, FollowerPort: p.Name, GbpsOut: p.Gbps, GbpsIn: p.Gbps, Latency: 2 * time.Microsecond})
			}
			o.pairs = append(o.pairs, pair)
		}
	}
	return o
}

// change edits the first rail of the pairs of one host, or of only its pair with another.
func (o *outcome) change(host, other int, edit func(*pairtest.Result)) {
	for _, p := range o.pairs {
		if p.leader == host && (other == nobody || p.follower == other) || p.follower == host && (other == nobody || p.leader == other) {
			edit(&p.Rails[0])
		}
	}
}

var usualLimits = Config{Limits: Limits{MinPercent: 60, MinSoftwarePercent: 20}}

func TestRailsAreComparedWithTheirOwnKind(t *testing.T) {
	r := soundOutcome(4).report(usualLimits)
	wantFindings(t, r.Failures)
	wantFindings(t, r.Warnings)
}

func TestALinkThatHasTrainedDownIsBlamed(t *testing.T) {
	o := soundOutcome(4)
	o.hosts[2].Ports[0].Gbps = 200
	o.change(2, nobody, func(r *pairtest.Result) { r.GbpsIn, r.GbpsOut = 200, 200 })
	r := o.report(usualLimits)
	wantFindings(t, r.Failures, "slow at n2 fast: n0 fast and n2 fast, n1 fast and n2 fast, n2 fast and n3 fast")
	if f := r.Failures[0]; !strings.Contains(f.Detail, "50% of the median of 400") || !strings.Contains(f.Remedy, "runs at 200 Gb/s, and on most hosts at 400") {
		t.Errorf("the failure is %+v", f)
	}
}

func TestOneSlowDirectionBlamesNoPort(t *testing.T) {
	o := soundOutcome(4)
	o.change(1, 3, func(r *pairtest.Result) { r.GbpsIn = 90 })
	o.change(0, 2, func(r *pairtest.Result) { r.Latency *= 10 })
	r := o.report(usualLimits)
	wantFindings(t, r.Failures, "slow: n1 fast and n3 fast")
	wantFindings(t, r.Warnings, "latency: n0 fast and n2 fast")
	if detail := r.Failures[0].Detail; !strings.HasPrefix(detail, "n3 fast sends 90.0 Gb/s to n1 fast") {
		t.Errorf("the detail is %q", detail)
	}
}

func TestSoftwareDevicesMayVaryMore(t *testing.T) {
	o := soundOutcome(4)
	for _, host := range o.hosts {
		host.Ports[0].PCI = ""
	}
	o.change(0, 1, func(r *pairtest.Result) { r.GbpsIn *= 0.4 })
	o.change(2, 3, func(r *pairtest.Result) { r.GbpsIn *= 0.1 })
	wantFindings(t, o.report(usualLimits).Failures, "slow: n2 fast and n3 fast")
}

func TestAMedianOfFewRailsOnlyWarns(t *testing.T) {
	o := soundOutcome(2)
	o.change(0, 1, func(r *pairtest.Result) { r.GbpsIn = 100 })
	r := o.report(usualLimits)
	wantFindings(t, r.Failures)
	wantFindings(t, r.Warnings, "slow: n0 fast and n1 fast")
}

func TestAPortIsNotSlowerThanItself(t *testing.T) {
	o := soundOutcome(1)
	o.pairs = []pairOutcome{{roundResult: roundResult{Rails: []pairtest.Result{{LeaderPort: "fast", FollowerPort: "fast", GbpsOut: 400, GbpsIn: 100}}}}}
	r := o.report(usualLimits)
	wantFindings(t, append(r.Failures, r.Warnings...), "untested at n0 storage")
}

func TestRanksOfOneNameDifferInTheMatrix(t *testing.T) {
	o := soundOutcome(3)
	o.hosts[2].Name = "n1"
	if got := fmt.Sprintf("%q", o.report(usualLimits).Matrices()[0].Rows[0]); got != `["" "n0" "n1 (rank 1)" "n1 (rank 2)"]` {
		t.Errorf("the headings are %s", got)
	}
}

func TestMinGbpsFailsRailsThatAreAllSlow(t *testing.T) {
	r := soundOutcome(3).report(Config{Limits: Limits{MinGbps: 100}})
	wantFindings(t, r.Failures, "slow: n0 storage and n1 storage, n0 storage and n2 storage, n1 storage and n2 storage")
}

func TestAMissingDeviceIsAWarning(t *testing.T) {
	o := soundOutcome(3)
	o.hosts[1].Ports = o.hosts[1].Ports[:1]
	o.pairs = nil
	wantFindings(t, o.report(usualLimits).Warnings, "missing at n1")
}

func TestAPortWithoutARailIsAWarning(t *testing.T) {
	o := soundOutcome(2)
	o.hosts[1].Ports, o.pairs[0].Rails = o.hosts[1].Ports[:1], o.pairs[0].Rails[:1]
	wantFindings(t, o.report(usualLimits).Warnings, "untested at n0 storage")
}

func TestCardsThatAreStressedFromOneCoreAreAWarning(t *testing.T) {
	o := soundOutcome(4)
	for rank, cpus := range []int{64, 2, 1, 1} {
		o.hosts[rank].CPUs = cpus
	}
	o.hosts[3].Ports[0].PCI, o.hosts[3].Ports[1].PCI = "", ""
	warnings := o.report(usualLimits).Warnings
	wantFindings(t, warnings, "processors")
	if detail := warnings[0].Detail; !strings.Contains(detail, "on 2 hosts") || !strings.HasSuffix(detail, "n1 has 2") {
		t.Errorf("the detail is %q", detail)
	}
}

func BenchmarkReportOf1000Hosts(b *testing.B) {
	o := soundOutcome(1000)
	b.ReportAllocs()
	for b.Loop() {
		o.report(usualLimits).Matrices()
	}
}

func TestMatricesShrinkAsHostsGrow(t *testing.T) {
	firstMatrix := func(hosts int) Matrix {
		o := soundOutcome(hosts)
		o.change(0, 1, func(r *pairtest.Result) { r.GbpsOut = 399 })
		o.change(0, 2, func(r *pairtest.Result) { r.Failures = []pairtest.Failure{{Cause: pairtest.CauseMTU}} })
		return o.report(usualLimits).Matrices()[0]
	}
	const wide = `[["" "n0" "n1" "n2"] ["n0" "-" "399 (2.00)" "FAIL: mtu"] ["n1" "400 (2.00)" "-" "400 (2.00)"] ["n2" "FAIL: mtu" "400 (2.00)" "-"]]`
	if got := fmt.Sprintf("%q", firstMatrix(3).Rows); got != wide {
		t.Errorf("the matrix of 3 hosts is %s", got)
	}
	if got := fmt.Sprintf("%q", firstMatrix(12).Rows[:2]); got != `[["RANK" "HOST" "012345678901"] ["0" "n0" " .X........."]]` {
		t.Errorf("the matrix of 12 hosts starts with %s", got)
	}
	if m := firstMatrix(maxNarrow + 1); m.Rows != nil || m.Title != "fast: median 400 Gb/s and 2.00 µs, worst 399 Gb/s and 2.00 µs" {
		t.Errorf("the matrix of many hosts is %+v", m)
	}
}
