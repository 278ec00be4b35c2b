// Package cluster is what the runner and the tests in its guests agree on about
// a cluster: the hosts' names and addresses, and how the hosts keep in step.
package cluster

import (
	"fmt"
	"net/netip"
)

// Layout names and numbers a cluster's hosts. Each has the interface mgmt,
// without RDMA, and for each rail N the interface railN with the device rxeN.
// Every network is a /24 on a switch of its own.
type Layout struct {
	Size  int // the number of hosts
	Rails int // the number of networks with RDMA
}

// Name returns a host's name, such as node1, which resolves to Addr.
func (Layout) Name(rank int) string { return fmt.Sprint("node", rank) }

// Addr returns a host's address on the management network.
func (Layout) Addr(rank int) netip.Addr { return netip.AddrFrom4([4]byte{10, 76, 0, byte(rank + 1)}) }

// RailName returns the name, such as node1-rail0, that resolves to RailAddr.
func (l Layout) RailName(rank, rail int) string { return fmt.Sprint(l.Name(rank), "-rail", rail) }

// RailAddr returns a host's address on a rail.
func (Layout) RailAddr(rank, rail int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, 77, byte(rail), byte(rank + 1)})
}

// HostsFile returns the /etc/hosts with which every host starts.
func (l Layout) HostsFile() string {
	text := "127.0.0.1 localhost\n::1 localhost\n"
	for rank := range l.Size {
		text += fmt.Sprintln(l.Addr(rank), l.Name(rank))
		for rail := range l.Rails {
			text += fmt.Sprintln(l.RailAddr(rank, rail), l.RailName(rank, rail))
		}
	}
	return text
}
