// Package routing finds the way from this host to a peer: which RDMA port an
// interface leads to, which local address to send from, and which partition to use.
// Packages uverbs and cm, the engine and the diagnosis all decide here, so they agree.
package routing

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"

	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A Source is an IP address to send from, without a zone, and the interface that has it.
type Source struct {
	Addr    netip.Addr
	Ifindex int
}

// Owned reports whether an interface of this namespace really has s. A GID table also holds the
// addresses of other namespaces, and a link-local address that the interface may lack.
func (s Source) Owned(addrs []kernel.IPAddress) bool {
	return slices.ContainsFunc(addrs, func(a kernel.IPAddress) bool { return a.Prefix.Addr() == s.Addr && a.Ifindex == s.Ifindex })
}

// Plain returns addr as a GID table holds it.
func Plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// NeedsZone reports whether addr means nothing without an interface.
func NeedsZone(addr netip.Addr) bool { return addr.Is6() && addr.IsLinkLocalUnicast() }

// ZoneIndex returns the interface of a zone, which is a name or an index.
func ZoneIndex(system kernel.System, zone string) (int, error) {
	// A number comes first, because an unknown name makes the kernel look for a module.
	if index, err := strconv.ParseUint(zone, 10, 31); err == nil {
		if _, err := system.Interface(int(index)); err == nil {
			return int(index), nil
		}
	}
	return system.InterfaceIndex(zone)
}

// CompareScope orders addresses from the one that most peers can reach. IPv4 is
// what most RoCE networks use, and link-local addresses of either version come last.
func CompareScope(a, b netip.Addr) int {
	rank := func(addr netip.Addr) int {
		rank := 0
		if addr.IsLinkLocalUnicast() {
			rank = 2
		}
		if addr.Is6() {
			rank++
		}
		return rank
	}
	return cmp.Compare(rank(a), rank(b))
}

// Reach says how packets from s get to peer, whose zone is not looked at.
func (s Source) Reach(system kernel.System, peer netip.Addr) kernel.Reach {
	peer = Plain(peer)
	local := func(addr netip.Addr) bool {
		return addr.Is6() && (addr.IsLinkLocalUnicast() || addr.IsLinkLocalMulticast())
	}
	switch {
	case s.Addr.Is4() != peer.Is4(), local(s.Addr) != local(peer):
		return kernel.NoRoute
	case s.Addr == peer, local(peer), peer.IsMulticast():
		return kernel.OnLink
	}
	return system.Reach(s.Addr, s.Ifindex, peer)
}

// Choose returns the index of the source from which to send to peer, and how surely that gets
// there. sources are in order of preference. The index is -1 if none has peer's IP version and zone.
func Choose(system kernel.System, sources []Source, peer netip.Addr) (int, kernel.Reach) {
	fitting := fittingSources(system, sources, peer)
	peer = Plain(peer)
	if len(fitting) == 0 {
		return -1, kernel.NoRoute
	}
	// The route to one of the host's own addresses says nothing of its port.
	if own := slices.IndexFunc(fitting, func(s Source) bool { return s.Addr == peer }); own >= 0 {
		return slices.Index(sources, fitting[own]), kernel.OnLink
	}
	// bySocket returns the source that the kernel would give a socket, if that is among the candidates.
	bySocket := func(candidates []Source, ifindex int) (Source, bool) {
		route, err := system.Route(peer, ifindex)
		i := slices.IndexFunc(candidates, func(s Source) bool { return s.Addr == route.Source })
		if err != nil || i < 0 {
			return candidates[0], false
		}
		return candidates[i], true
	}
	// A default route yields to a better one that only a VRF or a rule by source knows.
	if s, found := bySocket(fitting, 0); found {
		if reach := s.Reach(system, peer); reach > kernel.DefaultRoute {
			return slices.Index(sources, s), reach
		}
	}
	best, reach := bestReaching(system, fitting, peer)
	s, found := bySocket(best, 0)
	if !found && len(best) > 1 {
		s, _ = bySocket(best, best[0].Ifindex)
	}
	return slices.Index(sources, s), reach
}

// fittingSources returns, once each, the sources of peer's IP version and zone.
func fittingSources(system kernel.System, sources []Source, peer netip.Addr) (fitting []Source) {
	zone := 0
	if peer.Zone() != "" {
		var err error
		if zone, err = ZoneIndex(system, peer.Zone()); err != nil {
			return nil
		}
	}
	for _, s := range sources {
		if s.Addr.Is4() == peer.Unmap().Is4() && (zone == 0 || s.Ifindex == zone) && !slices.Contains(fitting, s) {
			fitting = append(fitting, s)
		}
	}
	return fitting
}

// bestReaching returns the sources that have the surest route to peer.
func bestReaching(system kernel.System, sources []Source, peer netip.Addr) (best []Source, reach kernel.Reach) {
	for _, s := range sources {
		switch r := s.Reach(system, peer); {
		case r > reach:
			best, reach = []Source{s}, r
		case r == reach:
			best = append(best, s)
		}
	}
	return best, reach
}

// KernelChoice returns the source that the kernel would give an unbound socket, and how surely it gets to peer.
func KernelChoice(system kernel.System, peer netip.Addr) (Source, kernel.Reach) {
	route, err := system.Route(peer.Unmap(), 0)
	if err != nil {
		return Source{}, kernel.NoRoute
	}
	s := Source{route.Source, route.Ifindex}
	return s, s.Reach(system, peer)
}
