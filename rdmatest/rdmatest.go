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

// A Fabric is a network of simulated devices, each of which is on a simulated machine of its own. Its methods are
// safe for concurrent use.
//
// In a test, use [NewFabric]. Elsewhere, the zero value is an empty fabric, which the program must close. A method
// that is given an invalid, taken or unknown address fails the test of a fabric from NewFabric, and panics on any
// other fabric.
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

// NewDevice adds a device with the given IPv4 or IPv6 address to the fabric, and opens it. The device also gets a
// link-local address.
func (f *Fabric) NewDevice(addr netip.Addr) *uverbs.Device { return f.open(f.network.NewDevice(addr)) }

// NewDCDevice is like [Fabric.NewDevice], but the device also has the transports [uverbs.DCI] and [uverbs.DCT]. A
// request with a wrong DC key fails with work.StatusRemoteAccess, and a request to a target that does not exist
// times out.
func (f *Fabric) NewDCDevice(addr netip.Addr) *uverbs.Device {
	return f.open(f.network.NewDCDevice(addr))
}

// EFAConfig says which features a simulated EFA lacks. The zero value gives a recent device, which has them all.
type EFAConfig struct {
	_ struct{}

	NoWrites     bool // the device cannot write, as on p4d and c7gn instances
	NoReads      bool // the device can neither read nor write, as on the oldest instances
	NoInterrupts bool // the device's CQs raise no events, as with the oldest firmware
	// Seed varies the order in which the device works. That order also depends on the Go scheduler, so the same
	// seed does not repeat a run exactly.
	Seed uint64
}

// NewEFA adds a device that behaves as an AWS Elastic Fabric Adapter does, and opens it with the library's real efa
// provider. The device has the transports [uverbs.SRD] and [uverbs.UD], an EFA's limits, and no connection manager.
// It reaches only other EFAs, through its one GID, which is link-local. addr only names the device to Partition and
// Heal.
//
// The device works in the background and in random order. Requests overtake each other, as do the pieces of one
// read or write, and a buffer is read only when its turn comes. A request to a silent peer fails after half a
// second.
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

// Partition drops all traffic between the devices with the addresses a and b. As with a cut cable beyond a switch,
// neither device is told. Unreliable messages are lost, and a reliable request fails once its retries have timed
// out.
func (f *Fabric) Partition(a, b netip.Addr) { f.check("partition", f.network.Partition(a, b)) }

// Heal undoes [Fabric.Partition]. Requests that still have retries left then succeed.
func (f *Fabric) Heal(a, b netip.Addr) { f.check("heal", f.network.Heal(a, b)) }

// Unplug removes a device as a hardware fault would. Calls that wait on the device fail with
// [uverbs.ErrDeviceLost], its objects can still be closed, and its peers' requests time out. NewDevice can then use
// its address again.
func (f *Fabric) Unplug(device *uverbs.Device) {
	f.mu.Lock()
	machine := f.machines[device]
	f.mu.Unlock()
	if machine == nil {
		f.check("unplug", errors.New("the device is not on this fabric; pass one that its NewDevice returned"))
	}
	machine.Unplug()
}

// Close closes every device of the fabric, and every object that was made on them.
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
