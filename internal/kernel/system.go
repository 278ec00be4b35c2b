// Package kernel is the seam between the library and the machine. A System is
// Linux, or the in-process stand-in of package sim. Commands cross the seam
// holding byte slices, so both run the same encoders and the same providers.
package kernel

import (
	"io"

	"github.com/pureverbs/pureverbs/abi"
)

// A System stands for the machine. Errors of the kernel's wrap a syscall.Errno.
type System interface {
	// Devices lists every RDMA device, usable or not. A machine without RDMA has none.
	Devices() ([]Device, error)
	// Open opens a device's uverbs node.
	Open(Device) (File, error)
	// GIDs reads a port's populated GID entries where the kernel has no method for it.
	GIDs(dev Device, port int) ([]abi.GIDEntry, error)
	// PKeys reads a port's partition keys, by index, up to the last that is in use.
	PKeys(dev Device, port int) ([]uint16, error)
	// Counters reads the port and hardware counters of a port.
	Counters(dev Device, port int) (map[string]uint64, error)
	// WatchRemoval calls removed, from a goroutine of its own, once somebody starts
	// to remove dev. It is for drivers that send no event. Close the result to stop.
	WatchRemoval(dev Device, removed func()) (io.Closer, error)

	// Memory returns the limits on what the process can register.
	Memory() Memory
	// AdviseHugePages asks for huge pages behind b. It is only a hint.
	AdviseHugePages(b []byte)

	NetworkSystem
	CMSystem
}

// A Device is an RDMA device as discovery finds it.
type Device struct {
	Index     int    // the kernel's number, which survives renaming; -1 if only sysfs was readable
	Name      string // such as "mlx5_0"
	Driver    string // such as "mlx5", "rxe" or "efa"; empty if unknown
	DriverID  uint32 // one of abi.Driver*
	DriverABI int    // version of the driver-private command data
	GUID      uint64 // node GUID, in host order
	Firmware  string
	PCI       string // such as "0000:3b:00.0"; empty for a software device
	NUMANode  int    // -1 if unknown
	Ports     []Port
	Linux     Release // of the kernel that has it

	Node   string // path of the uverbs character device
	Number uint64 // its device number

	// Stored is nil unless the device is simulated. Such a device cannot see a store to one of its registers, and must be told.
	Stored func(register *uint32)

	// Err says why the node cannot be opened (absent, forbidden), with the remedy.
	Err error
}

// A Port is what discovery knows of a port without opening its device.
type Port struct {
	Number  int
	Active  bool
	Netdev  string // empty if there is none, or it is in another namespace
	Ifindex int
	GUID    uint64 // of an InfiniBand port, or 0
}

// Unlimited is the value of a limit that does not apply.
const Unlimited = ^uint64(0)

// Memory holds limits in bytes.
type Memory struct {
	Physical  uint64 // the machine's RAM
	LockLimit uint64 // RLIMIT_MEMLOCK, or Unlimited if the process is exempt
}

// A File is an open uverbs node. Its methods may be called concurrently, but
// not during or after Close.
type File interface {
	// Call runs an ioctl method. ENOTTY means that the kernel has no such
	// interface, and EPROTONOSUPPORT that it lacks this method.
	Call(*Method) error
	// Write runs a command through write(2).
	Write(*Command) error
	// Prepare encodes a command without driver data, to be run many times.
	Prepare(*Command) Trigger

	// Map maps device memory or a kernel ring.
	Map(offset uint64, size int, writable bool) ([]byte, error)
	// MapAnonymous returns zeroed, page-aligned memory for a ring of our own.
	MapAnonymous(size int) ([]byte, error)
	// Unmap releases the result of Map or MapAnonymous.
	Unmap([]byte) error

	// Events takes over a descriptor that a command returned, closing it on
	// failure. Read parks until it can return one event; Close wakes it.
	Events(fd int) (io.ReadCloser, error)

	Close() error
}

// A Trigger runs a prepared command without allocating. It serves one caller at a time.
type Trigger interface {
	// Fire runs the command. brief promises that the kernel has only
	// microseconds of work, so the Go scheduler need not be told.
	Fire(brief bool) error
}
