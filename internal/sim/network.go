package sim

import (
	"net/netip"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/kernel"
)

// Route returns the device's own address of peer's family and scope, if peer is
// a multicast group or belongs to the fabric.
func (d *Device) Route(peer netip.Addr, confinedTo int) (kernel.Route, error) {
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	source := d.sourceFor(peer)
	if !source.IsValid() || confinedTo != 0 && confinedTo != ifindex {
		return kernel.Route{}, syscall.ENETUNREACH
	}
	return kernel.Route{Source: source, Ifindex: ifindex}, nil
}

// sourceFor returns the address from which peer is reached, or none.
func (d *Device) sourceFor(peer netip.Addr) netip.Addr {
	linkLocal, own := d.gids[0], d.gids[1]
	peer = plain(peer)
	switch {
	case !peer.IsMulticast() && d.fabric.find(peer) == nil, peer.Is4() && !own.Is4():
		return netip.Addr{}
	case peer.Is4(), peer == own, own.Is6() && !peer.IsLinkLocalUnicast():
		return own
	}
	return linkLocal
}

// Interface describes the machine's only network interface.
func (*Device) Interface(index int) (kernel.Interface, error) {
	if index != ifindex {
		return kernel.Interface{}, syscall.ENODEV
	}
	return kernel.Interface{Name: netdev, MTU: netdevMTU, Up: true}, nil
}

// Reach finds every address of the fabric on the link.
func (d *Device) Reach(source netip.Addr, through int, peer netip.Addr) kernel.Reach {
	if route, err := d.Route(peer, through); err != nil || route.Source != source {
		return kernel.NoRoute
	}
	return kernel.OnLink
}

// Links lists the machine's only network interface.
func (*Device) Links() ([]kernel.Link, error) {
	return []kernel.Link{{Index: ifindex, Names: []string{netdev}}}, nil
}

// Addresses lists the device's GIDs.
func (d *Device) Addresses() ([]kernel.IPAddress, error) {
	addrs := make([]kernel.IPAddress, len(d.gids))
	for i, gid := range d.gids {
		addrs[i] = kernel.IPAddress{Prefix: netip.PrefixFrom(gid, 0), Ifindex: ifindex}
	}
	return addrs, nil
}

// PKeys returns the one partition that RoCE has.
func (*Device) PKeys(kernel.Device, int) ([]uint16, error) { return []uint16{0xffff}, nil }
