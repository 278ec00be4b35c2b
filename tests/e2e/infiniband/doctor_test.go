//go:build kernel && infiniband

package infiniband

import (
	"net/netip"
	"os/exec"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/subnet"
	"github.com/pureverbs/pureverbs/uverbs"
)

// doctorAgrees runs a script of programs, and the diagnosis. Both must end as works says.
func doctorAgrees(t *testing.T, peer, script string, works bool, findings ...string) {
	t.Helper()
	var report uverbs.Report
	if peer == "" {
		report = uverbs.Diagnose(t.Context(), netip.Addr{})
	} else {
		report = uverbs.DiagnoseHost(t.Context(), peer)
	}
	testbed.WantFindings(t, report, works, findings...)
	if output, err := exec.CommandContext(testbed.Context(t), "sh", "-ec", script).CombinedOutput(); (err == nil) != works {
		t.Errorf("%s: %v\n%s", script, err, output)
	}
}

func doctorPartitions(t *testing.T, pkeys ...uint16) {
	subnet.Partition(t, 0, pkeys...)
	subnet.Partition(t, 1, pkeys...)
}

func TestDoctorWithoutIPoIB(t *testing.T) {
	doctorPartitions(t, 0x7fff, 0x8001)
	doctorAgrees(t, "", "pureverbs demo", true, "ok partition of mlx5_1: use 0x8001 by default", "ok loopback of mlx5_0: intact", "ok cm: no IP address")

	testbed.Configure(t, "ip link add docmgmt up type dummy; ip address add 10.76.9.1/24 dev docmgmt", "ip link del docmgmt")
	testbed.WantFindings(t, uverbs.DiagnoseHost(t.Context(), "10.76.9.1"), true, "warning route: meet there over TCP, and then use mlx5_0, mlx5_1")

	doctorPartitions(t, 0x7fff)
	doctorAgrees(t, "", "timeout 5 pureverbs demo", false, "failure partition: only a limited member of {0x7fff}")

	subnet.Unplug(t, 0)
	testbed.WantFindings(t, uverbs.Diagnose(t.Context(), netip.Addr{}), false, "failure link of mlx5_0: cable")
}

// The second card's interfaces are in another network namespace, so their addresses are those of a peer.
func TestDoctorWithIPoIB(t *testing.T) {
	doctorPartitions(t, 0x7fff, 0x8001, 0x0002)
	subnet.Partition(t, 1, 0x7fff, 0x8001, 0x8002)
	testbed.Configure(t, "ip netns add docpeer", "ip netns del docpeer")
	subnet.IPoIB(t, `
		for key in 1 2; do
			ip link add link ib0 name own$key type ipoib pkey 0x800$key
			ip link add link ib1 name peer$key type ipoib pkey 0x800$key
		done
		for nic in peer1 peer2 ib1; do ip link set $nic netns docpeer; done
		net=0; for nic in ib1 peer1 peer2; do
			ip -n docpeer address add 10.82.$net.2/24 dev $nic; ip -n docpeer link set $nic up; net=$((net + 1))
		done
		net=0; for nic in ib0 own1 own2; do
			ip address add 10.82.$net.1/24 dev $nic; ip link set $nic up; net=$((net + 1))
		done`, "ib0", "own1", "own2")
	testbed.Await(t, "the peer's carriers", func() bool {
		return testbed.Shell(t, "ip -n docpeer link | grep -c 'BROADCAST.*LOWER_UP' || true") == "3\n"
	})
	rping := func(addr string) string {
		return "ip netns exec docpeer rping -s -a " + addr + " -C 1 & trap \"kill $! || true\" EXIT; pureverbs rping -c -C 1 -a " + addr
	}
	doctorAgrees(t, "10.82.1.2", rping("10.82.1.2"), true, "ok peer of mlx5_0: answered", "ok cm: 10.82.1.1 on own1, and connected")
	doctorAgrees(t, "10.82.2.2", rping("10.82.2.2"), true, "ok peer of mlx5_0: answered", "warning partition: only full members")
	doctorAgrees(t, "10.82.0.2", rping("10.82.0.2"), false, "failure partition: link ib0 name NAME type ipoib pkey 0x8001")
	testbed.WantFindings(t, uverbs.Diagnose(t.Context(), netip.Addr{}), true, "warning partition: 10.82.0.1 on ib0", "ok cm: on own1")
}
