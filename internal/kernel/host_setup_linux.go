package kernel

import (
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// HostSetup inspects the host.
func HostSetup() Setup {
	const bus = "/sys/bus/pci/devices"
	// Netlink comes first, because asking it loads the core.
	return Setup{
		Exclusive: exclusiveNamespaces(), CM: checkCMNode(), OtherArchitecture: CheckHost() != nil,
		Sysfs: exists("/sys/class"), Core: exists(sysDevices),
		Unclaimed: unclaimedAdapters(bus, isMellanox), UnclaimedEFAs: unclaimedAdapters(bus, isEFA),
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func isMellanox(dir string) bool {
	const mellanox, networkClass = "0x15b3", "0x02"
	return readText(dir, "vendor") == mellanox && strings.HasPrefix(readText(dir, "class"), networkClass)
}

func isEFA(dir string) bool {
	const amazon, anyGeneration = "0x1d0f", "0xefa"
	return readText(dir, "vendor") == amazon && strings.HasPrefix(readText(dir, "device"), anyGeneration)
}

func unclaimedAdapters(bus string, wanted func(dir string) bool) []string {
	var addresses []string
	entries, _ := os.ReadDir(bus) // absent on a machine without PCI
	for _, entry := range entries {
		dir := filepath.Join(bus, entry.Name())
		if wanted(dir) && !exists(filepath.Join(dir, "infiniband")) {
			addresses = append(addresses, entry.Name())
		}
	}
	return addresses
}

func checkCMNode() error {
	fd, err := findCMNode()
	if err != nil {
		return err
	}
	return unix.Close(fd)
}
