//go:build kernel && linux

package conformance

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
	"github.com/pureverbs/pureverbs/link"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// needRxe leaves tests that make rxe devices of their own to the guests that are about rxe.
func needRxe(t *testing.T) {
	if must(uverbs.Devices())(t)[0].PCI != "" {
		t.Skip("runs in the rxe guests")
	}
}

func ownDevice(t *testing.T, prefixes ...string) (*testlink.Device, *testbed.Node) {
	needRxe(t)
	dev := testlink.Rxe(t, "own0", prefixes...)
	return dev, testbed.Open(t, kernel.Host(), dev.Name)
}

// ownLink returns two devices on a veth pair whose ends have the given MTUs.
func ownLink(t *testing.T, mtus [2]int) (nics [2]netlink.Link, nodes [2]*testbed.Node) {
	needRxe(t)
	mac := func(end int) net.HardwareAddr { return net.HardwareAddr{2, 0, 0, 0, 0x79, byte(end + 1)} }
	addr := func(end int) net.IP { return net.IPv4(10, 79, 0, byte(end+1)) }
	pair := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "own1nic", PeerHardwareAddr: mac(1)}
	pair.Name, pair.HardwareAddr = "own0nic", mac(0)
	expect.OK(t, netlink.LinkAdd(pair))
	t.Cleanup(func() { expect.OK(t, netlink.LinkDel(pair)) })
	for end := range nics {
		nics[end] = must(netlink.LinkByName(fmt.Sprintf("own%dnic", end)))(t)
		expect.OK(t, netlink.LinkSetMTU(nics[end], mtus[end]))
		testlink.Configure(t, nics[end], addr(end).String()+"/24")
		expect.OK(t, netlink.NeighAdd(&netlink.Neigh{
			LinkIndex: nics[end].Attrs().Index, State: netlink.NUD_PERMANENT, IP: addr(1 - end), HardwareAddr: mac(1 - end),
		}))
	}
	for end := range nodes {
		dev := testlink.Device{Name: fmt.Sprint("own", end)}
		expect.OK(t, link.Add(dev.Name, nics[end].Attrs().Name))
		t.Cleanup(func() { expect.OK(t, link.Delete(dev.Name)) })
		dev.AwaitState(t, "ACTIVE")
		dev.AwaitGID(t, addr(end).String()+"/24")
		nodes[end] = testbed.Open(t, kernel.Host(), dev.Name)
	}
	return nics, nodes
}

// gidIndex returns the index of an address in the node's table, or -1.
func gidIndex(t *testing.T, node *testbed.Node, addr string) int {
	gids := must(node.Device.GIDs(0))(t)
	if i := slices.IndexFunc(gids, func(gid uverbs.GID) bool { return gid.Addr.String() == addr }); i >= 0 {
		return gids[i].Index
	}
	return -1
}

// setAddress adds or deletes an address, each in a subnet of its own, and waits for the GID table to follow.
func setAddress(t *testing.T, dev *testlink.Device, node *testbed.Node, addr string, present bool) {
	change := netlink.AddrDel
	if present {
		change = netlink.AddrAdd
	}
	expect.OK(t, change(dev.NIC, must(netlink.ParseAddr(addr+"/24"))(t)))
	testbed.Await(t, "the GID table", func() bool { return gidIndex(t, node, addr) >= 0 == present })
}

func sourceConfig(addr string) uverbs.QPConfig {
	return uverbs.QPConfig{Source: uverbs.GID{Addr: netip.MustParseAddr(addr)}}
}

func TestSourceGIDFollowsTheRoute(t *testing.T) {
	dev, node := ownDevice(t, "10.79.1.1/24", "10.79.2.1/24", "fd79::1/64")
	e := newEnd(t, node, uverbs.QPConfig{})
	// Naming a peer only asks for the route: nothing is sent.
	for peer, want := range map[string]string{"10.79.1.9": "10.79.1.1", "10.79.2.9": "10.79.2.1", "fd79::9": "fd79::1"} {
		equal(t, "the source for "+peer, e.sibling(uverbs.QPConfig{Peer: netip.MustParseAddr(peer)}).qp.Endpoint().GID.String(), want)
	}
	if source := e.sibling(uverbs.QPConfig{Peer: netip.MustParseAddr("fe80::9")}).qp.Endpoint().GID; !source.IsLinkLocalUnicast() {
		t.Errorf("the source for a link-local peer is %v", source)
	}

	// Without a route, no packet leaves either.
	err := e.qp.Connect(uverbs.Endpoint{GID: netip.MustParseAddr("fd7a::9"), QPN: 17}, uverbs.ConnectConfig{})
	expect.Text(t, err, "fd7a::9", "fd79::1", dev.NIC.Attrs().Name, "pureverbs doctor")
	exchange(e.loopback(), e, 100)
}

func TestHolesInTheGIDTable(t *testing.T) {
	dev, node := ownDevice(t, "10.79.1.1/24")
	setAddress(t, dev, node, "10.79.2.1", true)
	setAddress(t, dev, node, "10.79.3.1", true)
	last := gidIndex(t, node, "10.79.3.1")
	setAddress(t, dev, node, "10.79.2.1", false)
	for _, view := range []*testbed.Node{node, node.Through(t, steadyGIDs{kernel.WithoutIoctl(kernel.SysfsHost())})} {
		equal(t, "the index after the hole", gidIndex(t, view, "10.79.3.1"), last)
		e := newEnd(t, view, sourceConfig("10.79.3.1")).loopback()
		exchange(e, e, 100)
	}
}

func TestAddressThatMovesIsFoundAgain(t *testing.T) {
	const addr = "10.79.1.1"
	dev, node := ownDevice(t, addr+"/24")
	e := newEnd(t, node, sourceConfig(addr)).loopback()
	first, events := gidIndex(t, node, addr), node.Device.Events(e.ctx)
	expect.OK(t, e.qp.Reset())
	// A queue pair holds its entry in the table until it gets another.
	spare := e.sibling(sourceConfig(addr))
	expect.OK(t, e.qp.Close())

	setAddress(t, dev, node, addr, false)
	equal(t, "the event's port", awaitEvent(t, events, uverbs.EventGIDChange).Port, 1)
	expect.Error(t, spare.qp.Connect(spare.qp.Endpoint(), uverbs.ConnectConfig{}), uverbs.ErrInvalid, "no GID "+addr)
	setAddress(t, dev, node, "10.79.2.1", true)
	setAddress(t, dev, node, addr, true)
	if gidIndex(t, node, addr) == first {
		t.Fatal("the address came back at its old index")
	}
	exchange(spare.loopback(), spare, 100)
	equal(t, "the source", must(spare.qp.Query())(t).Source.Addr.String(), addr)
}

func TestUnequalMTUsTakeTheSmaller(t *testing.T) {
	_, nodes := ownLink(t, [2]int{1500, 4200})
	a, b := connectNodes(t, nodes[0], nodes[1], uverbs.QPConfig{})
	equal(t, "the larger port's MTU", b.qp.Endpoint().MTU, 4096)
	for _, way := range [][2]*end{{a, b}, {b, a}} {
		equal(t, "the path's MTU", must(way[0].qp.Query())(t).MTU, 1024)
		exchange(way[0], way[1], 512)
		exchange(way[0], way[1], 8<<10)
	}
}

// Linux 6.12's rxe reports this as a plain flush.
func TestDownedLinkIsExplained(t *testing.T) {
	nics, nodes := ownLink(t, [2]int{1500, 1500})
	a, b := connectNodes(t, nodes[0], nodes[1], uverbs.QPConfig{})
	exchange(a, b, 100)
	events := a.Device.Events(a.ctx)
	expect.OK(t, netlink.LinkSetDown(nics[0]))
	awaitEvent(t, events, uverbs.EventPortDown)
	equal(t, "the port's state", must(a.Device.Port(0))(t).State, uverbs.PortDown)

	a.post(a.writeTo(b))
	c := a.next()
	if c.Err() == nil {
		t.Fatal("a write crossed a link that is down")
	}
	expect.Text(t, a.qp.Err(), "link")

	events = a.Device.Events(a.ctx)
	expect.OK(t, netlink.LinkSetUp(nics[0]))
	awaitEvent(t, events, uverbs.EventPortActive)
}

func TestRemovalDuringTraffic(t *testing.T) {
	dev, node := ownDevice(t, "10.79.1.1/24")
	a, b := parking(t, node, node)
	idle := a.sibling(uverbs.QPConfig{}).waiter()
	exchange(a, b, 100)
	traffic := startRally(a, b, 1<<30)
	removal := inBackground(func() error { return netlink.RdmaLinkDel(dev.Name) })

	expect.Error(t, traffic(), uverbs.ErrDeviceLost, "close it")
	expect.Error(t, idle(), uverbs.ErrDeviceLost)
	expect.Error(t, failure(a.qp.PostSend(work.Send{})), uverbs.ErrDeviceLost)
	for _, object := range []io.Closer{a.qp, a.mr, a.cq, a.pd, node.Device} {
		expect.OK(t, object.Close())
	}
	expect.OK(t, removal())
	if _, err := uverbs.Open(dev.Name); !errors.Is(err, uverbs.ErrNoDevice) {
		t.Errorf("open the removed device: %v", err)
	}
}
