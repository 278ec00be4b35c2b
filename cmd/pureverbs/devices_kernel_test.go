//go:build kernel && linux

package main

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/numa"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestDevicesListsTheGuest(t *testing.T) {
	names, addrs := strings.Split(os.Getenv("PUREVERBS_TEST_DEVICES"), ","), strings.Split(os.Getenv("PUREVERBS_TEST_ADDRS"), ",")
	execute(t.Context(), "devices").want(t, 0, append(names, "active")...)
	execute(t.Context(), "devices", "-v").want(t, 0, append(addrs, "Atomics", "MaxQPs", "MTU 4096")...)
	devices := decodeOutput[[]listedDevice](t, execute(t.Context(), "devices", "--json", "-v"))
	if len(devices) != len(names) {
		t.Fatalf("listed %+v, want %v", devices, names)
	}
	for i, dev := range devices {
		guid, err := os.ReadFile("/sys/class/infiniband/" + names[i] + "/node_guid")
		expect.OK(t, err)
		hasAddr := func(gid listedGID) bool { return gid.Address.String() == addrs[i] && gid.Netdev == dev.Netdev }
		if dev.Name != names[i] || dev.GUID+"\n" != string(guid) || len(dev.Ports) != 1 || !slices.ContainsFunc(dev.Ports[0].GIDs, hasAddr) {
			t.Errorf("listed %+v, want %s with %s and GUID %s", dev, names[i], addrs[i], guid)
		}
	}
}

func TestLinkAddAndDel(t *testing.T) {
	dev := testlink.Rxe(t, "cycled")
	execute(t.Context(), "link", "add", "twin", "cyclednic").want(t, exitFailure, "has an rxe device already")
	execute(t.Context(), "link", "del", dev.Name).want(t, 0)
	execute(t.Context(), "link", "delete", dev.Name).want(t, exitFailure, "no such RDMA device")
	execute(t.Context(), "link", "add", dev.Name, "cyclednic").want(t, 0)
	execute(t.Context(), "devices").want(t, 0, "cyclednic")
}

func TestRenamedDeviceKeepsWorking(t *testing.T) {
	link := testlink.Rxe(t, "before", "10.79.0.1/24")
	link.Rename(t, "mlx5_9") // the name must not choose the provider
	dev, err := uverbs.Open("mlx5_9")
	expect.OK(t, err)
	defer dev.Close()
	link.Rename(t, "after")
	testlink.Rxe(t, "mlx5_9") // an idle one, whose counters must not be read instead

	_, err = measureTopology(t.Context(), dev, firstNode(t), topoOptions{reads: 3}, t.Output())
	expect.OK(t, err)
	if counters, err := dev.Counters(0); counters["sent_pkts"] == 0 || dev.Info().Driver != "rxe" {
		t.Errorf("%+v has the counters %v, %v", dev.Info(), counters, err)
	}
}

func TestTopoOnEveryNode(t *testing.T) {
	nodes, err := numa.Nodes()
	expect.OK(t, err)
	execute(t.Context(), "topo", "-n", "5").want(t, 0, "MEDIAN", "is nearest to")
	got := decodeOutput[topology](t, execute(t.Context(), "topo", "-n", "5", "--load", "--json"))
	if len(got.measured()) != len(nodes) {
		t.Fatalf("measured %+v on the nodes %+v", got, nodes)
	}
	for _, l := range got.Nodes {
		if l.Min <= 0 || l.Median < got.Nodes[got.Nearest].Median || l.LoadBytes == 0 {
			t.Errorf("node %+v, with node %d nearest", l, got.Nearest)
		}
	}
}
