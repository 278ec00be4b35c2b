package session

import (
	"sync"

	"github.com/pureverbs/pureverbs/uverbs"
)

// opened holds the devices that the engine opened for connections whose Config
// names none, so that they share one context, which is costly on hardware.
var opened = struct {
	sync.Mutex
	byName map[string]*sharedDevice
}{byName: map[string]*sharedDevice{}}

type sharedDevice struct {
	device *uverbs.Device
	users  int
}

// BorrowDevice returns the process's shared handle on the device that open
// finds, and the function that gives it back. If the name is known, open may be nil.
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

// liveDevice passes over a device that was lost, since its name may be another's by now.
func liveDevice(name string) *sharedDevice {
	if shared := opened.byName[name]; shared != nil {
		if _, err := shared.device.Attr(); err == nil {
			return shared
		}
	}
	return nil
}
