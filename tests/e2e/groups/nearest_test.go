//go:build kernel && mlx5

package groups

import (
	"flag"
	"fmt"
	"os/exec"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/layers"
)

var twoCards = flag.Bool("two-cards", false, "expect two cards and two CPUs")

// twoNodes makes sysfs show each CPU as a NUMA node, which the kernel of a guest with a model cannot have. CPU 0 gets the
// second card and CPU 1 the first, so that neither the order of devices nor that of ranks gives the right answer.
const twoNodes = `
	cd /sys/devices/system
	mount -t tmpfs none node
	mkdir node/node0 node/node1
	echo 0-1 >node/online
	echo 0 >node/node0/cpulist; echo 10 21 >node/node0/distance
	echo 1 >node/node1/cpulist; echo 21 10 >node/node1/distance
	mount --bind node/node0/cpulist /sys/class/infiniband/mlx5_1/device/numa_node
	mount --bind node/node1/cpulist /sys/class/infiniband/mlx5_0/device/numa_node`

func TestMembersTakeTheCardNearestToTheirCPUs(t *testing.T) {
	if !*twoCards && testbed.Role() == "" {
		t.Skip("it needs -two-cards")
	}
	cardOn := []string{"mlx5_1", "mlx5_0"}
	if testbed.Role() != "" {
		var rank int
		_, err := fmt.Sscan(testbed.Role(), &rank)
		expect.OK(t, err)
		device, err := layers.Member(testbed.Context(t), group.Config{Rank: rank, Size: 2, Meeting: "127.0.0.1", Job: t.Name()})
		if err != nil || device != cardOn[rank] {
			t.Errorf("the member on node %d has taken %s, %v", rank, device, err)
		}
		return
	}
	var members []*process
	testbed.Configure(t, twoNodes, "umount /sys/class/infiniband/mlx5_[01]/device/numa_node /sys/devices/system/node")
	taskset, err := exec.LookPath("taskset")
	expect.OK(t, err)
	for node := range cardOn {
		cmd := testbed.Child(t, fmt.Sprint(node))
		cmd.Path, cmd.Args = taskset, append([]string{taskset, "-c", fmt.Sprint(node), cmd.Path}, cmd.Args[1:]...)
		members = append(members, start(t, node, cmd))
	}
	wantSuccess(t, members)
}
