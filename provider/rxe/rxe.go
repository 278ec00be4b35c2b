// Package rxe is the provider for Soft-RoCE, the kernel's software device. The
// kernel allocates the rings, this package fills and drains them, and the
// doorbell is a system call.
//
// Package uverbs picks it by the device's driver. Its entry points take internal
// types, so no other module can call them, and they may change in any release.
package rxe

import (
	"encoding/binary"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
)

const (
	// The two versions of the driver's interface have the same layout on 64-bit machines.
	minDriverABI, maxDriverABI = 1, 2
	// maxInline is RXE_MAX_INLINE_DATA.
	maxInline = 512
	// spareSlots keeps a ring from looking empty when it is full: the kernel
	// reports a flushed request before it steps past it.
	spareSlots = 1
)

type context struct {
	kernel *kernel.Context
	qps    provider.Table[QP]
	srqs   provider.Table[SRQ]
}

// Open starts a user context on an open rxe device.
func Open(k *kernel.Context) (provider.Context, error) {
	if version := k.Device.DriverABI; version < minDriverABI || version > maxDriverABI {
		return nil, fault.Unsupported("the rxe driver speaks version %d of its interface, and this release only %d to %d; upgrade pureverbs",
			version, minDriverABI, maxDriverABI)
	}
	if err := k.Start(kernel.DriverData{}); err != nil {
		return nil, err
	}
	if err := checkAge(k); err != nil {
		return nil, err
	}
	return &context{kernel: k}, nil
}

// checkAge refuses the old drivers, which have the same rings and interface version,
// but never complete a request that is posted to a failed queue pair. One that can
// flush comes from Linux 6.2 or later, whichever release a distribution has put it in.
func checkAge(k *kernel.Context) error {
	if !k.Device.Linux.Before(6, 1) {
		return nil
	}
	// Linux 5.10 does not even have the query.
	if device, err := k.QueryDevice(); err == nil && device.DeviceCapFlagsEx&abi.DeviceFlushGlobal != 0 {
		return nil
	}
	return fault.Unsupported("Soft-RoCE needs Linux 6.1 or later, and this is %v; boot a newer kernel, or test on the devices of package rdmatest", k.Device.Linux)
}

func (c *context) Caps() provider.Caps {
	linux := c.kernel.Device.Linux
	series := kernel.Release{Major: linux.Major, Minor: linux.Minor}
	caps := provider.Caps{
		MaxInline: maxInline, SpareSlots: spareSlots, SRQResize: true, Pause: true, Software: true,
		// These are the releases that are known for it. Others are left to answer for themselves.
		FlatPageList: series == kernel.Release{Major: 6, Minor: 12} && linux.Patch >= 122 || series == kernel.Release{Major: 7, Minor: 3},
	}
	if c.kernel.System == kernel.Host() {
		// If a late acknowledgement comes between two packets of a response, Linux 6.12 warns,
		// fails the queue pair, and reports the partial read as a success.
		caps.MaxRead = func(mtu int) int { return mtu }
		caps.FailsOnRepeats, caps.KeepsSharedReceive = true, true
	}
	return caps
}

func (c *context) AllocPD() (provider.PD, error) {
	handle, err := c.kernel.AllocPD(kernel.DriverData{})
	return provider.PD{Handle: handle}, err
}

// NewAH returns a vector that starts with the kernel's number for the handle.
func (c *context) NewAH(spec provider.AHSpec) (uint32, provider.Vector, error) {
	var (
		resp   abi.RxeCreateAHResp
		vector provider.Vector
	)
	handle, err := c.kernel.CreateAH(spec.PD.Handle, spec.Attr, kernel.DriverData{Out: kernel.Bytes(&resp)})
	binary.NativeEndian.PutUint32(vector[:], resp.AHNum)
	return handle, vector, err
}

func (*context) Time(uint64) (time.Time, error) {
	return time.Time{}, fault.Unsupported("rxe has no clock")
}

func (*context) Close() error { return nil }
