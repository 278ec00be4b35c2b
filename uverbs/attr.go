package uverbs

import (
	"math"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// DeviceAttr holds a device's identity and limits. A field such as MaxPDs is the most objects of its kind that the
// device can have.
type DeviceAttr struct {
	_ struct{}

	VendorID uint32 // the maker, as the driver reports it
	PartID   uint32 // the model, as the driver reports it
	Ports    int    // how many ports the device has, numbered from 1

	MaxPDs    int
	MaxMRs    int
	MaxMRSize uint64 // bytes in one memory region
	MaxMWs    int
	MaxAHs    int

	MaxCQs    int
	MaxCQSize int // completions in one CQ
	Vectors   int // interrupts among which CQs can be spread; see CQConfig.Vector

	MaxQPs    int
	MaxDepth  int // requests in a send or receive queue; large requests may allow fewer
	MaxSGE    int // ranges of memory in one request
	MaxInline int // bytes of inline data in one request

	MaxReadsIssued int // reads and atomics that a queue pair can have in flight
	MaxReadsServed int // reads and atomics that a queue pair can serve at once

	MaxSRQs     int
	MaxSRQDepth int // receives in one shared receive queue
	MaxSRQSGE   int // ranges of memory in one such receive

	MaxMulticastGroups int
}

// Features says which optional abilities a device has. A call that needs a missing one returns [ErrUnsupported].
// [Device.Supports] says which transports the device has.
type Features struct {
	_ struct{}

	// Ordered is true if the device has the transport RC, whose requests run and complete in the order in which
	// they were posted. It is false on EFA, which has only SRD and UD.
	Ordered bool
	// Interrupts is true if a CQ can wake its waiters. Otherwise CQ.Wait polls at intervals of up to a millisecond.
	Interrupts bool

	Reads          bool // work.OpRead, and the RemoteRead access flag
	Writes         bool // work.OpWrite and work.OpWriteImm, and the RemoteWrite access flag
	CQResize       bool // CQ.Resize
	Atomics        bool // work.OpFetchAdd and work.OpCompareSwap
	Flush          bool // work.OpFlush
	AtomicWrite    bool // work.OpAtomicWrite
	Windows        bool // PD.NewMW, and the operations that bind and invalidate
	Multicast      bool // QP.Attach
	SRQ            bool // PD.NewSRQ
	SRQResize      bool // SRQ.Resize
	Pause          bool // QP.Pause
	OnDemandPaging bool // the OnDemand access flag, for sends, receives, writes and reads on RC
	DMABuf         bool // PD.RegisterDMABuf
	Timestamps     bool // CQConfig.Timestamps
}

func count(n uint32) int { return int(min(n, math.MaxInt32)) }

func newDeviceAttr(resp *abi.ExQueryDeviceResp, caps provider.Caps) DeviceAttr {
	base := &resp.Base
	return DeviceAttr{
		VendorID: base.VendorID, PartID: base.VendorPartID, Ports: int(base.PhysPortCnt),
		MaxPDs: count(base.MaxPD), MaxMRs: count(base.MaxMR), MaxMRSize: base.MaxMRSize, MaxMWs: count(base.MaxMW), MaxAHs: count(base.MaxAH),
		MaxCQs: count(base.MaxCQ), MaxCQSize: count(base.MaxCQE),
		MaxQPs: count(base.MaxQP), MaxDepth: count(base.MaxQPWR) - caps.SpareSlots, MaxSGE: count(base.MaxSGE), MaxInline: caps.MaxInline,
		MaxReadsIssued: min(count(base.MaxQPInitRdAtom), math.MaxUint8), MaxReadsServed: min(count(base.MaxQPRdAtom), math.MaxUint8),
		MaxSRQs: count(base.MaxSRQ), MaxSRQDepth: count(base.MaxSRQWR), MaxSRQSGE: count(base.MaxSRQSGE),
		MaxMulticastGroups: count(base.MaxMcastGrp),
	}
}

func newFeatures(resp *abi.ExQueryDeviceResp, caps provider.Caps) Features {
	flags := resp.DeviceCapFlagsEx | uint64(resp.Base.DeviceCapFlags)
	var (
		ops    provider.OpSet // that the provider has on any transport
		shares bool
	)
	for _, service := range caps.Services {
		ops, shares = ops|service.Ops, shares || service.SRQ
	}
	_, ordered := caps.Services[provider.RC]
	return Features{
		Ordered:        ordered,
		Interrupts:     !caps.NoInterrupts,
		Reads:          ops.Has(work.OpRead),
		Writes:         ops.Has(work.OpWrite),
		CQResize:       !caps.FixedCQs,
		Atomics:        ops.Has(work.OpFetchAdd) && resp.Base.AtomicCap != abi.AtomicNone,
		Flush:          ops.Has(work.OpFlush) && flags&abi.DeviceFlushGlobal != 0,
		AtomicWrite:    ops.Has(work.OpAtomicWrite) && flags&abi.DeviceAtomicWrite != 0,
		Windows:        ops.Has(work.OpBind) && flags&(abi.DeviceMemWindowType2A|abi.DeviceMemWindowType2B) != 0,
		Multicast:      resp.Base.MaxMcastGrp > 0,
		SRQ:            shares && resp.Base.MaxSRQ > 0,
		SRQResize:      resp.Base.MaxSRQ > 0 && caps.SRQResize,
		Pause:          caps.Pause,
		OnDemandPaging: pagesOnDemand(resp.ODPCaps) && !caps.FaultyOnDemandPaging,
		DMABuf:         caps.DMABuf,
		Timestamps:     caps.Timestamps,
	}
}

// pagesOnDemand reports whether on-demand memory is of use. A device can claim
// it and yet take page faults for few operations, or for none.
func pagesOnDemand(caps abi.ODPCaps) bool {
	const needed = abi.ODPSupportSend | abi.ODPSupportRecv | abi.ODPSupportWrite | abi.ODPSupportRead
	return caps.GeneralCaps&abi.ODPSupport != 0 && caps.RCODPCaps&needed == needed
}

// checkRoom names the limit on the number of objects, where a driver would say only EINVAL or ENOMEM.
func (d *Device) checkRoom(k kind) error {
	limit := [...]struct {
		field string
		most  int
	}{
		kindQP: {"MaxQPs", d.attr.MaxQPs}, kindMW: {"MaxMWs", d.attr.MaxMWs}, kindAH: {"MaxAHs", d.attr.MaxAHs},
		kindSRQ: {"MaxSRQs", d.attr.MaxSRQs}, kindMR: {"MaxMRs", d.attr.MaxMRs}, kindPD: {"MaxPDs", d.attr.MaxPDs},
		kindCQ: {"MaxCQs", d.attr.MaxCQs},
	}[k]
	if limit.most > 0 && d.objects[k].Load() >= int64(limit.most) {
		return fault.Exceeded(limit.field, limit.most+1, limit.most, "%d are open, which is the device's %s; close some", limit.most, limit.field)
	}
	return nil
}

// Attr returns the device's identity and limits.
func (d *Device) Attr() (attr DeviceAttr, err error) {
	err = d.node.do("query limits", func() error {
		attr = d.attr
		attr.Vectors = d.kernel.CompVectors
		return nil
	})
	return attr, err
}

// Features returns the device's optional abilities.
func (d *Device) Features() Features { return d.features }
