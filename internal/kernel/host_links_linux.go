package kernel

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// wholeDump repeats a netlink dump that a change has interrupted. On a host
// that never stops changing, the last one has to do.
func wholeDump[T any](dump func() ([]T, error)) (items []T, err error) {
	const attempts = 4
	for range attempts {
		items, err = dump()
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			return items, err
		}
	}
	return items, nil
}

// stackedKinds send through their parent. The parent of a veth is its other end, and that of a tunnel sees other packets.
var stackedKinds = []string{"vlan", "macvlan", "macvtap", "ipvlan", "ipvtap"}

func (h host) Links() ([]Link, error) {
	if h.noNetlink {
		return nil, errors.ErrUnsupported
	}
	listed, err := wholeDump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	links := make([]Link, len(listed))
	for i, link := range listed {
		attrs := link.Attrs()
		links[i] = Link{
			Index: attrs.Index, Names: append([]string{attrs.Name}, attrs.AltNames...), Hardware: attrs.HardwareAddr,
			Master: attrs.MasterIndex, Bond: link.Type() == "bond", VRF: link.Type() == "vrf",
		}
		switch {
		case !slices.Contains(stackedKinds, link.Type()):
		case attrs.NetNsID >= 0:
			links[i].Lower = LowerElsewhere
		default:
			links[i].Lower = attrs.ParentIndex
		}
	}
	return links, nil
}

func (h host) Addresses() ([]IPAddress, error) {
	if !h.noNetlink {
		if addrs, err := netlinkAddresses(); err == nil {
			return addrs, nil
		}
	}
	return h.boundGIDs()
}

func netlinkAddresses() ([]IPAddress, error) {
	listed, err := wholeDump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	var addrs []IPAddress
	for _, a := range listed {
		if a.IPNet == nil || a.Flags&unix.IFA_F_DADFAILED != 0 {
			continue
		}
		ip, _ := netip.AddrFromSlice(a.IP)
		bits, _ := a.Mask.Size()
		addrs = append(addrs, IPAddress{netip.PrefixFrom(ip.Unmap(), bits), a.LinkIndex})
	}
	return addrs, err
}

// boundGIDs stands in for the list of addresses: a socket sends only from a GID that this namespace has.
func (h host) boundGIDs() ([]IPAddress, error) {
	devices, err := sysfsDevices()
	var addrs []IPAddress
	for _, dev := range devices {
		for _, port := range dev.Ports {
			entries, _ := h.GIDs(dev, port.Number) // a device that has just gone has none
			for _, entry := range entries {
				ip, ifindex := netip.AddrFrom16(entry.GID).Unmap(), int(entry.NetdevIfindex)
				address := IPAddress{netip.PrefixFrom(ip, ip.BitLen()), ifindex}
				if ifindex == 0 || slices.Contains(addrs, address) {
					continue
				}
				if _, err := socketSource(ip, ifindex, ip); err == nil {
					addrs = append(addrs, address)
				}
			}
		}
	}
	return addrs, err
}
