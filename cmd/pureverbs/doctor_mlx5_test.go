//go:build kernel && mlx5 && linux

package main

import (
	"os/exec"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func TestDoctorNamesTheAdapterWithoutADriver(t *testing.T) {
	mustRun := func(program string, args ...string) {
		if out, err := exec.Command(program, args...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", program, err, out)
		}
	}
	pci := listedInfo(t, "mlx5_0").PCI
	mustRun("rmmod", "mlx5_ib")
	defer mustRun("mlx5-up")
	doctor(t).wantFinding(t, 1, "failure modules", "adapter at "+pci, "modprobe mlx5_ib")
}

// addPod gives a new network namespace the address 10.79.3.1 on a macvlan of eth0.
func addPod(t *testing.T) {
	testbed.Configure(t, `ip netns add pod; ip link add link eth0 name net1 netns pod address 02:00:00:00:03:01 type macvlan
		ip -n pod address add 10.79.3.1/24 dev net1; ip -n pod link set net1 up; ip -n pod link set lo up`,
		"ip -n pod link del net1; ip netns del pod")
	awaitGIDs(t, "0a4f:0301")
}

// pingPod has a client ping a server in the pod. prefix goes before the client's command.
func pingPod(t *testing.T, prefix string) {
	testbed.Shell(t, "ip netns exec pod timeout 30 pureverbs rping -s -a 10.79.3.1 -C 1 &\n"+prefix+" timeout 30 pureverbs rping -c -a 10.79.3.1 -C 1; wait $!")
}

// Unlike Soft-RoCE, hardware works from a pod's own interface.
func TestDoctorInAMacvlanPod(t *testing.T) {
	addPod(t)
	got := outcome{stdout: testbed.Shell(t, "ip netns exec pod pureverbs doctor --json")}
	got.wantFinding(t, 0, "ok gid mlx5_0", "10.79.3.1")
	got.wantFinding(t, 0, "ok cm mlx5_0", "10.79.3.1 on net1")
	pingPod(t, "ip netns exec pod")
}

// The pod stands for another host. The model carries no ARP, so each is told its neighbor.
func TestDoctorInAVRF(t *testing.T) {
	addPod(t)
	testbed.Configure(t, `ip link add blue up type vrf table 91
		ip link add link eth0 name fabric address 02:00:00:00:03:02 master blue up type macvlan
		ip address add 10.79.3.2/24 dev fabric
		ip neighbor add 10.79.3.1 lladdr 02:00:00:00:03:01 dev fabric
		ip -n pod neighbor add 10.79.3.2 lladdr 02:00:00:00:03:02 dev net1`, "ip link del fabric; ip link del blue")
	awaitGIDs(t, "0a4f:0302")
	got := doctor(t, "10.79.3.1")
	got.wantFinding(t, 0, "ok peer mlx5_0", "10.79.3.1")
	got.wantFinding(t, 0, "warning loopback mlx5_0", "10.79.3.2 on fabric is in a VRF")
	pingPod(t, "")
}

// awaitGIDs waits for an address's entries of both versions of RoCE.
func awaitGIDs(t *testing.T, hex string) {
	testbed.Await(t, "the GIDs of "+hex, func() bool {
		return testbed.Shell(t, "cat /sys/class/infiniband/mlx5_0/ports/1/gids/* | grep -c "+hex+" || true") == "2\n"
	})
}
