package cm

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// sockAddr returns the kernel's form of an address, in which the zone is an interface's index.
func sockAddr(system kernel.System, addr netip.Addr, port uint16) (kernel.SockAddr, error) {
	a := kernel.SockAddr{Addr: addr.WithZone("").Unmap(), Port: port}
	switch zone := addr.Zone(); {
	case a.Addr.IsMulticast():
		return a, fault.Invalid("%v is a multicast group, and a connection needs a unicast address", a.Addr)
	case !routing.NeedsZone(a.Addr):
	case zone == "":
		return a, fault.Invalid("a link-local address needs a zone: name the interface, as in [%v%%eth0]:%d", addr, port)
	default:
		var err error
		if a.Scope, err = routing.ZoneIndex(system, zone); err != nil {
			return a, fault.Invalid("the zone %q is not a network interface of this machine", zone)
		}
	}
	return a, nil
}

// addrPort undoes sockAddr.
func addrPort(system kernel.System, a kernel.SockAddr) netip.AddrPort {
	addr := a.Addr.Unmap()
	if routing.NeedsZone(addr) && a.Scope != 0 {
		if netdev, err := system.Interface(a.Scope); err == nil {
			addr = addr.WithZone(netdev.Name)
		} else {
			addr = addr.WithZone(strconv.Itoa(a.Scope))
		}
	}
	return netip.AddrPortFrom(addr, a.Port)
}

// scopeOf returns the index of the interface that has the local address of route, or 0. The kernel does not give
// that index with a request that it has received.
func scopeOf(system kernel.System, device kernel.Device, route kernel.CMRoute) int {
	entries, _ := system.GIDs(device, route.Port) // a device that has just gone has none
	for _, entry := range entries {
		if entry.GID == route.Local.Addr.As16() {
			return int(entry.NetdevIfindex)
		}
	}
	return 0
}

// bind says which of the meanings of the kernel's errno applies.
func bind(system kernel.System, id kernel.CMID, local kernel.SockAddr) error {
	err := id.Bind(local)
	switch {
	case errors.Is(err, syscall.EACCES) && local.Port > 0 && local.Port < 1024:
		return fmt.Errorf("%w: a port below 1024 needs CAP_NET_BIND_SERVICE; choose a higher one", err)
	case errors.Is(err, syscall.ENODEV):
		return fmt.Errorf("%w (%w): the interface with %v has none; use an address of an RDMA interface, which `pureverbs devices` lists", uverbs.ErrNoDevice, err, local.Addr)
	case !errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EADDRINUSE):
		return err
	case errors.Is(err, syscall.EADDRNOTAVAIL) && !local.Addr.IsUnspecified() && !isOwn(system, local):
		return fmt.Errorf("%w: %v is not an address of this machine", err, local.Addr)
	case local.Port == 0:
		return fmt.Errorf("%w: every local port is taken; close connections, or widen net.ipv4.ip_local_port_range", err)
	}
	return fmt.Errorf("%w: RDMA port %d is taken; choose another, or find its owner with `rdma resource show cm_id`", syscall.EADDRINUSE, local.Port)
}

func isOwn(system kernel.System, a kernel.SockAddr) bool {
	if !routing.NeedsZone(a.Addr) {
		a.Scope = 0
	}
	route, err := system.Route(a.Addr, a.Scope)
	return err == nil && route.Source == a.Addr
}

func wrongDevice(addr netip.Addr, device *kernel.Device) error {
	return fault.Invalid("%v belongs to another device than %s; use an address of that one, or leave Config.Device unset", addr, device.Name)
}
