package uverbs

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// GIDType is the wire protocol that goes with a GID.
type GIDType uint8

// The types of GID. In a config, the zero GIDType selects the best type that the port has.
const (
	GIDInfiniBand GIDType = 1 + abi.GIDTypeIB     // on InfiniBand and EFA
	GIDRoCEv1     GIDType = 1 + abi.GIDTypeRoCEV1 // Ethernet frames, which do not cross routers
	GIDRoCEv2     GIDType = 1 + abi.GIDTypeRoCEV2 // UDP packets to port 4791
)

var gidTypeNames = map[GIDType]string{0: "any type", GIDInfiniBand: "InfiniBand", GIDRoCEv1: "RoCE v1", GIDRoCEv2: "RoCE v2"}

// String returns the protocol's name.
func (t GIDType) String() string { return nameOf(gidTypeNames, t, "GID type") }

// A GID is one of a port's addresses. On RoCE it is an IP address of a network interface.
//
// In the Source field of a config, a GID selects among the port's addresses by those of Addr, Type and Ifindex that
// are set, and by Netdev if Ifindex is not. Index never selects, because indices change when addresses do. To use
// the address at an index, pass that entry of [Device.GIDs].
type GID struct {
	_ struct{}

	Addr    netip.Addr // has no zone, and an IPv4 address is not mapped to IPv6
	Type    GIDType
	Index   int    // the position in the port's table
	Ifindex int    // the index of the network interface, or 0
	Netdev  string // the name of that interface, or "" if it is in another network namespace
}

// String returns the address with its type and interface.
func (g GID) String() string {
	addr := "any address"
	if g.Addr.IsValid() {
		addr = g.Addr.String()
	}
	if g.Netdev == "" {
		return fmt.Sprintf("%s (%v)", addr, g.Type)
	}
	return fmt.Sprintf("%s (%v on %s)", addr, g.Type, g.Netdev)
}

// GIDs returns the addresses of a port, in the order of their indices. Port 0 stands for the first active port.
func (d *Device) GIDs(port int) (gids []GID, err error) {
	err = d.node.do("query GIDs", func() error {
		attr, err := d.port(port)
		if err == nil {
			gids, err = d.gids(attr.Number)
		}
		return err
	})
	d.nameNetdevs(gids)
	return gids, err
}

// gids returns the port's table. It leaves Netdev empty, since each name costs a request to the kernel.
func (d *Device) gids(port int) ([]GID, error) {
	entries, err := d.kernel.QueryGIDs(port)
	if err != nil {
		return nil, fmt.Errorf("read the GID table: %w", err)
	}
	gids := make([]GID, len(entries))
	for i, entry := range entries {
		gids[i] = GID{Addr: gidAddr(entry.GID), Type: GIDType(1 + entry.GIDType), Index: int(entry.GIDIndex), Ifindex: int(entry.NetdevIfindex)}
	}
	return gids, nil
}

// nameNetdevs fills in Netdev, except for an interface of another network namespace.
func (d *Device) nameNetdevs(gids []GID) {
	names, here := map[int]string{}, d.namespaceTest()
	for i, gid := range gids {
		if gid.Ifindex == 0 || !here(gid) {
			continue
		}
		if _, known := names[gid.Ifindex]; !known {
			netdev, _ := d.kernel.System.Interface(gid.Ifindex) // one that has just gone has no name
			names[gid.Ifindex] = netdev.Name
		}
		gids[i].Netdev = names[gid.Ifindex]
	}
}

// namespaceTest returns a function that tells whether a GID's interface is in this network namespace. Its index
// does not tell, because other namespaces use the same indices. The kernel lists a port's own interface only if it
// is here. Any other interface counts as here if it has the GID's address.
func (d *Device) namespaceTest() func(GID) bool {
	addresses := sync.OnceValues(d.kernel.System.Addresses)
	return func(gid GID) bool {
		if slices.ContainsFunc(d.kernel.Device.Ports, func(port kernel.Port) bool { return port.Netdev != "" && port.Ifindex == gid.Ifindex }) {
			return true
		}
		addrs, _ := addresses() // without them, nothing shows it to be here
		return gid.routingSource().Owned(addrs)
	}
}

// selects reports whether g, as a source in a config, stands for an entry of the table. Netdev must have been turned into Ifindex.
func (g GID) selects(entry GID) bool {
	switch {
	case g.Addr.IsValid() && plain(g.Addr) != entry.Addr, g.Type != 0 && g.Type != entry.Type:
		return false
	case g.Ifindex != 0:
		return g.Ifindex == entry.Ifindex
	}
	return g.Netdev == ""
}

func (d *Device) describeGIDs(gids ...GID) string {
	d.nameNetdevs(gids)
	texts := make([]string, len(gids))
	for i, gid := range gids {
		texts[i] = gid.String()
	}
	return cmp.Or(strings.Join(texts, ", "), "no address at all")
}

func gidAddr(raw [16]byte) netip.Addr { return netip.AddrFrom16(raw).Unmap() }

// plain returns addr as a GID table holds it.
func plain(addr netip.Addr) netip.Addr { return routing.Plain(addr) }
