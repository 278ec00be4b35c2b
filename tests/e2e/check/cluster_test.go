//go:build kernel && cluster

package check

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/process"
)

// faulty is the rank whose host or rail a test breaks.
const faulty = 1

// start runs the check on every host, which meet at their management names.
func start(t *testing.T, c *testbed.Cluster, flags string) *process.Process {
	var members string
	for rank := range c.Size {
		members += c.Name(rank) + "\n"
	}
	path := filepath.Join(t.TempDir(), "members")
	expect.OK(t, os.WriteFile(path, []byte(members), 0o600))
	c.Barrier("ready")
	return process.Start(t, fmt.Sprintf("%s --members %s --rank %d %s", command, path, c.Rank, flags))
}

// finish wants the same status on every host, and calls judge on rank 0.
func finish(t *testing.T, c *testbed.Cluster, p *process.Process, status int, judge func(report)) {
	t.Helper()
	output := p.Wait(status)
	if c.Rank == 0 {
		judge(parse(t, output))
	} else if output != "" || status != 0 && !strings.Contains(p.Output(), "the report of rank 0 lists") {
		t.Errorf("rank %d has printed %q", c.Rank, p.Output())
	}
}

func pairs(hosts int) int { return hosts * (hosts - 1) / 2 }

// blamed returns the heading of a failure of all rails of one of the faulty host's devices.
func blamed(c *testbed.Cluster, cause, device string) string {
	var rails []string
	for rank := range c.Size {
		if rank != faulty {
			rails = append(rails, fmt.Sprintf("%s %s to %s %[2]s", c.Name(min(rank, faulty)), device, c.Name(max(rank, faulty))))
		}
	}
	return fmt.Sprintf("%s at %s %s: %s", cause, c.Name(faulty), device, strings.Join(rails, ", "))
}

// dropArriving has the faulty host lose the packets that match a filter. Its devices know nothing of it, as with a fault in a switch.
func dropArriving(t *testing.T, c *testbed.Cluster, netdev string, matches ...string) {
	if c.Rank != faulty {
		return
	}
	script := "tc qdisc add dev " + netdev + " ingress"
	for _, match := range matches {
		script += fmt.Sprintf("\ntc filter add dev %s ingress protocol all u32 match %s action drop", netdev, match)
	}
	testbed.Configure(t, script, "tc qdisc del dev "+netdev+" ingress")
}

func TestCheckPassesOnEveryRail(t *testing.T) {
	c := testbed.JoinCluster(t)
	finish(t, c, start(t, c, ""), 0, func(r report) {
		r.wantPassed(t, 2*pairs(c.Size), append(orderedTests, "connection manager")...)
	})
}

func TestCheckFindsACutRailAndASmallerMTU(t *testing.T) {
	c := testbed.JoinCluster(t)
	// Bits 11 and 12 of the IP header's length are those of packets from 2,048 bytes on.
	dropArriving(t, c, "rail0", "u16 0x0800 0x0800 at 2", "u16 0x1000 0x1000 at 2")
	dropArriving(t, c, "rail1", "u32 0 0")
	finish(t, c, start(t, c, ""), 1, func(r report) {
		r.wantFailures(t,
			failure{blamed(c, "mtu", "rxe0"), "an MTU of 4096 bytes, but the path between them carries packets of only up to 1024", "raise the MTU of every switch"},
			failure{blamed(c, "unreachable", "rxe1"), "10.77.1.", "check the cables"})
		r.wantPassed(t, 2*pairs(c.Size-1))
		if len(r.Hosts[0].Ports[0].RisenErrors) == 0 {
			t.Errorf("no error counter has risen: %+v", r.Hosts[0])
		}
	})
}

func TestCheckFindsASlowRail(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == faulty {
		testbed.Configure(t, "tc qdisc replace dev rail1 root netem limit 100000 rate 3mbit", "tc qdisc del dev rail1 root")
	}
	finish(t, c, start(t, c, "-d rail1 --min-percent 20 --duration 200ms"), 1, func(r report) {
		r.wantFailures(t, failure{blamed(c, "slow", "rxe1"), c.Name(faulty) + " rxe1 sends 0.00", "a rate limit on the path"})
		r.wantPassed(t, pairs(c.Size-1))
	})
}

// awaitTests returns once this host's check has a queue pair, and so is in the middle of a round.
func awaitTests(t *testing.T, p *process.Process) {
	p.Await("it made a queue pair", func() bool { return strings.Contains(testbed.Shell(t, "rdma resource show qp"), "pureverbs") })
}

func TestCheckOutlastsAHungHost(t *testing.T) {
	c := testbed.JoinCluster(t)
	p := start(t, c, "-d rail0")
	if c.Rank == faulty {
		awaitTests(t, p)
		p.Signal(syscall.SIGSTOP)
	} else {
		finish(t, c, p, 1, func(r report) {
			r.wantFailures(t, failure{"gone at " + c.Name(faulty), "kept the others waiting", "whether the host is up"})
			r.wantPassed(t, pairs(c.Size-1))
		})
	}
	c.Barrier("reported")
	if c.Rank == faulty {
		p.Signal(syscall.SIGCONT)
		p.Wait(1)
	}
}

func TestCheckOutlastsADeadHost(t *testing.T) {
	c := testbed.JoinCluster(t)
	p := start(t, c, "-d rail0")
	if c.Rank == faulty {
		awaitTests(t, p)
		p.Signal(syscall.SIGSTOP) // so that it is still in its test when the power goes
	}
	c.CutPower(faulty)
	finish(t, c, p, 1, func(r report) {
		r.wantFailures(t, failure{"gone at " + c.Name(faulty), "not tested", "whether the host is up"})
		r.wantPassed(t, pairs(c.Size-1))
	})
}

// Deleting and adding the device mends what the link's going down does to rxe.
func TestCheckNamesAPortThatIsDown(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == faulty {
		testbed.Configure(t, "ip link set rail1 down", "ip link set rail1 up; rdma link del rxe1; rdma link add rxe1 type rxe netdev rail1")
	}
	finish(t, c, start(t, c, ""), 1, func(r report) {
		r.wantFailures(t, failure{blamed(c, "down", "rxe1"), "port 1 of rxe1 is down", "cable"})
		r.wantPassed(t, pairs(c.Size)+pairs(c.Size-1))
	})
}
