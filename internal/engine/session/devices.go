package session

import (
	"sync"

	"github.com/pureverbs/pureverbs/uverbs"
)

// opened holds the devices that the engine has opened for connections whose Config names no device. Those connections
// share one context for each device, because a context is costly on hardware.
var opened = struct {
	sync.Mutex
	byName map[string]*sharedDevice
}{byName: map[string]*sharedDevice{}}

type sharedDevice struct {
	device *uverbs.Device
	users  int
}

// BorrowDevice returns the process's shared handle on a device, and the function that releases it. It calls open to find
// the device, or opens it by name if open is nil.
func BorrowDevice(name string, open func() (*uverbs.Device, error)) (*uverbs.Device, func() error, error) {
	opened.Lock()
	defer opened.Unlock()
	shared := liveDevice(name)
	if shared == nil {
		if open == nil {
			open = func() (*uverbs.Device, error) { return uverbs.Open(name) }
		}
		device, err := open()
		if err != nil {
			return nil, nil, err
		}
		name = device.Name()
		shared = liveDevice(name)
		if shared == nil {
			shared = &sharedDevice{device: device}
			opened.byName[name] = shared
		} else if err := device.Close(); err != nil {
			return nil, nil, err
		}
	}
	shared.users++
	return shared.device, sync.OnceValue(func() error {
		opened.Lock()
		defer opened.Unlock()
		shared.users--
		if shared.users > 0 {
			return nil
		}
		if opened.byName[name] == shared {
			delete(opened.byName, name)
		}
		return shared.device.Close()
	}), nil
}

// liveDevice returns the shared device with a name, or nil. It ignores a device that was lost, because a new device may
// have the name by now.
func liveDevice(name string) *sharedDevice {
	if shared := opened.byName[name]; shared != nil {
		if _, err := shared.device.Attr(); err == nil {
			return shared
		}
	}
	return nil
}
