package conformance

import (
	"context"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestDeviceDescribesItself(t *testing.T) {
	onEveryKernelInterface(t, func(t *testing.T, node, _ *testbed.Node) {
		info, attr, port := node.Device.Info(), must(node.Device.Attr())(t), must(node.Device.Port(0))(t)
		if info.Err != nil || !info.Active || info.Ports != attr.Ports || isSoftware(node) != capsOf(node).Software {
			t.Errorf("info %+v", info)
		}
		// The connection manager knows a device by its GUID.
		if features := node.Device.Features(); features.Ordered != node.Device.Supports(uverbs.RC) || features.Ordered && info.GUID == 0 {
			t.Errorf("features %+v with the GUID %#x", features, info.GUID)
		}
		if attr.MaxQPs < 1 || attr.MaxDepth < 128 || attr.MaxSGE < 2 || attr.MaxCQSize < 256 || attr.Vectors < 1 {
			t.Errorf("limits %+v", attr)
		}
		if port.State != uverbs.PortActive || port.MTU < 256 || port.MTU > port.MaxMTU {
			t.Errorf("port %+v", port)
		}
		gids := must(node.Device.GIDs(0))(t)
		isOwn := func(gid uverbs.GID) bool { return gid.Addr == node.Addr.WithZone("") && gid.Netdev == info.Netdev }
		if port.Ethernet && !slices.ContainsFunc(gids, isOwn) {
			t.Errorf("the GIDs %v lack %v on %s", gids, node.Addr, info.Netdev)
		}
	})
}

func TestDevicesAreFoundByNameInterfaceAndPeer(t *testing.T) {
	node := testbed.One(t)
	info := node.Device.Info()
	if info.Netdev == "" {
		t.Skip("the device has no network interface")
	}
	equal(t, "the device on the interface", testbed.Open(t, node.System, info.Netdev).Name, node.Name)
	if !testbed.Real() {
		return
	}
	if listed := must(uverbs.Devices())(t); !slices.Contains(listed, info) {
		t.Errorf("%+v is not among %+v", info, listed)
	}
	device := must(uverbs.OpenFor(node.Addr))(t)
	defer device.Close()
	equal(t, "the device for its own address", device.Name(), node.Name)
}

func TestCountersFollowTraffic(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	before := must(b.Device.Counters(0))(t)
	if len(before) == 0 {
		t.Fatal("the device has no counters")
	}
	exchange(a, b, 10000)
	a.do(a.writeTo(b))
	if !isSoftware(b.Node) {
		return // hardware counts only what crosses the wire
	}
	// The kernel serves the same values for some milliseconds.
	testbed.Await(t, "the counters to rise", func() bool {
		after := must(b.Device.Counters(0))(t)
		return after["rdma_recvs"] > before["rdma_recvs"] && after["rcvd_pkts"] >= before["rcvd_pkts"]+4
	})
}

func TestEventsEndWithTheirContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	events := testbed.One(t).Device.Events(ctx)
	go cancel()
	for event := range events {
		t.Logf("unrelated event: %v", event)
	}
	expect.Error(t, ctx.Err(), context.Canceled)
}
