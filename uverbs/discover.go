package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// DeviceInfo describes a device without opening it.
type DeviceInfo struct {
	_ struct{}

	Name     string // such as "mlx5_0"
	Driver   string // such as "mlx5" or "rxe"
	GUID     uint64
	Firmware string
	Node     string // path of its character device
	PCI      string // PCI address, or "" for a software device
	NUMANode int    // -1 if unknown
	Ports    int
	Netdev   string // network interface of the first port that has one
	Active   bool   // whether any port is active

	// Err is nil if the device can be opened, and otherwise says why not and what to do.
	Err error
}

func describe(dev kernel.Device) DeviceInfo {
	info := DeviceInfo{
		Name: dev.Name, Driver: dev.Driver, GUID: dev.GUID, Firmware: dev.Firmware, Node: dev.Node,
		PCI: dev.PCI, NUMANode: dev.NUMANode, Ports: len(dev.Ports), Err: dev.Err,
	}
	for _, port := range dev.Ports {
		info.Netdev, info.Active = cmp.Or(info.Netdev, port.Netdev), info.Active || port.Active
	}
	if findDriver(dev.DriverID) == nil {
		info.Err = fault.Unsupported("its driver is %s, and pureverbs has providers only for %s", cmp.Or(dev.Driver, "unknown"), providerNames("and"))
	}
	return info
}

// Devices lists the machine's RDMA devices, those that cannot be used included.
// A machine without RDMA has an empty list and no error.
func Devices() ([]DeviceInfo, error) {
	devices, err := kernel.Host().Devices()
	if err != nil {
		return nil, fmt.Errorf("list RDMA devices: %w", err)
	}
	infos := make([]DeviceInfo, len(devices))
	for i, dev := range devices {
		infos[i] = describe(dev)
	}
	return infos, nil
}

// Open opens the device with the given name, or the one that the network interface with that name leads to.
// The interface may be IPoIB, a VLAN, a macvlan or a bond, under any of its names. For "" it opens the first
// usable device. It prefers an active one, and among those one with an address in this network namespace.
func Open(name string) (*Device, error) { return openByName(kernel.Host(), name) }

// OpenFor opens the device through which the IP address peer is reached, or which has that address. Rules
// by source and VRFs count. An InfiniBand device is found through its IPoIB interface.
func OpenFor(peer netip.Addr) (*Device, error) { return openForPeer(kernel.Host(), peer) }

func openByName(system kernel.System, name string) (*Device, error) {
	devices, err := listSome(system)
	if err != nil {
		return nil, err
	}
	if name == "" {
		return openFirst(system, devices)
	}
	if index := slices.IndexFunc(devices, func(dev kernel.Device) bool { return dev.Name == name }); index >= 0 {
		return open(system, devices[index])
	}
	host, err := routing.Survey(system, devices)
	if err != nil {
		return nil, err
	}
	ports := host.Named(name)
	if len(ports) == 0 {
		return nil, fmt.Errorf("%w: none is named %q or sits on such an interface; choose from %s", ErrNoDevice, name, summarize(devices))
	}
	return open(system, *ports[0].Device)
}

func openFirst(system kernel.System, devices []kernel.Device) (*Device, error) {
	var addrs []routing.Address
	if len(devices) > 1 {
		host, err := routing.Survey(system, devices)
		if err != nil {
			return nil, err
		}
		addrs = host.Addresses()
	}
	rank := func(dev kernel.Device) int {
		addressed := slices.ContainsFunc(dev.Ports, func(p kernel.Port) bool { return p.GUID != 0 }) ||
			slices.ContainsFunc(addrs, func(a routing.Address) bool { return a.Port.Device.Name == dev.Name && !a.Addr.IsLinkLocalUnicast() })
		switch {
		case !describe(dev).Active:
			return 2
		case !addressed:
			return 1
		}
		return 0
	}
	var errs []error
	for _, dev := range slices.SortedStableFunc(slices.Values(devices), func(a, b kernel.Device) int { return rank(a) - rank(b) }) {
		device, err := open(system, dev)
		if err == nil {
			return device, nil
		}
		errs = append(errs, err)
	}
	return nil, fmt.Errorf("%w: %w", ErrNoDevice, errors.Join(errs...))
}

func openForPeer(system kernel.System, peer netip.Addr) (*Device, error) {
	if !peer.IsValid() {
		return nil, fault.Invalid("open a device for a peer: the address is empty")
	}
	devices, err := listSome(system)
	if err != nil {
		return nil, err
	}
	host, err := routing.Survey(system, devices)
	if err != nil {
		return nil, err
	}
	local, err := host.Toward(peer)
	if err != nil {
		return nil, err
	}
	return open(system, *local.Port.Device)
}

// listSome returns at least one device, or an error that says how to get one.
func listSome(system kernel.System) ([]kernel.Device, error) {
	devices, err := system.Devices()
	switch {
	case err != nil:
		return nil, fmt.Errorf("list RDMA devices: %w", err)
	case len(devices) > 0:
		return devices, nil
	case kernel.CheckHost() != nil:
		return nil, fmt.Errorf("%w: %w", ErrNoDevice, kernel.CheckHost())
	}
	return nil, fmt.Errorf("%w: the kernel lists none; load your adapter's driver (modprobe mlx5_ib); %s", ErrNoDevice, remedyAddRxe)
}

func summarize(devices []kernel.Device) string { return routing.Summarize(devices) }
