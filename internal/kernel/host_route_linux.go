package kernel

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/fault"
)

func (h host) Route(peer netip.Addr, ifindex int) (Route, error) {
	route, err := h.route(peer, ifindex)
	if err != nil {
		return Route{}, fmt.Errorf("find the route to %v: %w", peer, err)
	}
	return route, nil
}

func (h host) route(peer netip.Addr, ifindex int) (Route, error) {
	ifindex, err := applyZone(peer, ifindex)
	if err != nil {
		return Route{}, err
	}
	peer = peer.WithZone("").Unmap()
	if !h.noNetlink {
		route, err := netlinkRoute(peer, ifindex)
		if err == nil || errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) {
			return route, err
		}
	}
	source, err := socketSource(netip.Addr{}, ifindex, peer)
	if err == nil && ifindex == 0 {
		ifindex, err = h.interfaceWithGID(source)
	}
	return Route{Source: source, Ifindex: ifindex}, err
}

// applyZone returns the interface that ifindex and the peer's zone agree on.
func applyZone(peer netip.Addr, ifindex int) (int, error) {
	zone := peer.Zone()
	switch {
	case !peer.IsValid() || peer.WithZone("").Unmap().IsUnspecified():
		return 0, fault.Invalid("that is not a peer's address")
	case zone == "" && ifindex == 0 && peer.Unmap().Is6() && peer.IsLinkLocalUnicast():
		return 0, fault.Invalid("a link-local address needs a zone: name the interface, as in %v%%eth0", peer)
	case zone == "":
		return ifindex, nil
	}
	zoned, err := interfaceIndex(zone)
	if err != nil {
		number, err := strconv.ParseUint(zone, 10, 31)
		if err != nil || number == 0 {
			return 0, fault.Explain(unix.ENODEV, "the zone %q is not a network interface of this machine", zone)
		}
		zoned = int(number)
	}
	if ifindex != 0 && ifindex != zoned {
		return 0, fault.Explain(unix.ENETUNREACH, "the zone %q is not this port's interface: use the device that is on it", zone)
	}
	return zoned, nil
}

func netlinkRoute(peer netip.Addr, ifindex int) (Route, error) {
	get := func(options netlink.RouteGetOptions) (netlink.Route, error) {
		routes, err := netlink.RouteGetWithOptions(peer.AsSlice(), &options)
		if err != nil {
			return netlink.Route{}, err
		}
		if len(routes) == 0 {
			return netlink.Route{}, unix.ENETUNREACH
		}
		return routes[0], nil
	}
	found, err := get(netlink.RouteGetOptions{OifIndex: ifindex})
	if err != nil {
		return Route{}, err
	}
	if found.Type == unix.RTN_LOCAL {
		// The way to an own address is lo, but the table's entry names its interface.
		found, err = get(netlink.RouteGetOptions{OifIndex: ifindex, FIBMatch: true})
		return Route{Source: peer, Ifindex: found.LinkIndex}, err
	}
	source, ok := netip.AddrFromSlice(found.Src)
	if !ok {
		return Route{}, fault.Explain(unix.ENETUNREACH, "the interface has no address to send from: add one with `ip address add`")
	}
	return Route{Source: source.Unmap(), Ifindex: found.LinkIndex}, nil
}

func (h host) Reach(source netip.Addr, ifindex int, peer netip.Addr) Reach {
	if !h.noNetlink {
		// Only the table's entry tells: IPv4 takes whatever has no route for a neighbour on the interface.
		routes, err := netlink.RouteGetWithOptions(peer.AsSlice(), &netlink.RouteGetOptions{SrcAddr: source.AsSlice(), OifIndex: ifindex, FIBMatch: true})
		if err == nil && len(routes) > 0 {
			return reachOf(routes[0], ifindex)
		}
		if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) || errors.Is(err, unix.EINVAL) {
			return NoRoute
		}
	}
	if chosen, err := socketSource(netip.Addr{}, 0, peer); err == nil && chosen == source {
		return GatewayRoute
	}
	if _, err := socketSource(source, ifindex, peer); err == nil {
		return DefaultRoute
	}
	return NoRoute
}

func reachOf(route netlink.Route, ifindex int) Reach {
	// IPv6 answers with a route through another interface, if that is all it has.
	through := route.LinkIndex == ifindex || slices.ContainsFunc(route.MultiPath, func(hop *netlink.NexthopInfo) bool { return hop.LinkIndex == ifindex })
	length := 0
	if route.Dst != nil {
		length, _ = route.Dst.Mask.Size()
	}
	switch {
	case !through, route.Type != unix.RTN_UNICAST && route.Type != unix.RTN_LOCAL:
		return NoRoute
	case length == 0:
		return DefaultRoute
	case route.Gw != nil || route.Via != nil || len(route.MultiPath) > 0:
		return GatewayRoute
	}
	return OnLink
}

func socketAddress(addr netip.Addr, ifindex, port int) (family int, _ unix.Sockaddr) {
	if addr.Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Addr: addr.As4(), Port: port}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: addr.As16(), Port: port, ZoneId: uint32(ifindex)}
}

// socketSource asks a UDP socket, bound to source and ifindex where they are set, which source it would use. Nothing is sent.
func socketSource(source netip.Addr, ifindex int, peer netip.Addr) (netip.Addr, error) {
	const roceV2Port = 4791
	family, to := socketAddress(peer, ifindex, roceV2Port)
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return netip.Addr{}, err
	}
	defer unix.Close(fd)
	if ifindex != 0 {
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, ifindex); err != nil {
			return netip.Addr{}, err
		}
	}
	if source.IsValid() {
		_, from := socketAddress(source, ifindex, 0)
		if err := unix.Bind(fd, from); err != nil {
			return netip.Addr{}, err
		}
	}
	if err := unix.Connect(fd, to); err != nil {
		return netip.Addr{}, err
	}
	local, err := unix.Getsockname(fd)
	switch local := local.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrFrom4(local.Addr), nil
	case *unix.SockaddrInet6:
		return netip.AddrFrom16(local.Addr), nil
	}
	return netip.Addr{}, err
}

// interfaceWithGID stands in for the list of addresses, which needs netlink.
func (h host) interfaceWithGID(address netip.Addr) (int, error) {
	devices, err := sysfsDevices()
	if err != nil {
		return 0, err
	}
	for _, dev := range devices {
		for _, port := range dev.Ports {
			entries, _ := h.GIDs(dev, port.Number) // a device that has just gone has none
			for _, entry := range entries {
				if entry.GID == address.As16() && entry.NetdevIfindex != 0 {
					return int(entry.NetdevIfindex), nil
				}
			}
		}
	}
	return 0, fault.Explain(unix.ENETUNREACH, "it leaves from %v, which is no RDMA device's address: use an address of the peer on an RDMA network", address)
}

// askInterface runs ioctls on one request. They need neither netlink nor sysfs,
// and answer for the caller's network namespace.
func askInterface(request *unix.Ifreq, questions ...uint) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	for _, question := range questions {
		if err := unix.IoctlIfreq(fd, question, request); err != nil {
			return err
		}
	}
	return nil
}

func interfaceIndex(name string) (int, error) {
	request, err := unix.NewIfreq(name)
	if err != nil || name == "" {
		return 0, unix.ENODEV
	}
	err = askInterface(request, unix.SIOCGIFINDEX)
	return int(request.Uint32()), err
}

func (host) Interface(ifindex int) (Interface, error) {
	var mtu, flags unix.Ifreq
	mtu.SetUint32(uint32(ifindex))
	flags.SetUint32(uint32(ifindex))
	err := askInterface(&mtu, unix.SIOCGIFNAME, unix.SIOCGIFMTU)
	if err == nil {
		err = askInterface(&flags, unix.SIOCGIFNAME, unix.SIOCGIFFLAGS)
	}
	if err != nil {
		return Interface{}, fmt.Errorf("query network interface %d: %w", ifindex, err)
	}
	const up = unix.IFF_UP | unix.IFF_RUNNING
	return Interface{Name: mtu.Name(), MTU: int(mtu.Uint32()), Up: flags.Uint16()&up == up}, nil
}
