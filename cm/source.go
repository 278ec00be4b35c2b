package cm

import (
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// source returns the address to bind to, or none if the kernel may choose.
func (config *Config) source(remote kernel.SockAddr) (kernel.SockAddr, error) {
	system, device := config.machine()
	addr, port := config.LocalAddr.Addr().Unmap(), config.LocalAddr.Port()
	if addr.IsValid() && !addr.IsUnspecified() {
		if addr.Is4() != remote.Addr.Is4() || addr.IsLoopback() {
			return kernel.SockAddr{}, fault.Invalid("LocalAddr %v cannot reach %v; use a device's address of the same IP version", addr, remote.Addr)
		}
		return sockAddr(system, addr, port)
	}
	peer := addrPort(system, remote).Addr()
	if device != nil {
		source, err := sourceOn(system, device, peer)
		return sourceAddr(source, port), err
	}
	if source, found := sourceBeyondKernel(system, peer); found {
		return sourceAddr(source, port), nil
	}
	switch {
	case port == 0:
		return kernel.SockAddr{}, nil
	case remote.Addr.Is4():
		return kernel.SockAddr{Addr: netip.IPv4Unspecified(), Port: port}, nil
	}
	return kernel.SockAddr{Addr: netip.IPv6Unspecified(), Port: port}, nil
}

func sourceAddr(source routing.Source, port uint16) kernel.SockAddr {
	a := kernel.SockAddr{Addr: source.Addr, Port: port}
	if routing.NeedsZone(a.Addr) {
		a.Scope = source.Ifindex
	}
	return a
}

// sourceBeyondKernel finds what the kernel would not: a route in a VRF, or one that a rule by source selects.
func sourceBeyondKernel(system kernel.System, peer netip.Addr) (routing.Source, bool) {
	if _, reach := routing.KernelChoice(system, peer); reach == kernel.OnLink {
		return routing.Source{}, false
	}
	host, err := survey(system, nil)
	if err != nil {
		return routing.Source{}, false
	}
	local, err := host.Toward(peer)
	return local.Source, err == nil
}

// sourceOn returns the address of device from which to reach peer.
func sourceOn(system kernel.System, device *kernel.Device, peer netip.Addr) (routing.Source, error) {
	usual, usualReach := routing.KernelChoice(system, peer)
	if usualReach > kernel.DefaultRoute && slices.ContainsFunc(device.Ports, func(p kernel.Port) bool { return p.Ifindex == usual.Ifindex }) {
		return usual, nil
	}
	host, err := survey(system, device)
	if err != nil {
		return routing.Source{}, err
	}
	local, reach := host.Best(peer)
	switch {
	case len(host.Addresses()) == 0:
		return routing.Source{}, fmt.Errorf("%w: the connection manager needs an IP address, and %s has none in this network namespace; "+
			"add one to its interface, which on InfiniBand is IPoIB", uverbs.ErrNoDevice, device.Name)
	case !local.Addr.IsValid() || routing.NeedsZone(local.Addr) != routing.NeedsZone(peer):
		return routing.Source{}, fault.Explain(syscall.ENETUNREACH, "%s has no address of the IP version and scope of %v; add one to its interface, or use another device", device.Name, peer)
	case reach == kernel.NoRoute && usualReach != kernel.NoRoute && usual.Addr != routing.Plain(peer):
		netdev, _ := system.Interface(usual.Ifindex) // the name is only for the text
		return routing.Source{}, fmt.Errorf("%w: %v is reached through %s, and %s has no route to it; use an address of the peer on that device's network",
			uverbs.ErrNoDevice, peer, netdev.Name, device.Name)
	}
	return local.Source, nil
}

// survey looks at device, or if that is nil at all that are active and can be opened.
func survey(system kernel.System, device *kernel.Device) (*routing.Host, error) {
	if device != nil {
		return routing.Survey(system, []kernel.Device{*device})
	}
	devices, err := system.Devices()
	if err != nil {
		return nil, err
	}
	return routing.Survey(system, slices.DeleteFunc(devices, func(dev kernel.Device) bool {
		return dev.Err != nil || !slices.ContainsFunc(dev.Ports, func(p kernel.Port) bool { return p.Active })
	}))
}

// thisMachine returns an address of a local device, IPv4 if there is one.
func (config *Config) thisMachine(port uint16) (kernel.SockAddr, error) {
	system, device := config.machine()
	if addr := config.LocalAddr.Addr().Unmap(); addr.IsValid() && !addr.IsUnspecified() {
		return sockAddr(system, addr, port)
	}
	host, err := survey(system, device)
	if err != nil {
		return kernel.SockAddr{}, err
	}
	if own := host.Addresses(); len(own) > 0 {
		return sourceAddr(own[0].Source, port), nil
	}
	return kernel.SockAddr{}, fmt.Errorf("%w: RDMA has no loopback interface, and no active device has an IP address; "+
		"give one an address, or see what `pureverbs doctor` says", uverbs.ErrNoDevice)
}
