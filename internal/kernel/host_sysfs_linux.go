package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
)

const (
	sysDevices = "/sys/class/infiniband"
	sysNodes   = "/sys/class/infiniband_verbs"
	sysNumbers = "/sys/dev/char"
)

// readText returns a sysfs attribute, or "" if it is absent or has no value now.
func readText(path ...string) string {
	text, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		return ""
	}
	return strings.TrimSpace(string(text))
}

// numberedEntries returns the entries of dir whose names are numbers, in order.
func numberedEntries(dir string) ([]int, error) {
	entries, err := os.ReadDir(dir)
	var numbers []int
	for _, entry := range entries {
		if n, err := strconv.Atoi(entry.Name()); err == nil {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers, err
}

func sysfsNode(number uint64) string {
	return fmt.Sprintf("%s/%d:%d", sysNumbers, unix.Major(number), unix.Minor(number))
}

func sysfsPort(device string, port int) string {
	return filepath.Join(sysDevices, device, "ports", strconv.Itoa(port))
}

func sysfsGUID(device string) (uint64, bool) {
	return parseGUID(readText(sysDevices, device, "node_guid"))
}

func parseGUID(text string) (uint64, bool) {
	guid, err := strconv.ParseUint(strings.ReplaceAll(text, ":", ""), 16, 64)
	return guid, err == nil
}

// parseGID returns false for an entry that is not in use. On InfiniBand, one can hold the subnet prefix alone.
func parseGID(text string) ([16]byte, bool) {
	addr, err := netip.ParseAddr(text)
	gid := addr.As16()
	return gid, err == nil && gid != [16]byte{} && gid != [16]byte{0xfe, 0x80}
}

// readNumber returns the device number of a node's sysfs directory, or 0.
func readNumber(dir string) uint64 { return parseNumber(readText(dir, "dev")) }

func parseNumber(text string) uint64 {
	var major, minor uint32
	if _, err := fmt.Sscanf(text, "%d:%d", &major, &minor); err != nil {
		return 0
	}
	return unix.Mkdev(major, minor)
}

func sysfsDevices() ([]Device, error) {
	entries, err := os.ReadDir(sysDevices)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	nodes, err := os.ReadDir(sysNodes)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	nodeOf := make(map[string]string)
	for _, node := range nodes {
		nodeOf[readText(sysNodes, node.Name(), "ibdev")] = node.Name()
	}
	var devices []Device
	for _, entry := range entries {
		name := entry.Name()
		guid, ok := sysfsGUID(name)
		if !ok {
			continue // it has just gone
		}
		dev := Device{Index: -1, Name: name, GUID: guid, Firmware: readText(sysDevices, name, "fw_ver"), Ports: sysfsPorts(name)}
		dev.Number = readNumber(filepath.Join(sysNodes, nodeOf[name]))
		if dev.Number != 0 {
			dev.Node = filepath.Join(nodeDir, nodeOf[name])
			dev.DriverABI, _ = strconv.Atoi(readText(sysNodes, nodeOf[name], "abi_version")) // providers refuse 0
		}
		devices = append(devices, dev)
	}
	return devices, nil
}

func sysfsPorts(device string) []Port {
	numbers, _ := numberedEntries(filepath.Join(sysDevices, device, "ports")) // a device that is going has none
	var ports []Port
	for _, number := range numbers {
		port := Port{Number: number, Active: strings.HasSuffix(readText(sysfsPort(device, number), "state"), " ACTIVE")}
		netdev := sysfsNetdev(device, number)
		if ifindex, err := interfaceIndex(netdev); err == nil {
			port.Netdev, port.Ifindex = netdev, ifindex
		}
		ports = append(ports, port)
	}
	return ports
}

// sysfsPortGUID returns the second half of an InfiniBand port's first GID, or 0.
func sysfsPortGUID(device string, port int) uint64 {
	if readText(sysfsPort(device, port), "link_layer") != "InfiniBand" {
		return 0
	}
	gid, _ := parseGID(readText(sysfsPort(device, port), "gids/0"))
	return binary.BigEndian.Uint64(gid[8:])
}

func sysfsNetdev(device string, port int) string {
	if readText(sysfsPort(device, port), "link_layer") != "Ethernet" {
		return ""
	}
	if name := readText(sysDevices, device, "parent"); name != "" {
		return name
	}
	if name := readText(sysfsPort(device, port), "gid_attrs/ndevs/0"); name != "" {
		return name
	}
	// A port that is down may have no GID, but its NIC still lists the interface.
	dir := filepath.Join(sysDevices, device, "device/net")
	entries, _ := os.ReadDir(dir) // absent where there is no interface
	for _, entry := range entries {
		if readText(dir, entry.Name(), "dev_port") == strconv.Itoa(port-1) {
			return entry.Name()
		}
	}
	return ""
}

func sysfsDriverID(device string) uint32 {
	// Software devices come first: their "device" link can lead to the NIC beneath.
	if readText(sysDevices, device, "parent") != "" {
		return abi.DriverRxe
	}
	if readText(sysDevices, device, "node_desc") == "Software iWARP stack" {
		return abi.DriverSIW
	}
	target, err := os.Readlink(filepath.Join(sysDevices, device, "device/driver"))
	if err != nil {
		return abi.DriverUnknown
	}
	for id, driver := range drivers {
		if slices.Contains(driver.sysfs, filepath.Base(target)) {
			return id
		}
	}
	return abi.DriverUnknown
}

// sysfsLocation finds the PCI function that is, or that holds, a device.
func sysfsLocation(dev Device) (pci string, numaNode int) {
	dir, err := filepath.EvalSymlinks(filepath.Join(sysDevices, dev.Name, "device"))
	if err != nil || dev.DriverID == abi.DriverRxe || dev.DriverID == abi.DriverSIW {
		return "", -1
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if bus, err := os.Readlink(filepath.Join(dir, "subsystem")); err != nil || filepath.Base(bus) != "pci" {
			continue
		}
		if numaNode, err = strconv.Atoi(readText(dir, "numa_node")); err != nil {
			numaNode = -1
		}
		return filepath.Base(dir), numaNode
	}
	return "", -1
}

func (h host) GIDs(dev Device, port int) ([]abi.GIDEntry, error) {
	name, err := h.currentName(dev)
	if err != nil {
		return nil, err
	}
	dir := sysfsPort(name, port)
	indices, err := numberedEntries(filepath.Join(dir, "gids"))
	if err != nil {
		return nil, err
	}
	ethernet := readText(dir, "link_layer") == "Ethernet"
	var entries []abi.GIDEntry
	for _, index := range indices {
		file := strconv.Itoa(index)
		gid, used := parseGID(readText(dir, "gids", file))
		if !used {
			continue
		}
		entry := abi.GIDEntry{GID: gid, GIDIndex: uint32(index), PortNum: uint32(port), GIDType: abi.GIDTypeIB}
		if readText(dir, "gid_attrs/types", file) == "RoCE v2" {
			entry.GIDType = abi.GIDTypeRoCEV2
		} else if ethernet {
			entry.GIDType = abi.GIDTypeRoCEV1
		}
		if ifindex, err := interfaceIndex(readText(dir, "gid_attrs/ndevs", file)); err == nil {
			entry.NetdevIfindex = uint32(ifindex)
		}
		entries = append(entries, entry)
	}
	return entries, nil
}

func (h host) PKeys(dev Device, port int) ([]uint16, error) {
	name, err := h.currentName(dev)
	if err != nil {
		return nil, err
	}
	dir := filepath.Join(sysfsPort(name, port), "pkeys")
	indices, err := numberedEntries(dir)
	keys, used := make([]uint16, len(indices)), 0
	for i := range keys {
		const partitionMask = 0x7fff
		if key, err := strconv.ParseUint(readText(dir, strconv.Itoa(i)), 0, 16); err == nil && key&partitionMask != 0 {
			keys[i], used = uint16(key), i+1
		}
	}
	return keys[:used], err
}

func (h host) Counters(dev Device, port int) (map[string]uint64, error) {
	name, err := h.currentName(dev)
	if err != nil {
		return nil, err
	}
	dir := sysfsPort(name, port)
	if _, err := os.Stat(dir); err != nil {
		return nil, err
	}
	counters := make(map[string]uint64)
	for _, group := range []string{"counters", "hw_counters"} {
		entries, err := os.ReadDir(filepath.Join(dir, group))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, entry := range entries {
			if entry.Name() == "lifespan" {
				continue // a setting, not a counter
			}
			if value, err := strconv.ParseUint(readText(dir, group, entry.Name()), 10, 64); err == nil {
				counters[entry.Name()] = value
			}
		}
	}
	return counters, nil
}
