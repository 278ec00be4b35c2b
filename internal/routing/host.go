package routing

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A Host is a snapshot of some RDMA devices, and of the interfaces and addresses of the network namespace.
type Host struct {
	system  kernel.System
	devices []kernel.Device
	links   []kernel.Link // none where netlink is forbidden
	addrs   []kernel.IPAddress
}

// A Port is a port of a device.
type Port struct {
	Device *kernel.Device
	kernel.Port
}

// An Address is an IP address that leads to an RDMA port.
type Address struct {
	Source
	Port Port
}

// Survey takes a snapshot in which only the given devices count.
func Survey(system kernel.System, devices []kernel.Device) (*Host, error) {
	addrs, err := system.Addresses()
	if err != nil {
		return nil, fmt.Errorf("list IP addresses: %w", err)
	}
	links, _ := system.Links() // without them, the GID tables tell which port an interface leads to
	return &Host{system: system, devices: devices, links: links, addrs: addrs}, nil
}

func (h *Host) link(ifindex int) (kernel.Link, bool) {
	i := slices.IndexFunc(h.links, func(l kernel.Link) bool { return l.Index == ifindex })
	if i < 0 {
		return kernel.Link{}, false
	}
	return h.links[i], true
}

func (h *Host) portsWhere(match func(Port) bool) (ports []Port) {
	for i := range h.devices {
		for _, port := range h.devices[i].Ports {
			if p := (Port{&h.devices[i], port}); match(p) {
				ports = append(ports, p)
			}
		}
	}
	return ports
}

// ipoibAddressSize is that of an IPoIB interface's link-layer address, which ends in the port's GID.
const ipoibAddressSize = 20

// PortsOf returns the ports that an interface sends through. It may be a port's own, or
// IPoIB, or a VLAN, macvlan or bond on top of those, also with its parent in another namespace.
func (h *Host) PortsOf(ifindex int) []Port {
	if ports := h.portsWhere(func(p Port) bool { return p.Ifindex == ifindex }); ports != nil {
		return ports
	}
	link, known := h.link(ifindex)
	switch {
	case !known, link.Lower == kernel.LowerElsewhere:
		return h.portsWhere(func(p Port) bool { return h.hasGIDOn(p, ifindex) })
	case len(link.Hardware) == ipoibAddressSize:
		guid := binary.BigEndian.Uint64(link.Hardware[ipoibAddressSize-8:])
		return h.portsWhere(func(p Port) bool { return p.GUID == guid && guid != 0 })
	case link.Lower != 0:
		return h.PortsOf(link.Lower)
	}
	var ports []Port
	for _, member := range h.links {
		if member.Master == ifindex {
			ports = append(ports, h.PortsOf(member.Index)...)
		}
	}
	if len(ports) < 2 {
		return ports
	}
	// Of a bond's members, only those in use have its addresses.
	if inUse := slices.DeleteFunc(slices.Clone(ports), func(p Port) bool { return !h.hasGIDOn(p, ifindex) }); len(inUse) > 0 {
		return inUse
	}
	return ports
}

func (h *Host) hasGIDOn(p Port, ifindex int) bool {
	if !slices.ContainsFunc(h.addrs, func(a kernel.IPAddress) bool { return a.Ifindex == ifindex }) {
		return false
	}
	entries, _ := h.system.GIDs(*p.Device, p.Number) // a device that has just gone has none
	for _, entry := range entries {
		if int(entry.NetdevIfindex) == ifindex && (Source{netip.AddrFrom16(entry.GID).Unmap(), ifindex}).Owned(h.addrs) {
			return true
		}
	}
	return false
}

// Named returns the ports that the interface with that name, or alternative name, leads to.
func (h *Host) Named(name string) []Port {
	if ports := h.portsWhere(func(p Port) bool { return p.Netdev == name }); ports != nil {
		return ports
	}
	i := slices.IndexFunc(h.links, func(l kernel.Link) bool { return slices.Contains(l.Names, name) })
	if i < 0 {
		if ifindex, err := h.system.InterfaceIndex(name); err == nil {
			return h.PortsOf(ifindex)
		}
		return nil
	}
	ports := h.PortsOf(h.links[i].Index)
	if master, _ := h.link(h.links[i].Master); ports == nil && master.Bond { // the device is the bond's
		return h.PortsOf(master.Index)
	}
	return ports
}

// Addresses returns the IP addresses that lead to a port, from the one that most peers can reach.
func (h *Host) Addresses() (addrs []Address) {
	portsOf := map[int][]Port{}
	for _, a := range h.addrs {
		ports, known := portsOf[a.Ifindex]
		if !known {
			ports = h.PortsOf(a.Ifindex)
			portsOf[a.Ifindex] = ports
		}
		if len(ports) > 0 {
			addrs = append(addrs, Address{Source{a.Prefix.Addr(), a.Ifindex}, ports[0]})
		}
	}
	order := func(p Port) int {
		return slices.IndexFunc(h.devices, func(d kernel.Device) bool { return d.Name == p.Device.Name })
	}
	slices.SortStableFunc(addrs, func(a, b Address) int { return order(a.Port) - order(b.Port) })
	slices.SortStableFunc(addrs, func(a, b Address) int { return CompareScope(a.Addr, b.Addr) })
	return addrs
}

// Best returns the address from which peer is most surely reached, or none if none has its IP version and zone.
func (h *Host) Best(peer netip.Addr) (Address, kernel.Reach) {
	addrs := h.Addresses()
	sources := make([]Source, len(addrs))
	for i, a := range addrs {
		sources[i] = a.Source
	}
	i, reach := Choose(h.system, sources, peer)
	if i < 0 {
		return Address{}, reach
	}
	return addrs[i], reach
}

// Having returns the port that one of this host's addresses leads to.
func (h *Host) Having(addr netip.Addr) (Address, bool) {
	local, _ := h.Best(addr)
	return local, local.Addr == Plain(addr)
}

// Toward returns the local address, with its port, from which RDMA packets get to peer.
// The error matches fault.ErrNoDevice if peer is on another network, or on none.
func (h *Host) Toward(peer netip.Addr) (Address, error) {
	best, reach := h.Best(peer)
	route, err := h.system.Route(peer.Unmap(), 0)
	switch {
	case err != nil && (reach == kernel.NoRoute || NeedsZone(peer) && peer.Zone() == ""):
		return Address{}, fmt.Errorf("%w: %w", fault.ErrNoDevice, err)
	case err != nil, reach == kernel.OnLink:
		return best, nil
	case reach > kernel.NoRoute && reach >= (Source{route.Source, route.Ifindex}).Reach(h.system, peer):
		return best, nil
	}
	// The address to send from may be that of another interface, as in routed fabrics that keep it on lo.
	if ports := h.PortsOf(route.Ifindex); len(ports) > 0 {
		return Address{Source{route.Source, route.Ifindex}, ports[0]}, nil
	}
	netdev, _ := h.system.Interface(route.Ifindex) // the name is only for the text
	return Address{}, fmt.Errorf("%w: %v is reached through %s, which has none; use an address that %s can reach",
		fault.ErrNoDevice, peer, netdev.Name, Summarize(h.devices))
}

// Summarize lists devices for a message, each with its first interface.
func Summarize(devices []kernel.Device) string {
	names := make([]string, len(devices))
	for i, dev := range devices {
		names[i] = dev.Name
		if p := slices.IndexFunc(dev.Ports, func(p kernel.Port) bool { return p.Netdev != "" }); p >= 0 {
			names[i] += " (" + dev.Ports[p].Netdev + ")"
		}
	}
	return strings.Join(names, ", ")
}

// DeviceWith returns the device that has one of this host's IP addresses.
func DeviceWith(system kernel.System, addr netip.Addr) (kernel.Device, bool) {
	devices, err := system.Devices()
	if err != nil {
		return kernel.Device{}, false
	}
	host, err := Survey(system, devices)
	if err != nil {
		return kernel.Device{}, false
	}
	local, found := host.Having(addr)
	if !found {
		return kernel.Device{}, false
	}
	return *local.Port.Device, true
}
