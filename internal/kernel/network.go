package kernel

import "net/netip"

// A NetworkSystem is the part of a System that describes the process's network namespace.
type NetworkSystem interface {
	// Route returns the way to peer. A nonzero ifindex confines it to that interface.
	Route(peer netip.Addr, ifindex int) (Route, error)
	// Reach says how packets from source leave for peer through an interface. It asks what
	// the kernel asks when a queue pair connects, so rules by source and VRFs count.
	Reach(source netip.Addr, ifindex int, peer netip.Addr) Reach
	// Interface describes the network interface with the given index.
	Interface(ifindex int) (Interface, error)
	// Links lists the network interfaces, with how they are stacked. It needs netlink.
	Links() ([]Link, error)
	// Addresses lists the IP addresses. Without netlink it finds only those that are GIDs.
	Addresses() ([]IPAddress, error)
}

// A Route is the kernel's choice for reaching an address.
type Route struct {
	Source  netip.Addr // without a zone
	Ifindex int        // for one of the machine's own addresses, the interface that has it
}

// Reach is how surely a route leads to an address. More is better.
type Reach uint8

// The kinds of route.
const (
	NoRoute      Reach = iota
	DefaultRoute       // which takes any address, also one of another network
	GatewayRoute
	OnLink
)

// An Interface is a network interface.
type Interface struct {
	Name string
	MTU  int
	Up   bool // administratively, and with a carrier
}

// A Link is a network interface in its relation to others.
type Link struct {
	Index    int
	Names    []string // its name, and then the alternative ones
	Hardware []byte   // its link-layer address
	// Lower is the interface that a VLAN, a macvlan or the like sends through, or LowerElsewhere, or 0.
	Lower  int
	Master int  // the bond, bridge or VRF that it is part of, or 0
	Bond   bool // whether it is a bond
	VRF    bool // whether it is a VRF
}

// LowerElsewhere stands for an interface of another network namespace, as that beneath a pod's macvlan.
const LowerElsewhere = -1

// An IPAddress is an IP address of an interface, with the length of its subnet.
type IPAddress struct {
	Prefix  netip.Prefix
	Ifindex int
}
