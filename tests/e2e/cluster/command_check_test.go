//go:build kernel && cluster

package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/checkreport"
	"github.com/pureverbs/pureverbs/tests/internal/process"
)

// faulty is the rank whose host or rail a test breaks.
const faulty = 1

// startCheck runs the check on every host, which meet at their management names. The check has time limits of its own.
func startCheck(t *testing.T, c *testbed.Cluster, flags string) *process.Process {
	var members string
	for rank := range c.Size {
		members += c.Name(rank) + "\n"
	}
	path := filepath.Join(t.TempDir(), "members")
	expect.OK(t, os.WriteFile(path, []byte(members), 0o600))
	c.Barrier("ready")
	return process.StartContext(t.Context(), t, fmt.Sprintf("%s --members %s --rank %d %s", checkreport.Command, path, c.Rank, flags))
}

// finishCheck wants the same status on every host, and calls judge on rank 0.
func finishCheck(t *testing.T, c *testbed.Cluster, p *process.Process, status int, judge func(checkreport.Report)) {
	t.Helper()
	output := p.Wait(status)
	if c.Rank == 0 {
		judge(checkreport.Parse(t, output))
	} else if output != "" || status != 0 && !strings.Contains(p.Output(), "the report of rank 0 lists") {
		t.Errorf("rank %d has printed %q", c.Rank, p.Output())
	}
}

func pairsOf(hosts int) int { return hosts * (hosts - 1) / 2 }

// blamedOnFaulty returns the heading of a failure of all rails of one of the faulty host's devices.
func blamedOnFaulty(c *testbed.Cluster, cause, device string) string {
	var rails []string
	for rank := range c.Size {
		if rank != faulty {
			rails = append(rails, fmt.Sprintf("%s %s to %s %[2]s", c.Name(min(rank, faulty)), device, c.Name(max(rank, faulty))))
		}
	}
	return fmt.Sprintf("%s at %s %s: %s", cause, c.Name(faulty), device, strings.Join(rails, ", "))
}

// dropArriving has the faulty host lose the packets that match a filter. Its devices know nothing of it, as with a fault in a switch.
func dropArriving(t *testing.T, c *testbed.Cluster, netdev string, filters ...string) {
	if c.Rank != faulty {
		return
	}
	script := "tc qdisc add dev " + netdev + " ingress"
	for _, filter := range filters {
		script += fmt.Sprintf("\ntc filter add dev %s ingress %s action drop", netdev, filter)
	}
	testbed.Configure(t, script, "tc qdisc del dev "+netdev+" ingress")
}

func TestCheckPassesOnEveryRail(t *testing.T) {
	c := testbed.JoinCluster(t)
	finishCheck(t, c, startCheck(t, c, ""), 0, func(r checkreport.Report) {
		r.WantPassed(t, 2*pairsOf(c.Size), append(checkreport.OrderedTests, "connection manager")...)
	})
}

func TestCheckFindsACutRailAndASmallerMTU(t *testing.T) {
	c := testbed.JoinCluster(t)
	// Bits 11 and 12 of the IP header's length are those of packets from 2,048 bytes on.
	dropArriving(t, c, "rail0", "protocol ip u32 match u16 0x0800 0x0800 at 2", "protocol ip u32 match u16 0x1000 0x1000 at 2")
	dropArriving(t, c, "rail1", "protocol all u32 match u32 0 0")
	finishCheck(t, c, startCheck(t, c, ""), 1, func(r checkreport.Report) {
		r.WantFailures(t,
			checkreport.Failure{Heading: blamedOnFaulty(c, "mtu", "rxe0"), Detail: "an MTU of 4096 bytes, but the path between them carries packets of only up to 1024", Remedy: "raise the MTU of every switch"},
			checkreport.Failure{Heading: blamedOnFaulty(c, "unreachable", "rxe1"), Detail: "10.77.1.", Remedy: "check the cables"})
		r.WantPassed(t, 2*pairsOf(c.Size-1))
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
	finishCheck(t, c, startCheck(t, c, "-d rail1 --min-percent 20 --duration 200ms"), 1, func(r checkreport.Report) {
		r.WantFailures(t, checkreport.Failure{Heading: blamedOnFaulty(c, "slow", "rxe1"), Detail: c.Name(faulty) + " rxe1 sends 0.00", Remedy: "a rate limit on the path"})
		r.WantPassed(t, pairsOf(c.Size-1))
	})
}

// awaitQueuePair returns once this host's check has a queue pair, and so is in the middle of a round.
func awaitQueuePair(t *testing.T, p *process.Process) {
	p.Await("it made a queue pair", func() bool { return strings.Contains(testbed.Shell(t, "rdma resource show qp"), "pureverbs") })
}

func TestCheckOutlastsAHungHost(t *testing.T) {
	c := testbed.JoinCluster(t)
	p := startCheck(t, c, "-d rail0")
	if c.Rank == faulty {
		awaitQueuePair(t, p)
		p.Signal(syscall.SIGSTOP)
	} else {
		finishCheck(t, c, p, 1, func(r checkreport.Report) {
			r.WantFailures(t, checkreport.Failure{Heading: "gone at " + c.Name(faulty), Detail: "kept the others waiting", Remedy: "whether the host is up"})
			r.WantPassed(t, pairsOf(c.Size-1))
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
	p := startCheck(t, c, "-d rail0")
	if c.Rank == faulty {
		awaitQueuePair(t, p)
		p.Signal(syscall.SIGSTOP) // so that it is still in its test when the power goes
	}
	c.CutPower(faulty)
	finishCheck(t, c, p, 1, func(r checkreport.Report) {
		r.WantFailures(t, checkreport.Failure{Heading: "gone at " + c.Name(faulty), Detail: "not tested", Remedy: "whether the host is up"})
		r.WantPassed(t, pairsOf(c.Size-1))
	})
}

// Deleting and adding the device mends what the link's going down does to rxe.
func TestCheckNamesAPortThatIsDown(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == faulty {
		testbed.Configure(t, "ip link set rail1 down", "ip link set rail1 up; rdma link del rxe1; rdma link add rxe1 type rxe netdev rail1")
	}
	finishCheck(t, c, startCheck(t, c, ""), 1, func(r checkreport.Report) {
		r.WantFailures(t, checkreport.Failure{Heading: blamedOnFaulty(c, "down", "rxe1"), Detail: "port 1 of rxe1 is down", Remedy: "cable"})
		r.WantPassed(t, pairsOf(c.Size)+pairsOf(c.Size-1))
	})
}
