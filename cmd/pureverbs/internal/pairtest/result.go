package pairtest

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/work"
)

// A Result is the outcome of one rail.
type Result struct {
	LeaderPort   string     `json:"leader_port"`
	FollowerPort string     `json:"follower_port"`
	LeaderGID    netip.Addr `json:"leader_gid,omitzero"`
	FollowerGID  netip.Addr `json:"follower_gid,omitzero"`
	MTU          int        `json:"mtu,omitempty"`

	// Passed names the tests that have passed, and Checked counts the bytes that the two sides have compared.
	Passed  []string `json:"passed,omitempty"`
	Checked uint64   `json:"checked,omitempty"`
	// Latency is the median of half a round trip, and TailLatency its 99th percentile.
	Latency     time.Duration `json:"latency_ns,omitempty"`
	TailLatency time.Duration `json:"tail_latency_ns,omitempty"`
	// GbpsOut is the bandwidth from the leader to the follower, and GbpsIn that of the other direction.
	GbpsOut float64 `json:"gbps_out,omitempty"`
	GbpsIn  float64 `json:"gbps_in,omitempty"`

	Failures []Failure `json:"failures,omitempty"`
	// Warnings are about tests that could not run, or that passed only at the second attempt.
	Warnings []string `json:"warnings,omitempty"`
}

// A Failure says why a test has failed.
type Failure struct {
	Test   string `json:"test,omitempty"`
	Cause  Cause  `json:"cause"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
	// AtLeader says which of the two hosts has seen what Detail describes.
	AtLeader bool `json:"at_leader,omitempty"`
}

// A Cause is a kind of failure. Its values are in the JSON report.
type Cause string

// The causes for which a rail fails.
const (
	CauseDown        Cause = "down"               // a port is unusable on one host, and works on the other
	CauseNoRoute     Cause = "no_route"           // the ports share no subnet, partition or link layer
	CauseUnreachable Cause = "unreachable"        // not even a small message arrives
	CauseMTU         Cause = "mtu"                // small packets arrive, and full ones do not
	CauseStalled     Cause = "stalled"            // a rail that had worked has stopped answering
	CauseLost        Cause = "lost"               // messages of an unreliable transport do not arrive
	CauseManager     Cause = "connection_manager" // the kernel's connection manager does not connect
	CauseHandshake   Cause = "handshake"          // the library's own handshake does not connect
	CauseRequest     Cause = "request"            // the device has failed a request
	CauseCorrupt     Cause = "corrupt"            // data or a completion is wrong
	CauseIncomplete  Cause = "incomplete"         // a completion was visible before its data
	CauseSetup       Cause = "setup"              // a host could not make what a test needs

	// causeSkipped ends a test that cannot run here. It becomes a warning.
	causeSkipped Cause = "skipped"
)

// A causedError is an error whose cause is known where it arises.
type causedError struct {
	cause Cause
	error
}

func (e causedError) Unwrap() error { return e.error }

func failf(cause Cause, format string, args ...any) error {
	return causedError{cause, fmt.Errorf(format, args...)}
}

func causeOf(err error) Cause {
	if caused, known := errors.AsType[causedError](err); known {
		return caused.cause
	}
	if errors.Is(err, work.StatusRetryExceeded) {
		return CauseStalled
	}
	if _, failed := errors.AsType[work.Status](err); failed {
		return CauseRequest
	}
	return CauseSetup
}

// The names that package rendezvous gives to link layers. The third, "Unspecified", is EFA's.
const (
	ethernet   = "Ethernet"
	infiniBand = "InfiniBand"
)

// remedy says what to do about a cause on a kind of network.
func remedy(cause Cause, linkLayer string) string {
	const (
		report  = "report it to pureverbs with the output of --json"
		compare = "run rdma-core's `ibv_rc_pingpong -c` between the two: if that fails too, update the firmware or replace the card, and otherwise " + report
	)
	pick := func(onEthernet, onInfiniBand, onEFA string) string {
		switch linkLayer {
		case ethernet:
			return onEthernet
		case infiniBand:
			return onInfiniBand
		}
		return onEFA
	}
	switch cause {
	case CauseDown:
		return "check the port's cable and its switch port, and run `pureverbs doctor` on that host; leave out a port that is not meant to work with -d"
	case CauseNoRoute:
		return pick("give both interfaces addresses of one IP version, in one subnet or with a route between them",
			"have the subnet manager put both ports in one partition, with at least one as a full member",
			"an EFA reaches only other EFAs; choose the devices with -d")
	case CauseUnreachable:
		return pick("check the cables, switch ports and VLANs between the two, and let UDP port 4791 through both ways",
			"check the cables and switch ports between the two, and that one subnet manager routes both ports",
			"put both EFAs in one availability zone, and in a security group that allows all traffic to and from the group itself")
	case CauseMTU:
		return pick("raise the MTU of every switch and router on the path to that of the interfaces, or lower theirs with `ip link set DEV mtu N`",
			"have the subnet manager give paths the MTU of their narrowest link", "ask AWS to look at the path between the two instances")
	case CauseStalled:
		return "look for a flapping link, a congested switch or an overloaded host, starting from the error counters; raise --timeout for a rail that is only slow"
	case CauseLost:
		return "the path drops packets; look at the error counters and at the switches' drops" + pick(", and choose a lossless class with --tclass", "", "")
	case CauseManager:
		return "run `pureverbs doctor` on each host with the other's address on this rail; programs that meet over TCP are not affected"
	case CauseHandshake, CauseRequest:
		return "see the kernel log of both hosts; if that explains nothing, " + report
	case CauseCorrupt, CauseIncomplete:
		return "do not trust this rail with data; " + pick(compare, compare, "move to another instance, and if that fails too, "+report)
	}
	return "run `pureverbs doctor` on the host that reports it"
}
