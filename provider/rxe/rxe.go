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
	provider.Defaults
	qps  provider.Table[QP]
	srqs provider.Table[SRQ]
}

// Driver is the provider's entry in the list of package uverbs.
var Driver = provider.Driver{ID: abi.DriverRxe, Name: "rxe", Open: open}

func open(k *kernel.Context) (provider.Context, error) {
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
	return &context{Defaults: provider.Defaults{Kernel: k}}, nil
}

// checkAge refuses the old drivers, which have the same rings and interface version,
// but never complete a request that is posted to a failed queue pair. One that can
// flush comes from Linux 6.2 or later, whichever release a distribution has put it in.
func checkAge(k *kernel.Context) error {
	if !k.Device.Linux.Before(6, 1) {
		return nil
	}
	// Linux 5.10 does not even have the query.
	if device, err := k.QueryDevice(kernel.DriverData{}); err == nil && device.DeviceCapFlagsEx&abi.DeviceFlushGlobal != 0 {
		return nil
	}
	return fault.Unsupported("Soft-RoCE needs Linux 6.1 or later, and this is %v; boot a newer kernel, or test on the devices of package rdmatest", k.Device.Linux)
}

func (c *context) Caps() provider.Caps {
	caps := provider.Caps{
		Services: provider.InfiniBand(provider.AllOps), MaxInline: maxInline, SpareSlots: spareSlots,
		MaxMessage: provider.MaxMessage, // Linux 6.1 states 8 MiB, and has no such limit
		// It drops packets whenever its host is busy, and each loss stalls it for one timeout.
		AckTimeout: 4096 * time.Nanosecond << 16, Retries: 6,
		SRQResize: true, Pause: true, SilentRemoval: true, Software: true,
		// Linux 7.3 copies from or to the start of a page, wherever in that page the access begins.
		FaultyOnDemandPaging: true,
		RacyReset:            c.hasRacyReset(),
	}
	unreliable := caps.Services[provider.UC]
	unreliable.Ops &^= provider.WindowOps // the kernel cannot invalidate a window there
	caps.Services[provider.UC] = unreliable
	if c.Kernel.System == kernel.Host() {
		// If a late acknowledgement comes between two packets of a response, Linux 6.12 to 7.3 warn,
		// fail the queue pair, and report the partial read as a success.
		caps.MaxRead = func(mtu int) int { return mtu }
		caps.FailsOnRepeats, caps.KeepsSharedReceive = true, true
	}
	return caps
}

// hasRacyReset reports whether a reset fails to wait for a responder that runs in the receiving interrupt. The two then
// free the same packet, and each gives up its reference to the queue pair. Linux 6.4 rewrote those tasks.
func (c *context) hasRacyReset() bool { return c.Kernel.Device.Linux.Before(6, 4) }

// NewAH returns a vector that starts with the kernel's number for the handle.
func (c *context) NewAH(spec provider.AHSpec) (uint32, provider.Vector, error) {
	var (
		resp   abi.RxeCreateAHResp
		vector provider.Vector
	)
	handle, err := c.Kernel.CreateAH(spec.PD.Handle, spec.Attr, kernel.DriverData{Out: kernel.Bytes(&resp)})
	binary.NativeEndian.PutUint32(vector[:], resp.AHNum)
	return handle, vector, err
}
