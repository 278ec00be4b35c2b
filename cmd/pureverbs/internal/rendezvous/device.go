package rendezvous

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/uverbs"
)

// PeerAddr returns the address at the other end of conn. It returns
// none for a loopback address, which says nothing about the peer's device.
func PeerAddr(conn net.Conn) netip.Addr {
	peer, err := netip.ParseAddrPort(conn.RemoteAddr().String())
	if err != nil || peer.Addr().IsLoopback() {
		return netip.Addr{}
	}
	return peer.Addr().Unmap()
}

// Open opens the device that name leads to. For "" it opens the one on the route to peer,
// or the first if peer is unknown or on a network without RDMA, as one for management is.
func Open(name string, peer netip.Addr) (*uverbs.Device, error) {
	if name == "" && peer.IsValid() {
		if device, err := uverbs.OpenFor(peer); err == nil {
			return device, nil
		}
	}
	return uverbs.Open(name)
}

// A Selection is what the user has said about the local address.
type Selection struct {
	Name     string // of a device or an interface, or ""
	Port     int    // 0 for the first active one
	GIDIndex int    // negative for none
	GIDFlag  string // which errors name
}

// Resolve returns an active port, and the Source for a QPConfig. What that leaves open, the library chooses.
func (s Selection) Resolve(device *uverbs.Device) (port uverbs.PortAttr, source uverbs.GID, err error) {
	port, err = device.Port(s.Port)
	switch {
	case err != nil:
	case port.State != uverbs.PortActive:
		err = fmt.Errorf("port %d of %s is %v; bring its link up, or choose another with -d and -i", port.Number, device.Name(), port.State)
	case s.GIDIndex >= 0:
		source, err = s.indexedGID(device, port.Number)
	case s.Name != "":
		// An interface without addresses of its own, such as one under a VLAN or in a bond, only names the device.
		best, _, unaddressed := device.Source(port.Number, uverbs.GID{Netdev: s.Name}, netip.Addr{})
		if unaddressed == nil && !best.Addr.IsLinkLocalUnicast() {
			source.Ifindex = best.Ifindex
		}
	}
	return port, source, err
}

func (s Selection) indexedGID(device *uverbs.Device, port int) (uverbs.GID, error) {
	gids, err := device.GIDs(port)
	if err != nil {
		return uverbs.GID{}, err
	}
	if i := slices.IndexFunc(gids, func(g uverbs.GID) bool { return g.Index == s.GIDIndex }); i >= 0 {
		return gids[i], nil
	}
	var choices string
	for _, gid := range gids {
		choices += fmt.Sprintf(", or %s %d for %v", s.GIDFlag, gid.Index, gid)
	}
	return uverbs.GID{}, fmt.Errorf("port %d of %s has no GID %d; leave %s out%s", port, device.Name(), s.GIDIndex, s.GIDFlag,
		cmp.Or(choices, ", and give its interface an IP address"))
}

// SendsGID reports whether the peer is to be told our GID. On InfiniBand that asks it for routing headers.
func (s Selection) SendsGID(port uverbs.PortAttr) bool {
	return port.Ethernet || port.LID == 0 || port.NeedsGRH || s.GIDIndex >= 0
}

// LinkLayer names the kind of a port's network as libibverbs does. EFA's is unspecified.
func LinkLayer(device *uverbs.Device, port uverbs.PortAttr) string {
	switch {
	case port.Ethernet:
		return "Ethernet"
	case device.Features().Ordered:
		return "InfiniBand"
	}
	return "Unspecified"
}
