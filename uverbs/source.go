package uverbs

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// Source returns the GID that a queue pair on a port would send from, and the largest payload of a packet from that
// GID. want and peer have the meaning of Source and Peer in [QPConfig], and may be zero. Port 0 stands for the
// first active port.
func (d *Device) Source(port int, want GID, peer netip.Addr) (source GID, mtu int, err error) {
	err = d.node.do("choose a source", func() error {
		attr, err := d.port(port)
		if err != nil {
			return err
		}
		if source, _, err = d.guessSource(attr, want, peer); err != nil {
			return err
		}
		named := []GID{source}
		d.nameNetdevs(named)
		source, mtu = named[0], d.sourceMTU(attr, source)
		return nil
	})
	return source, mtu, err
}

func (g GID) routingSource() routing.Source { return routing.Source{Addr: g.Addr, Ifindex: g.Ifindex} }

// preference orders GIDs from the one that most peers can reach. Only RoCE v2 crosses routers.
func preference(a, b GID) int {
	return cmp.Or(cmp.Compare(b.Type, a.Type), routing.CompareScope(a.Addr, b.Addr), cmp.Compare(a.Index, b.Index))
}

// sources returns the entries of the port's present table that want selects, in order of preference.
func (d *Device) sources(port PortAttr, want GID) ([]GID, error) {
	if want.Index != 0 && !want.Addr.IsValid() {
		return nil, fault.Invalid("Source has Index %d but no Addr, and an index selects nothing; pass that entry of Device.GIDs", want.Index)
	}
	all, err := d.gids(port.Number)
	if err != nil {
		return nil, err
	}
	// An interface may have several names.
	if name := cmp.Or(want.Netdev, want.Addr.Zone()); want.Ifindex == 0 && name != "" && port.Ethernet {
		want.Ifindex, _ = routing.ZoneIndex(d.kernel.System, name)
	}
	gids := slices.DeleteFunc(slices.Clone(all), func(g GID) bool { return !want.selects(g) })
	switch {
	case len(all) == 0:
		return nil, fault.Invalid("port %d has no GID; bring its network interface up and give it an IP address", port.Number)
	case len(gids) == 0:
		return nil, fault.Invalid("port %d has no GID %v; it has %s", port.Number, want, d.describeGIDs(all...))
	}
	slices.SortFunc(gids, preference)
	if !port.Ethernet || oneAddress(gids) {
		return gids, nil
	}
	addrs, err := d.kernel.System.Addresses()
	if err != nil {
		return nil, err
	}
	// A container without an interface of the port can still send from its host's addresses.
	if owned := slices.DeleteFunc(slices.Clone(gids), func(g GID) bool { return !g.routingSource().Owned(addrs) }); len(owned) > 0 {
		return owned, nil
	}
	return gids, nil
}

func oneAddress(gids []GID) bool {
	return !slices.ContainsFunc(gids, func(g GID) bool { return g.routingSource() != gids[0].routingSource() })
}

func (d *Device) onRoute(gids []GID, peer netip.Addr) (int, kernel.Reach) {
	sources := make([]routing.Source, len(gids))
	for i, gid := range gids {
		sources[i] = gid.routingSource()
	}
	return routing.Choose(d.kernel.System, sources, peer)
}

// guessSource chooses before the peer's GID is known. hint may be an address of that peer on
// another network, such as one for management, so it counts only if a route from the port leads to it.
func (d *Device) guessSource(port PortAttr, want GID, hint netip.Addr) (source GID, routed bool, err error) {
	gids, err := d.sources(port, want)
	if err != nil {
		return GID{}, false, err
	}
	if port.Ethernet && hint.IsValid() {
		if i, reach := d.onRoute(gids, hint); reach > kernel.NoRoute {
			return gids[i], true, nil
		}
	}
	return gids[0], false, nil
}

// chooseSource returns the GID from which to send to the GID peer.
func (d *Device) chooseSource(port PortAttr, want GID, peer netip.Addr) (GID, error) {
	gids, err := d.sources(port, want)
	if err != nil {
		return GID{}, err
	}
	if !port.Ethernet || !peer.IsValid() || oneAddress(gids) && gids[0].Addr.Is4() == plain(peer).Is4() {
		return gids[0], nil
	}
	i, _ := d.onRoute(gids, peer)
	switch {
	case i >= 0:
		return gids[i], nil
	case peer.Zone() != "":
		return GID{}, fault.Invalid("the peer's GID %v is on another interface than %s; use the device that is on it", peer, d.describeGIDs(gids...))
	}
	return GID{}, fault.Invalid("the peer's GID %v cannot be reached from %s, of the other IP version; "+
		"set QPConfig.Peer or Source so that both sides use the same, or add an address to the interface", peer, d.describeGIDs(gids...))
}

// roceHeaders is the room that the kernel leaves in a frame for IPv6, UDP, the longest transport headers and the checksum.
const roceHeaders = 96

// sourceMTU returns the most bytes in a packet from source. A VLAN can have a smaller MTU than the port beneath it.
func (d *Device) sourceMTU(port PortAttr, source GID) int {
	const smallest = 256
	if !port.Ethernet || source.Ifindex == 0 {
		return port.MTU
	}
	netdev, err := d.kernel.System.Interface(source.Ifindex)
	if err != nil || netdev.MTU-roceHeaders >= port.MTU || !d.namespaceTest()(source) {
		return port.MTU
	}
	mtu := port.MTU
	for mtu > smallest && mtu > netdev.MTU-roceHeaders {
		mtu /= 2
	}
	return mtu
}
