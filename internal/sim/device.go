package sim

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

const (
	portNumber = 1
	// ifindex is the index of each machine's only network interface.
	ifindex      = 2
	netdev       = "eth0"
	netdevMTU    = 4200
	driverABI    = 2
	guidPrefix   = 0x0200_00ff_fe00_0000
	machineBytes = 64 << 30
)

// A Device is a machine with one RDMA device. It is a kernel.System.
type Device struct {
	fabric *Fabric
	index  int
	name   string
	guid   uint64
	gids   [2]netip.Addr // the link-local address, then the given one

	dc  bool
	efa *adapter // or nil

	unplugged bool
	files     map[*file]bool
	qps       pool[queuePair]
	regions   pool[region]
	windows   pool[window]
	routes    pool[route]
	groups    map[netip.Addr][]*queuePair
	counters  [len(counterNames)]uint64
	cm        manager

	locked, lockLimit uint64
}

var _ kernel.System = (*Device)(nil)

func newDevice(f *Fabric, index int, addr netip.Addr) *Device {
	guid := guidPrefix | uint64(index+1)
	linkLocal := [16]byte{0xfe, 0x80}
	binary.BigEndian.PutUint64(linkLocal[8:], guid)
	return &Device{
		fabric: f, index: index, name: fmt.Sprint("sim", index), guid: guid,
		gids:  [...]netip.Addr{netip.AddrFrom16(linkLocal), addr},
		files: map[*file]bool{}, groups: map[netip.Addr][]*queuePair{}, lockLimit: kernel.Unlimited,
		qps:     newPool[queuePair](firstQP, maxObjects),
		regions: newPool[region](1, firstWindow-1),
		windows: newPool[window](firstWindow, maxObjects),
		routes:  newPool[route](1, maxAH),
	}
}

// Addr returns the address that the device was made with.
func (d *Device) Addr() netip.Addr { return d.gids[1] }

// hasManager reports whether the connection manager can use the device.
func (d *Device) hasManager() bool { return !d.unplugged && d.efa == nil }

// SetLockLimit sets the machine's RLIMIT_MEMLOCK. At first there is none.
func (d *Device) SetLockLimit(bytes uint64) {
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	d.lockLimit = bytes
}

// ReuseQPNumbers gives each new queue pair the lowest free number, as hardware may.
func (d *Device) ReuseQPNumbers() {
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	d.qps.lowestFirst = true
}

// Unplug removes the device as a hardware fault would. Its users get a fatal
// event, and EIO from all but the commands that destroy. Its peers get silence.
func (d *Device) Unplug() {
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	if d.unplugged {
		return
	}
	d.unplugged = true
	for _, q := range d.qps.items {
		q.stopWaiting()
	}
	for f := range d.files {
		f.raise(nil, 0, abi.EventDeviceFatal)
	}
	d.cm.deviceRemoved()
}

// Devices lists the device until it is unplugged.
func (d *Device) Devices() ([]kernel.Device, error) {
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	if d.unplugged {
		return nil, nil
	}
	if d.efa != nil {
		return []kernel.Device{d.efa.describe()}, nil
	}
	return []kernel.Device{{
		Index: d.index, Name: d.name, Driver: "rxe", DriverID: abi.DriverRxe, DriverABI: driverABI, GUID: d.guid, NUMANode: -1,
		Ports: []kernel.Port{{Number: portNumber, Active: true, Netdev: netdev, Ifindex: ifindex}},
		Node:  "(in process)",
	}}, nil
}

// Open opens the device.
func (d *Device) Open(kernel.Device) (kernel.File, error) {
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	if d.unplugged {
		return nil, syscall.ENODEV
	}
	f := &file{device: d, objects: map[uint32]object{}, streams: map[uint32]*stream{}, offers: map[uint64][]byte{}, mapped: map[*byte]bool{}}
	d.files[f] = true
	d.fabric.usage.Descriptors++
	return f, nil
}

// GIDs returns the GID table.
func (d *Device) GIDs(_ kernel.Device, port int) ([]abi.GIDEntry, error) {
	if port != portNumber {
		return nil, syscall.EINVAL
	}
	return d.gidTable(), nil
}

func (d *Device) gidTable() []abi.GIDEntry {
	if d.efa != nil {
		return []abi.GIDEntry{{GID: d.gids[0].As16(), PortNum: portNumber, GIDType: abi.GIDTypeIB}}
	}
	table := make([]abi.GIDEntry, len(d.gids))
	for i, gid := range d.gids {
		table[i] = abi.GIDEntry{GID: gid.As16(), GIDIndex: uint32(i), PortNum: portNumber, GIDType: abi.GIDTypeRoCEV2, NetdevIfindex: ifindex}
	}
	return table
}

// WatchRemoval never calls back, because Unplug sends an event.
func (*Device) WatchRemoval(kernel.Device, func()) (io.Closer, error) { return io.NopCloser(nil), nil }

// Memory returns the machine's limits.
func (d *Device) Memory() kernel.Memory {
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	return kernel.Memory{Physical: machineBytes, LockLimit: d.lockLimit}
}

// AdviseHugePages does nothing.
func (*Device) AdviseHugePages([]byte) {}
