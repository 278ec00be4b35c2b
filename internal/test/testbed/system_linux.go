package testbed

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/pureverbs/pureverbs/internal/kernel"
)

func dropPackets(drop bool, netdevs ...string) error {
	// The qdisc stays: while one is removed the interface refuses packets, for which rxe fails
	// their queue pair, even the connection manager's own.
	var netem netlink.NetemQdiscAttrs
	if drop {
		netem.Loss = 100
	}
	for _, name := range netdevs {
		nic, err := netlink.LinkByName(name)
		if err != nil {
			return fmt.Errorf("find %s: %w", name, err)
		}
		place := netlink.QdiscAttrs{LinkIndex: nic.Attrs().Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT}
		if err := netlink.QdiscReplace(netlink.NewNetem(place, netem)); err != nil {
			return fmt.Errorf("netem on %s: %w", name, err)
		}
	}
	return nil
}

// kernelObjects returns what `rdma resource` shows, by device and kind.
func kernelObjects() (map[string]map[string]uint64, error) {
	devices, err := kernel.CountObjects()
	counts := map[string]map[string]uint64{}
	for _, dev := range devices {
		counts[dev.Name] = dev.Counts
	}
	return counts, err
}

func systemResources() []string {
	held := append(descriptors(), mappings()...)
	if !Guest() {
		return held
	}
	counts, err := kernelObjects()
	if err != nil {
		return append(held, uncounted+err.Error())
	}
	// Every other object of a program's belongs to a context. Drivers make some for themselves at first use.
	for device, count := range counts {
		for _, kind := range []string{"ctx", "cm_id"} {
			for range count[kind] {
				held = append(held, fmt.Sprintf("a kernel object of kind %s on %s", kind, device))
			}
		}
	}
	return held
}

// descriptors leaves out the two that Go's poller opens for good.
func descriptors() (held []string) {
	paths, _ := filepath.Glob("/proc/self/fd/*") // the pattern is well formed
	for _, path := range paths {
		if target, err := os.Readlink(path); err == nil && target != "anon_inode:[eventpoll]" && target != "anon_inode:[eventfd]" {
			held = append(held, "a descriptor of "+target)
		}
	}
	return held
}

// mappings finds those of a device file, and our own rings, which alone are marked not to be copied on fork.
func mappings() (held []string) {
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		return nil
	}
	var heading string
	for line := range strings.Lines(string(smaps)) {
		switch first, _, _ := strings.Cut(line, " "); {
		case !strings.HasSuffix(first, ":"):
			heading = strings.TrimSpace(line)
		case first == "VmFlags:" && (strings.Contains(heading, "/infiniband/") || strings.Contains(line, " dc ")):
			held = append(held, "the mapping "+heading)
		}
	}
	return held
}
