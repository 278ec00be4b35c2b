// Package sim plays the kernel's half of Soft-RoCE in process, so that the real
// commands and the real rxe provider run on any system without a system call.
//
// It follows Linux 6.12 in limits, states, errnos and completion statuses, but
// reports the true status of a request that fails locally, and checks the bounds
// of a memory window. A request runs to completion inside its doorbell; only one
// that must be retried waits for a timer.
//
// A device can also have the DC transport, or be an EFA for the real efa provider.
package sim

import (
	"fmt"
	"net/netip"
	"sync"
)

// A Fabric is a network of devices. The zero value is an empty one.
type Fabric struct {
	// mu guards the fabric and all in it. Exported methods and timers take it,
	// and everything else in the package expects it to be held.
	mu      sync.Mutex
	devices []*Device
	byAddr  map[netip.Addr]*Device
	cuts    map[link]bool
	usage   Usage
	serial  uint32 // varies the low byte of memory keys

	// Scratch space of the request being executed.
	local, remote [maxSGE][]byte
	header        [datagramHeaderSize]byte
	word          [wordSize]byte
	faulted       []*queuePair
}

// A link is a pair of devices, in the order of their indices.
type link struct{ low, high int }

func linkOf(a, b *Device) link { return link{min(a.index, b.index), max(a.index, b.index)} }

// Usage counts what a program must give back.
type Usage struct {
	Objects     int // domains, regions, windows, queues and address handles
	Mappings    int
	Descriptors int
}

// Usage returns what is in use on all of the fabric's devices.
func (f *Fabric) Usage() Usage {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.usage
}

// NewDevice adds a machine with one device, which has the address addr and a link-local one.
func (f *Fabric) NewDevice(addr netip.Addr) (*Device, error) {
	return f.addDevice(addr, func(*Device) {})
}

func (f *Fabric) addDevice(addr netip.Addr, equip func(*Device)) (*Device, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	addr = plain(addr)
	if !addr.IsValid() || addr.IsUnspecified() || addr.IsMulticast() {
		return nil, fmt.Errorf("a device cannot have the address %v; give it a unicast one, such as 10.0.0.1", addr)
	}
	d := newDevice(f, len(f.devices), addr)
	equip(d)
	for _, gid := range d.gids {
		if other := f.find(gid); other != nil && !other.unplugged {
			return nil, fmt.Errorf("device %s has the address %v already; choose another", other.name, gid)
		}
	}
	if f.byAddr == nil {
		f.byAddr, f.cuts = map[netip.Addr]*Device{}, map[link]bool{}
	}
	for _, gid := range d.gids {
		f.byAddr[gid] = d
	}
	f.devices = append(f.devices, d)
	return d, nil
}

// Partition drops all traffic between the devices with the addresses a and b.
func (f *Fabric) Partition(a, b netip.Addr) error { return f.setCut(a, b, true) }

// Heal undoes Partition. Requests that have retries left go through at once.
func (f *Fabric) Heal(a, b netip.Addr) error { return f.setCut(a, b, false) }

func (f *Fabric) setCut(a, b netip.Addr, cut bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	var ends [2]*Device
	for i, addr := range [...]netip.Addr{a, b} {
		ends[i] = f.find(addr)
		if ends[i] == nil {
			return fmt.Errorf("no device of the fabric has the address %v", addr)
		}
	}
	if ends[0] == ends[1] {
		return fmt.Errorf("%v and %v are the same device, and there is no link between a device and itself", a, b)
	}
	f.cuts[linkOf(ends[0], ends[1])] = cut
	if cut {
		return nil
	}
	for _, d := range ends {
		d.cm.linkHealed()
		for _, q := range d.qps.items {
			if q.stall == awaitingAnswer && q.route.device() != nil {
				q.resume()
			}
		}
	}
	return nil
}

// plain strips what a packet does not carry of an address.
func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// find returns the device that has or last had addr, or nil.
func (f *Fabric) find(addr netip.Addr) *Device { return f.byAddr[plain(addr)] }

// connected reports whether packets pass between two devices.
func (f *Fabric) connected(a, b *Device) bool {
	return !a.unplugged && !b.unplugged && !f.cuts[linkOf(a, b)]
}
