package kernel

import (
	"fmt"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// The connection manager sends through a port's management queue pair, number 1. Soft-RoCE moves that to the
// error state if the interface refuses one of its packets, and Linux 6.12 to 7.3 also when the interface is taken down.
// The kernel recovers it only from a send error, so it stays failed for as long as the device exists.

// softwarePort returns a port of a device that the host's kernel runs on a network interface.
func softwarePort(system System, dev Device, number int) (Port, bool) {
	for _, port := range dev.Ports {
		if port.Number == number && port.Netdev != "" && dev.PCI == "" && system == Host() {
			return port, true
		}
	}
	return Port{}, false
}

// ManagementFailure returns a *SetupError if a port's management queue pair has failed. It returns nil if that cannot be seen.
func ManagementFailure(system System, dev Device, number int) error {
	port, isSoftware := softwarePort(system, dev, number)
	if !isSoftware || !managementFailed(dev, number) {
		return nil
	}
	return &SetupError{
		Cause: fault.Explain(syscall.ENETDOWN, "the kernel's management queue pair of %s has failed, as it does when the link goes down, "+
			"so no process can dial or accept through it", dev.Name),
		Remedy: fmt.Sprintf("only deleting and adding the device helps: stop the programs that use it, "+
			"and run `pureverbs link del %s` and `pureverbs link add %[1]s %s`", dev.Name, port.Netdev),
	}
}

// ManagementHazard returns an error if a message of the connection manager would now fail the port's management queue pair.
func ManagementHazard(system System, dev Device, number int) error {
	port, isSoftware := softwarePort(system, dev, number)
	if !isSoftware {
		return nil
	}
	if nic, err := system.Interface(port.Ifindex); err == nil && !nic.Up {
		return fault.Explain(syscall.ENETDOWN, "the link of %s is down; connect when it is up again", nic.Name)
	}
	return nil
}
