// Package rdmatest provides RDMA devices that live inside the process, for
// testing programs on any system, with no hardware, kernel module or privilege.
//
// A device behaves as Linux 6.12's Soft-RoCE does, and is driven by the same
// code. Keys, bounds, rights and queue limits are all checked. Its rings and
// transfers are ordinary Go memory, which the race detector watches. Every
// Config that has a Device takes one of these. A fabric that is made inside a
// testing/synctest bubble times its retries by the bubble's clock.
//
// Unlike a real device, one of these has usually completed a request when the
// post returns, and has an MTU of 4096. Code that relies on either passes here
// and fails there, so wait for completions, and ask the port for its MTU.
//
// [Fabric.NewDCDevice] adds the DC transport of a ConnectX to such a device, and
// [Fabric.NewEFA] makes one that is as unordered as an AWS EFA.
package rdmatest

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Fabric is a network of devices, each on a machine of its own. Its methods
// are safe for concurrent use.
//
// The zero value is an empty fabric for use outside tests; call Close when done.
// Where a fabric from NewFabric fails its test, because an address is invalid,
// taken or unknown, such a fabric panics.
type Fabric struct {
	test    testing.TB // or nil
	network sim.Fabric

	mu       sync.Mutex
	machines map[*uverbs.Device]*sim.Device
}

// NewFabric returns an empty fabric that is closed when the test ends.
func NewFabric(t testing.TB) *Fabric {
	f := &Fabric{test: t}
	t.Cleanup(func() {
		if err := f.Close(); err != nil {
			t.Errorf("rdmatest: close the fabric: %v", err)
		}
	})
	return f
}

// NewDevice adds a device with the given IPv4 or IPv6 address, and opens it.
// The device also has a link-local address.
func (f *Fabric) NewDevice(addr netip.Addr) *uverbs.Device { return f.open(f.network.NewDevice(addr)) }

// NewDCDevice is NewDevice for a device that also has uverbs.DCI and uverbs.DCT. A request with a
// wrong key fails with work.StatusRemoteAccess, and one to a target that does not exist times out.
func (f *Fabric) NewDCDevice(addr netip.Addr) *uverbs.Device {
	return f.open(f.network.NewDCDevice(addr))
}

// EFAConfig says what an EFA lacks. The zero value is a recent one.
type EFAConfig struct {
	_ struct{}

	NoWrites     bool // as on p4d and c7gn instances
	NoReads      bool // as on the oldest ones; it implies NoWrites
	NoInterrupts bool // as with the oldest firmware
	// Seed varies the order of the device's work. That also depends on the Go scheduler, so it does not repeat exactly.
	Seed uint64
}

// NewEFA adds a device that behaves as an AWS Elastic Fabric Adapter does, and is driven by
// the same code. It has uverbs.SRD and uverbs.UD, an EFA's limits, and no connection manager.
// It reaches only other EFAs, by its one GID, which is link-local; addr names it to Partition and Heal.
//
// It works in the background and in random order: requests overtake each other, the pieces
// of one read or write do too, and a buffer is read only when its turn comes. A request
// to a silent peer fails after half a second.
func (f *Fabric) NewEFA(addr netip.Addr, config EFAConfig) *uverbs.Device {
	return f.open(f.network.NewEFA(addr, sim.EFA{NoReads: config.NoReads, NoWrites: config.NoWrites, NoInterrupts: config.NoInterrupts, Seed: config.Seed}))
}

func (f *Fabric) open(machine *sim.Device, err error) *uverbs.Device {
	f.check("add a device", err)
	device, err := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Open(machine, "")
	f.check("open a device", err)

	f.mu.Lock()
	defer f.mu.Unlock()
	if f.machines == nil {
		f.machines = map[*uverbs.Device]*sim.Device{}
	}
	f.machines[device] = machine
	return device
}

// Partition drops all traffic between the devices with the addresses a and b.
// As with a cut cable beyond a switch, nobody is told: unreliable messages are
// lost, and a reliable request fails once its retries have timed out.
func (f *Fabric) Partition(a, b netip.Addr) { f.check("partition", f.network.Partition(a, b)) }

// Heal undoes Partition. Requests that still have retries left go through.
func (f *Fabric) Heal(a, b netip.Addr) { f.check("heal", f.network.Heal(a, b)) }

// Unplug removes a device as a hardware fault would. Its waiters fail with
// uverbs.ErrDeviceLost, everything on it can still be closed, and its peers time
// out. NewDevice can then use its address again.
func (f *Fabric) Unplug(device *uverbs.Device) {
	f.mu.Lock()
	machine := f.machines[device]
	f.mu.Unlock()
	if machine == nil {
		f.check("unplug", errors.New("the device is not on this fabric; pass one that its NewDevice returned"))
	}
	machine.Unplug()
}

// Close closes every device of the fabric, and all that was made on them.
func (f *Fabric) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	var err error
	for device := range f.machines {
		err = errors.Join(err, device.Close())
	}
	return err
}

// check does not return if there is an error.
func (f *Fabric) check(operation string, err error) {
	if err == nil {
		return
	}
	err = fmt.Errorf("rdmatest: %s: %w", operation, err)
	if f.test == nil {
		panic(err)
	}
	f.test.Fatal(err)
}
