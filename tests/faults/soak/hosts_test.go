package soak

import (
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// A host is one end of the traffic. The Node of another guest has only its Addr.
type host struct {
	*testbed.Node
	management netip.Addr // where package transfer meets its peers
}

func (h host) at(port int) string { return netip.AddrPortFrom(h.Addr, uint16(port)).String() }

func (h host) managementAt(port int) string {
	return netip.AddrPortFrom(h.management, uint16(port)).String()
}

// A site says where this process's clients and servers run, and where the servers are that its clients use.
// On one machine, the last two are the same. In a cluster, each guest serves the clients of the guest before it.
type site struct {
	clients, servers, peer host
	cluster                *testbed.Cluster // or nil
	portsTaken             atomic.Uint32
}

// nodes returns the devices of this process.
func (s *site) nodes() []*testbed.Node {
	if s.clients.Node == s.servers.Node {
		return []*testbed.Node{s.clients.Node}
	}
	return []*testbed.Node{s.clients.Node, s.servers.Node}
}

// keepStep waits for the other guests, so that all agree on when a fault begins and ends.
func (s *site) keepStep(what string) {
	if s.cluster != nil {
		s.cluster.Barrier(what)
	}
}

// allWant reports whether every guest wants the same thing as this one.
func (s *site) allWant(wanted bool) bool {
	if s.cluster != nil {
		return !slices.Contains(testbed.Swap(s.cluster, wanted), false)
	}
	return wanted
}

// memberPort returns a port for a member of a group. Each guest takes its ports from a range of its own, below those that the kernel picks.
func (s *site) memberPort() int {
	const firstPort, portsPerGuest = 20000, 2500
	port := firstPort + int(s.portsTaken.Add(1)%portsPerGuest)
	if s.cluster != nil {
		port += s.cluster.Rank * portsPerGuest
	}
	return port
}
