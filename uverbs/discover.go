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
	GUID     uint64 // the globally unique identifier of the device
	Firmware string // the version of its firmware
	Node     string // the path of its character device
	PCI      string // its PCI address, or "" for a software device
	NUMANode int    // the NUMA node that it is attached to, or -1 if unknown
	Ports    int    // how many ports it has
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

// Devices lists the machine's RDMA devices, including those that cannot be used. On a machine without RDMA it
// returns an empty list and no error.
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

// Open opens the device with the given name. The name may also be any name of a network interface that leads to the
// device: its own interface, IPoIB, a VLAN, a macvlan or a bond.
//
// If name is "", Open takes the first usable device. It prefers a device with an active port, and among those one
// that has an address in this network namespace.
func Open(name string) (*Device, error) { return openByName(kernel.Host(), name) }

// OpenFor opens the device that lies on the route to the IP address peer, or that has this address itself. It takes
// VRFs and routing rules by source address into account. It finds an InfiniBand device through that device's IPoIB
// interface.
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
