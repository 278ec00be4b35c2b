package uverbs

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// A Device is an open RDMA device. The device and all its objects stay alive until they are closed, even if the
// program drops its references to them.
type Device struct {
	node     node
	kernel   *kernel.Context
	provider provider.Context
	caps     provider.Caps
	attr     DeviceAttr
	features Features

	lost       atomic.Pointer[error]
	nextVector atomic.Uint32
	objects    [kindDevice + 1]atomic.Int64 // how many of each kind are open
	events     eventHub
	removal    io.Closer

	mu sync.Mutex
	// stranded holds memory that the kernel refused to deregister. It stays
	// pinned until closing the device has made the kernel let go.
	stranded []*registration
	pkeys    map[int]routing.Partitions // by port

	// renumbering keeps address handles from being made while destroyAH works.
	renumbering sync.RWMutex
}

// openDevices keeps every open device reachable, and so its regions: the runtime
// ends a process in which it finds pinned memory among the garbage.
var openDevices sync.Map

func open(system kernel.System, dev kernel.Device) (*Device, error) {
	d := &Device{}
	d.node = node{device: d, kind: kindDevice, name: dev.Name, release: d.release}
	if err := describe(dev).Err; err != nil {
		return nil, fmt.Errorf("open %s: %w", dev.Name, err)
	}
	var err error
	if d.kernel, err = kernel.Open(system, dev); err != nil {
		return nil, fmt.Errorf("open %s: %w", dev.Name, explain(dev.Name, err))
	}
	if err := d.start(); err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", dev.Name, explain(dev.Name, err)), d.release())
	}
	openDevices.Store(d, nil)
	return d, nil
}

func (d *Device) start() error {
	context, err := findDriver(d.kernel.Device.DriverID).Open(d.kernel)
	if err != nil {
		return err
	}
	if extender, extends := d.kernel.System.(provider.Extender); extends {
		context = extender.Extend(context)
	}
	d.provider, d.caps = context, context.Caps()
	resp, err := d.kernel.QueryDevice(kernel.DriverData{})
	if err != nil {
		return fmt.Errorf("query its limits: %w", err)
	}
	d.attr, d.features = newDeviceAttr(&resp, d.caps), newFeatures(&resp, d.caps)
	if d.caps.SilentRemoval {
		// Without the watch, which a sandbox may forbid, the device still works:
		// its removal then waits until the program closes it.
		if watch, err := d.kernel.System.WatchRemoval(d.kernel.Device, d.removed); err == nil {
			d.removal = watch
		}
	}
	d.events.reader.Go(d.readEvents)
	return nil
}

func (d *Device) release() error {
	var errs []error
	if d.removal != nil {
		errs = append(errs, d.removal.Close())
	}
	if d.provider != nil {
		errs = append(errs, d.provider.Close())
	}
	d.events.closed.Store(true)
	errs = append(errs, d.kernel.Close())
	d.events.end()
	for _, r := range d.stranded {
		r.pin.Unpin()
	}
	d.stranded = nil
	openDevices.Delete(d)
	return errors.Join(errs...)
}

// Close closes the device and everything made from it.
func (d *Device) Close() error { return d.node.close() }

// Name returns the name that the device had when it was opened.
func (d *Device) Name() string { return d.node.name }

// Info describes the device as it was when it was opened.
func (d *Device) Info() DeviceInfo { return describe(d.kernel.Device) }

// Time converts the Timestamp of a completion to wall-clock time. It needs Features.Timestamps.
//
// On mlx5, a timestamp can be converted until the device's counter has advanced by half its range, which takes 18
// minutes at 1 GHz. The result follows the adapter's clock, which drifts from the system's unless phc2sys steers
// it.
func (d *Device) Time(timestamp uint64) (at time.Time, err error) {
	err = d.node.do("convert a timestamp", func() error {
		if !d.features.Timestamps {
			return errNoTimestamps
		}
		at, err = d.provider.Time(timestamp)
		return err
	})
	return at, err
}

var errNoTimestamps = fault.Unsupported("the device does not stamp completions (see Features.Timestamps)")

// lostErr returns nil until the device is lost.
func (d *Device) lostErr() error {
	if err := d.lost.Load(); err != nil {
		return *err
	}
	return nil
}
