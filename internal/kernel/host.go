package kernel

import "syscall"

// Host returns the machine that the program runs on. Only Linux has devices.
func Host() System { return host{} }

// SysfsHost returns Host as it is where netlink is forbidden. It is for tests.
func SysfsHost() System { return host{noNetlink: true} }

type host struct {
	noNetlink bool
}

// Setup is what can be told of the host's RDMA support, devices apart.
type Setup struct {
	Sysfs         bool     // sysfs is mounted
	Core          bool     // the RDMA core is loaded
	Exclusive     bool     // each device is confined to one network namespace
	Unclaimed     []string // PCI addresses of Mellanox adapters that have no RDMA device
	UnclaimedEFAs []string // likewise, of Elastic Fabric Adapters
	CM            error    // why the connection manager's node cannot be opened

	OtherArchitecture bool // this is Linux, on a processor whose devices are refused
}

// A SetupError is a fault in how the host is set up. It keeps the remedy apart for reports.
type SetupError struct {
	Cause  error
	Remedy string
}

func (e *SetupError) Error() string { return e.Cause.Error() + ": " + e.Remedy }
func (e *SetupError) Unwrap() error { return e.Cause }

// WithoutIoctl returns system as it would be on a kernel that has only the
// write interface. It is for tests.
func WithoutIoctl(system System) System { return withoutIoctl{system} }

type withoutIoctl struct{ System }

func (s withoutIoctl) Open(dev Device) (File, error) {
	file, err := s.System.Open(dev)
	if err != nil {
		return nil, err
	}
	return writeOnlyFile{file}, nil
}

type writeOnlyFile struct{ File }

func (writeOnlyFile) Call(*Method) error { return syscall.ENOTTY }
