package guest

import (
	"maps"
	"os"
	"slices"
)

// A machine is the part of one boot that depends on the kind of RDMA device.
type machine struct {
	board              string     // QEMU's -machine, if not the architecture's
	qemuArgs           []string   // further arguments
	files              []*os.File // QEMU's descriptors from firstFile on; closed once QEMU has them
	sharedMemory       bool       // guest memory is a memfd that another process can map
	emulateOnOneThread bool       // neither KVM nor a host thread for each CPU
	kernelArgs         []string   // added to the kernel's command line
	modules            []string   // loaded with their dependencies before setup
	// setup is a POSIX shell script, run under set -e, that returns when the
	// devices are ready. It may call "await COMMAND..." to wait for a condition.
	setup   string
	devices []string // names of the RDMA devices
	addrs   []string // an IPv4 address of each
	// stop, if set, is called after QEMU has ended or failed to start. It
	// releases the machine, and its error fails the run.
	stop func() error
}

// firstFile is the descriptor under which QEMU finds machine.files[0].
const firstFile = 3

// machines starts a machine for each value of Config.Device.
var machines = map[string]func(Config) (*machine, error){
	"rxe":  startRXE,
	"mlx5": startMLX5,
	"efa":  startEFA,
}

// Devices lists the kinds of RDMA device that a guest can have.
func Devices() []string {
	return slices.Sorted(maps.Keys(machines))
}
