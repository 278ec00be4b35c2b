package numa

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A PCIDevice is a device's place in the machine.
type PCIDevice struct {
	Node int      // -1 if unknown
	path []string // from its host bridge down to itself
}

// pciAddress allows the domain of eight digits that nvidia-smi prints, and none at all as lspci does.
var pciAddress = regexp.MustCompile(`^(?:0*([0-9a-f]{4,}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$`)

// FindPCI looks up an address such as "0000:3b:00.0".
func FindPCI(address string) (PCIDevice, error) { return findPCI("/sys", address) }

func findPCI(sysfs, address string) (PCIDevice, error) {
	d := PCIDevice{Node: -1}
	parts := pciAddress.FindStringSubmatch(strings.ToLower(address))
	if parts == nil {
		return d, fault.Invalid("%q is not a PCI address such as 0000:3b:00.0", address)
	}
	dir, err := filepath.EvalSymlinks(filepath.Join(sysfs, "bus/pci/devices", cmp.Or(parts[1], "0000")+":"+parts[2]))
	if err != nil {
		return d, fault.Invalid("the machine has no PCI device %s; see lspci -D (%v)", address, err)
	}
	text, _ := os.ReadFile(filepath.Join(dir, "numa_node")) // a kernel without NUMA has none
	if node, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
		d.Node = node
	}
	if _, below, found := strings.Cut(filepath.ToSlash(dir), "/devices/"); found {
		d.path = strings.Split(below, "/")
	}
	for len(d.path) > 0 && !strings.HasPrefix(d.path[0], "pci") {
		d.path = d.path[1:]
	}
	return d, nil
}

// LinksTo counts the steps through the PCI tree to another device. shared is false unless both are below one host bridge.
func (d PCIDevice) LinksTo(other PCIDevice) (links int, shared bool) {
	common := 0
	for common < min(len(d.path), len(other.path)) && d.path[common] == other.path[common] {
		common++
	}
	return len(d.path) + len(other.path) - 2*common, common > 0
}
