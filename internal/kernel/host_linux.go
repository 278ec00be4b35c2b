package kernel

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// drivers names each driver id, and the kernel drivers that sysfs shows for it.
var drivers = map[uint32]struct {
	name  string
	sysfs []string
}{
	abi.DriverMLX5:      {"mlx5", []string{"mlx5_core", "mlx5_core.sf"}},
	abi.DriverMLX4:      {"mlx4", []string{"mlx4_core"}},
	abi.DriverCXGB3:     {"cxgb3", []string{"cxgb3"}},
	abi.DriverCXGB4:     {"cxgb4", []string{"cxgb4"}},
	abi.DriverMTHCA:     {"mthca", []string{"ib_mthca"}},
	abi.DriverBnxtRE:    {"bnxt_re", []string{"bnxt_en"}},
	abi.DriverOCRDMA:    {"ocrdma", []string{"be2net"}},
	abi.DriverIRDMA:     {"irdma", []string{"ice", "i40e"}},
	abi.DriverVMWPVRDMA: {"vmw_pvrdma", []string{"vmw_pvrdma"}},
	abi.DriverQEDR:      {"qedr", []string{"qede"}},
	abi.DriverHNS:       {"hns", []string{"hns3"}},
	abi.DriverUSNIC:     {"usnic", []string{"enic"}},
	abi.DriverRxe:       {"rxe", nil},
	abi.DriverHFI1:      {"hfi1", []string{"hfi1"}},
	abi.DriverQIB:       {"qib", []string{"ib_qib"}},
	abi.DriverEFA:       {"efa", []string{"efa"}},
	abi.DriverSIW:       {"siw", nil},
	abi.DriverERDMA:     {"erdma", []string{"erdma"}},
	abi.DriverMANA:      {"mana", []string{"mana"}},
}

func (h host) Devices() ([]Device, error) {
	devices, err := h.discover()
	if err != nil {
		return nil, fmt.Errorf("list RDMA devices: %w", err)
	}
	var name unix.Utsname
	_ = unix.Uname(&name) // where a sandbox forbids it, the release is not known
	for i := range devices {
		dev := &devices[i]
		dev.Linux = parseRelease(unix.ByteSliceToString(name.Release[:]))
		if dev.DriverID == abi.DriverUnknown {
			dev.DriverID = sysfsDriverID(dev.Name)
		}
		dev.Driver = drivers[dev.DriverID].name
		dev.PCI, dev.NUMANode = sysfsLocation(*dev)
		for p := range dev.Ports {
			dev.Ports[p].GUID = sysfsPortGUID(dev.Name, dev.Ports[p].Number)
		}
		// Only opening shows what device cgroups and security modules allow.
		var fd int
		fd, dev.Node, dev.Err = h.openNode(*dev)
		if dev.Err == nil {
			_ = unix.Close(fd) // nothing was written
		}
	}
	slices.SortFunc(devices, func(a, b Device) int { return compareNames(a.Name, b.Name) })
	return devices, nil
}

func (h host) discover() ([]Device, error) {
	if !h.noNetlink {
		// An old kernel, or a sandbox, refuses in many ways. Sysfs serves them all.
		if devices, err := netlinkDevices(); err == nil {
			return devices, nil
		}
	}
	return sysfsDevices()
}

// currentName follows a device through renaming.
func (h host) currentName(dev Device) (string, error) {
	if dev.Index >= 0 && !h.noNetlink {
		switch name, err := netlinkName(dev.Index); {
		case err == nil:
			return name, nil
		case isUnknownIndex(err):
			return "", deviceGone(dev)
		}
	}
	// Node numbers are reused, which the GUID gives away.
	for _, name := range []string{readText(sysfsNode(dev.Number), "ibdev"), dev.Name} {
		if guid, ok := sysfsGUID(name); ok && guid == dev.GUID {
			return name, nil
		}
	}
	return "", deviceGone(dev)
}

func deviceGone(dev Device) error {
	return fault.Explain(fmt.Errorf("%w: %w", fault.ErrDeviceLost, unix.ENODEV),
		"%s has been removed, or moved to another network namespace: list the devices again", dev.Name)
}

// checkArchitecture refuses processors whose layouts and barriers nobody has checked.
func checkArchitecture(goarch string) error {
	if goarch == "amd64" || goarch == "arm64" {
		return nil
	}
	return fault.Unsupported("RDMA devices are not supported on %s/%s: build for amd64 or arm64", runtime.GOOS, goarch)
}

// CheckHost returns ErrUnsupported if no device of the host could be used, even if it had one.
func CheckHost() error { return checkArchitecture(runtime.GOARCH) }

// compareNames orders runs of digits by value, so that mlx5_2 precedes mlx5_10.
func compareNames(a, b string) int {
	x, y := a, b
	for x != "" && y != "" {
		restX, restY := strings.TrimLeft(x, "0123456789"), strings.TrimLeft(y, "0123456789")
		numberX, numberY := x[:len(x)-len(restX)], y[:len(y)-len(restY)]
		var order int
		if numberX == "" || numberY == "" {
			order, restX, restY = cmp.Compare(x[0], y[0]), x[1:], y[1:]
		} else {
			numberX, numberY = strings.TrimLeft(numberX, "0"), strings.TrimLeft(numberY, "0")
			order = cmp.Or(cmp.Compare(len(numberX), len(numberY)), cmp.Compare(numberX, numberY))
		}
		if order != 0 {
			return order
		}
		x, y = restX, restY
	}
	// The name that ran out comes first. If both did, they differ only in leading zeros.
	return cmp.Or(cmp.Compare(len(x), len(y)), cmp.Compare(len(a), len(b)), cmp.Compare(a, b))
}
