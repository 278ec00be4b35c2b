package session

import (
	"sync"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

func checkOrdered(device *uverbs.Device) error {
	if device.Features().Ordered {
		return nil
	}
	return unorderedError(device.Name())
}

func unorderedError(name string) error {
	return fault.Explain(uverbs.ErrUnsupported, "%s has no ordered connections, which packages qp, socket, group and shmem need; use package transfer on it", name)
}

// checkHostOrdered returns an error if the config names no device, and all the host's devices are unordered, as EFA is.
// The connection manager does not see such devices, so it would listen in vain, or report that there is no device.
func (c Config) checkHostOrdered() error {
	if c.Domain != nil || c.Device != nil {
		return nil
	}
	listed, _ := uverbs.Devices() // the code that opens a device reports this error
	for _, info := range listed {
		if !isUnordered(info) {
			return nil
		}
	}
	if len(listed) == 0 {
		return nil
	}
	return unorderedError(listed[0].Name)
}

// unorderedDrivers caches which drivers are unordered, so that a dial does not have to open every device.
var unorderedDrivers sync.Map // of a driver's name to a bool

func isUnordered(info uverbs.DeviceInfo) bool {
	if info.Err != nil || info.Netdev != "" { // the connection manager sees every device that has an interface
		return false
	}
	if known, found := unorderedDrivers.Load(info.Driver); found {
		return known.(bool)
	}
	device, giveBack, err := BorrowDevice(info.Name, nil)
	if err != nil {
		return false
	}
	unordered := !device.Features().Ordered
	unorderedDrivers.Store(info.Driver, unordered)
	return giveBack() == nil && unordered
}
