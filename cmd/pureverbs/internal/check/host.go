package check

import (
	"errors"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
	"github.com/pureverbs/pureverbs/uverbs"
)

// ThisHost describes this machine, without its ports. version is that of the program.
func ThisHost(version string) Host {
	// The report can do without either.
	name, _ := os.Hostname()
	if name == "(none)" { // Linux's word for a name that nobody has set
		name = ""
	}
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	return Host{Name: name, Version: version, CPUs: runtime.GOMAXPROCS(0), Kernel: strings.TrimSpace(string(kernel))}
}

// OpenPorts returns the ports of the named devices or interfaces, or without names those of every device.
// A device that cannot be opened is one unusable port, so that the report says why.
func OpenPorts(names []string, pkey uint16) (ports []*pairtest.Port, closeAll func() error) {
	var infos []uverbs.DeviceInfo
	for _, name := range names {
		infos = append(infos, uverbs.DeviceInfo{Name: name})
	}
	if len(infos) == 0 {
		infos, _ = uverbs.Devices() // opening any device gives the same error
	}
	if len(infos) == 0 {
		infos = append(infos, uverbs.DeviceInfo{}) // that error also says how to get one
	}
	var devices []*uverbs.Device
	for _, info := range infos {
		device, err := uverbs.Open(info.Name)
		if err != nil {
			ports = append(ports, pairtest.UnusablePort(info, err))
			continue
		}
		if !slices.ContainsFunc(devices, func(d *uverbs.Device) bool { return d.Name() == device.Name() }) {
			ports = append(ports, pairtest.PortsOf(device, pkey)...)
		}
		devices = append(devices, device)
	}
	return ports, func() (err error) {
		for _, device := range devices {
			err = errors.Join(err, device.Close())
		}
		return err
	}
}
