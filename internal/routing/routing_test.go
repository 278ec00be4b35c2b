package routing

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// Packages tests/e2e/cluster, tests/conformance/mlx5 and tests/e2e/infiniband check the choices against real kernels.

// A rack is a host with a management interface, two Ethernet cards in a bond, and an InfiniBand card.
type rack struct{ kernel.System }

const (
	mgmt = 1 + iota
	eth0
	eth1
	bond
	vlan
	ipoib
	podLink
)

var rackDevices = []kernel.Device{
	{Name: "eth0-card", Ports: []kernel.Port{{Number: 1, Netdev: "eth0", Ifindex: eth0}}},
	{Name: "eth1-card", Ports: []kernel.Port{{Number: 1, Netdev: "eth1", Ifindex: eth1}}},
	{Name: "ib-card", Ports: []kernel.Port{{Number: 1, GUID: 7}}},
}

func (rack) Links() ([]kernel.Link, error) {
	return []kernel.Link{
		{Index: mgmt, Names: []string{"mgmt"}},
		{Index: eth0, Names: []string{"eth0", "enp1s0"}, Master: bond},
		{Index: eth1, Names: []string{"eth1"}, Master: bond},
		{Index: bond, Names: []string{"bond0"}, Bond: true},
		{Index: vlan, Names: []string{"bond0.5"}, Lower: bond},
		{Index: ipoib, Names: []string{"ib0"}, Hardware: []byte{19: 7}},
		{Index: podLink, Names: []string{"net1"}, Lower: kernel.LowerElsewhere},
	}, nil
}

var rackAddresses = []kernel.IPAddress{
	{Prefix: netip.MustParsePrefix("10.0.0.1/24"), Ifindex: mgmt},
	{Prefix: netip.MustParsePrefix("10.1.0.1/24"), Ifindex: bond},
	{Prefix: netip.MustParsePrefix("10.5.0.1/24"), Ifindex: vlan},
	{Prefix: netip.MustParsePrefix("10.6.0.1/24"), Ifindex: ipoib},
	{Prefix: netip.MustParsePrefix("10.7.0.1/24"), Ifindex: podLink},
}

func (rack) Addresses() ([]kernel.IPAddress, error) { return rackAddresses, nil }

// The bond's second member is the active one. The first has the pod's address, and one of another namespace with a clashing number.
func (rack) GIDs(dev kernel.Device, _ int) ([]abi.GIDEntry, error) {
	entry := func(addr string, ifindex uint32) abi.GIDEntry {
		return abi.GIDEntry{GID: netip.MustParseAddr(addr).As16(), NetdevIfindex: ifindex}
	}
	return map[string][]abi.GIDEntry{
		"eth0-card": {entry("10.7.0.1", podLink), entry("10.9.0.1", bond)},
		"eth1-card": {entry("10.1.0.1", bond), entry("10.5.0.1", vlan)},
	}[dev.Name], nil
}

func (rack) Route(peer netip.Addr, _ int) (kernel.Route, error) {
	on := rackAddresses[max(slices.IndexFunc(rackAddresses, func(a kernel.IPAddress) bool { return a.Prefix.Contains(peer) }), 0)]
	return kernel.Route{Source: on.Prefix.Addr(), Ifindex: on.Ifindex}, nil
}

// The VLAN has a default route in a table of its own.
func (rack) Reach(_ netip.Addr, ifindex int, peer netip.Addr) kernel.Reach {
	switch {
	case slices.ContainsFunc(rackAddresses, func(a kernel.IPAddress) bool { return a.Ifindex == ifindex && a.Prefix.Contains(peer) }):
		return kernel.OnLink
	case ifindex == vlan, ifindex == mgmt:
		return kernel.DefaultRoute
	}
	return kernel.NoRoute
}

func (rack) InterfaceIndex(string) (int, error)      { return 0, errors.ErrUnsupported }
func (rack) Interface(int) (kernel.Interface, error) { return kernel.Interface{Name: "mgmt"}, nil }

func TestInterfacesLeadToTheirCards(t *testing.T) {
	host, err := Survey(rack{}, rackDevices)
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"enp1s0": "[eth0-card]", "bond0": "[eth1-card]", "bond0.5": "[eth1-card]", "ib0": "[ib-card]", "net1": "[eth0-card]", "mgmt": "[]", "none": "[]",
	} {
		var cards []string
		for _, port := range host.Named(name) {
			cards = append(cards, port.Device.Name)
		}
		if got := fmt.Sprint(cards); got != want {
			t.Errorf("%s leads to %s, want %s", name, got, want)
		}
	}
	for peer, want := range map[string]string{"10.1.0.9": "10.1.0.1", "10.6.0.1": "10.6.0.1", "10.7.0.9": "10.7.0.1", "10.200.0.9": "10.5.0.1"} {
		if local, err := host.Toward(netip.MustParseAddr(peer)); err != nil || local.Addr.String() != want {
			t.Errorf("%s is reached from %v (%v), want %s", peer, local.Addr, err, want)
		}
	}
	if local, err := host.Toward(netip.MustParseAddr("10.0.0.9")); !errors.Is(err, fault.ErrNoDevice) {
		t.Errorf("a neighbour on the management network is reached from %v (%v)", local.Addr, err)
	}
}

func ExamplePartitions_Shared() {
	port, peer := Partitions{0x7fff, 0x8001, 0x8002}, Partitions{0x7fff, 0x8002}
	fmt.Printf("alone %#x, together %#x\n", port[port.Default()], port.Shared(peer))
	fmt.Println("two limited members:", Partitions{0x7fff}.Shared(peer))
	fmt.Printf("a limited and a full one: %#x\n", port.Shared(Partitions{0xffff}))
	// Output:
	// alone 0x8001, together 0x8002
	// two limited members: 0
	// a limited and a full one: 0xffff
}
