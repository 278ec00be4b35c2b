package check

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/portcounters"
)

const reportFormat = 1

// A Report is the result of a check, and what --json prints.
type Report struct {
	Format   int      `json:"format"`
	OK       bool     `json:"ok"`
	Launcher string   `json:"launcher,omitempty"`
	Settings Settings `json:"settings"`
	Limits   Limits   `json:"limits"`
	Rounds   int      `json:"rounds"`
	Seconds  float64  `json:"duration_s"`

	Failures []Finding `json:"failures"`
	Warnings []Finding `json:"warnings"`
	// Hosts has an entry for each rank.
	Hosts []Host `json:"hosts"`
	Rails []Rail `json:"rails"`
}

// A Host is one rank's machine.
type Host struct {
	Rank    int    `json:"rank"`
	Name    string `json:"name"`
	State   State  `json:"state"`
	Version string `json:"version,omitempty"` // of pureverbs
	Kernel  string `json:"kernel,omitempty"`
	CPUs    int    `json:"cpus,omitempty"` // that the rank may use
	Ports   []Port `json:"ports,omitempty"`
	// Chosen says that the user has named the devices.
	Chosen bool `json:"chosen,omitempty"`
}

// A State says what part a rank has taken.
type State string

// The states. All but the first two are also the cause of a failure.
const (
	StateTested    State = "tested"
	StateDuplicate State = "duplicate" // a lower rank has tested the same ports
	StateAbsent    State = "absent"    // it has not come
	StateGone      State = "gone"      // it has died, or stopped answering
	StateNoDevice  State = "no_device"
	StateVersion   State = "version" // it speaks another version of the protocol
)

// A Port is a host's end of its rails.
type Port struct {
	pairtest.PortInfo
	RisenErrors []portcounters.Change `json:"risen_errors,omitempty"`
}

func (p Port) isSoftware() bool { return p.PCI == "" }

// An End names a port of a host, or without Port the host.
type End struct {
	Rank int    `json:"rank"`
	Host string `json:"host"`
	Port string `json:"port,omitempty"`
}

func (e End) String() string {
	if e.Port == "" {
		return e.Host
	}
	return e.Host + " " + e.Port
}

// A Pair is the two ends of a rail. A has the lower rank.
type Pair struct {
	A End `json:"a"`
	B End `json:"b"`
}

func (p Pair) String() string {
	if p.A == p.B {
		return p.A.String() + " with itself"
	}
	return p.A.String() + " and " + p.B.String()
}

// A Rail is the result for one port of each of two hosts. A figure that was not measured is 0.
type Rail struct {
	A    End        `json:"a"`
	B    End        `json:"b"`
	GIDA netip.Addr `json:"gid_a,omitzero"`
	GIDB netip.Addr `json:"gid_b,omitzero"`
	MTU  int        `json:"mtu,omitempty"`

	GbpsAToB     float64 `json:"gbps_a_to_b,omitempty"`
	GbpsBToA     float64 `json:"gbps_b_to_a,omitempty"`
	Latency      float64 `json:"latency_us,omitempty"`
	TailLatency  float64 `json:"latency_p99_us,omitempty"`
	CheckedBytes uint64  `json:"checked_bytes"`

	Passed   []string      `json:"passed,omitempty"`
	Failures []RailFailure `json:"failures,omitempty"`
}

func (r *Rail) pair() Pair { return Pair{r.A, r.B} }

// A RailFailure is one test that a rail has failed.
type RailFailure struct {
	Test   string         `json:"test"`
	Cause  pairtest.Cause `json:"cause"`
	Detail string         `json:"detail"`
	Remedy string         `json:"remedy"`
	SeenAt End            `json:"seen_at"`
}

// A Finding is one thing that is wrong, with all the rails that show it.
type Finding struct {
	Cause pairtest.Cause `json:"cause"`
	// Suspect is the host or port that is to blame, where the results single one out.
	Suspect *End   `json:"suspect,omitempty"`
	Pairs   []Pair `json:"pairs,omitempty"`
	// Detail is that of the first pair.
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}

// The causes beside those of package pairtest, and the failed states.
const (
	causeSlow        pairtest.Cause = "slow"
	causeControl     pairtest.Cause = "control"
	causeInterrupted pairtest.Cause = "interrupted"

	// These are only warnings.
	causeLatency    pairtest.Cause = "latency"
	causeCongestion pairtest.Cause = "congestion"
	causeUntested   pairtest.Cause = "untested"
	causeProcessors pairtest.Cause = "processors"
	causeCounters   pairtest.Cause = "counters"
	causeMissing    pairtest.Cause = "missing"
	causeNotice     pairtest.Cause = "notice"
)

// report sorts o.pairs, and changes nothing else that a later call depends on.
func (o *outcome) report(config Config) *Report {
	r := &Report{
		Format: reportFormat, Launcher: config.Job.Launcher, Settings: o.settings, Limits: config.Limits, Rounds: o.schedule.rounds(),
		Failures: []Finding{}, Warnings: []Finding{},
	}
	r.addHosts(o, config.Names)
	slices.SortFunc(o.pairs, comparePairs)
	rails := 0
	for _, pair := range o.pairs {
		rails += len(pair.Rails)
	}
	r.Rails = make([]Rail, 0, rails) // there are millions at 1,000 hosts
	for _, pair := range o.pairs {
		r.addPair(pair)
	}
	r.judgeSpeeds()
	r.Failures = append(r.Failures, blame(r.Rails)...)
	r.judgeCongestion(o.slowAtFirst)
	r.judgePorts()
	r.judgeUntestedPorts()
	r.judgeProcessors()
	if o.interruption != nil {
		r.Failures = append(r.Failures, Finding{
			Cause: causeInterrupted, Detail: fmt.Sprintf("the check has ended after %d of %s: %v", o.roundsDone, count(r.Rounds, "round"), o.interruption),
			Remedy: "run it again; --quick takes less time",
		})
	}
	r.Failures, r.Warnings = merge(r.Failures), merge(r.Warnings)
	r.OK = len(r.Failures) == 0
	return r
}

func (r *Report) end(rank int, port string) End { return End{rank, r.Hosts[rank].Name, port} }

func (r *Report) addPair(p pairOutcome) {
	for _, result := range p.Rails {
		rail := Rail{
			A: r.end(p.leader, result.LeaderPort), B: r.end(p.follower, result.FollowerPort), GIDA: result.LeaderGID, GIDB: result.FollowerGID, MTU: result.MTU,
			GbpsAToB: result.GbpsOut, GbpsBToA: result.GbpsIn, Latency: float64(result.Latency) / 1000, TailLatency: float64(result.TailLatency) / 1000,
			CheckedBytes: result.Checked, Passed: result.Passed,
		}
		if rail.A == rail.B { // the two directions are two measurements of one path
			best := max(rail.GbpsAToB, rail.GbpsBToA)
			rail.GbpsAToB, rail.GbpsBToA = best, best
		}
		for _, warning := range result.Warnings {
			r.Warnings = append(r.Warnings, Finding{Cause: causeNotice, Pairs: []Pair{rail.pair()}, Detail: warning})
		}
		for _, f := range result.Failures {
			seenAt := rail.B
			if f.AtLeader {
				seenAt = rail.A
			}
			rail.Failures = append(rail.Failures, RailFailure{f.Test, f.Cause, f.Detail, f.Remedy, seenAt})
		}
		if p.leader == p.follower && rail.A != rail.B && len(rail.Failures) > 0 && rail.Failures[0].Cause == pairtest.CauseUnreachable {
			r.Warnings = append(r.Warnings, Finding{
				Cause: pairtest.CauseUnreachable, Pairs: []Pair{rail.pair()}, Remedy: rail.Failures[0].Remedy,
				Detail: "two ports of the host do not reach each other, which is as it should be if they are on separate networks",
			})
			continue
		}
		r.Rails = append(r.Rails, rail)
	}
	// A host that is gone has a failure of its own, which explains this one.
	if p.Error != "" && r.Hosts[p.leader].State != StateGone && r.Hosts[p.follower].State != StateGone {
		r.Failures = append(r.Failures, Finding{
			Cause: causeControl, Pairs: []Pair{{r.end(p.leader, ""), r.end(p.follower, "")}},
			Detail: fmt.Sprintf("their rails were not all tested: %s", p.Error),
			Remedy: "let the hosts reach each other over TCP, on any port, at the addresses from which they reach rank 0",
		})
	}
}
