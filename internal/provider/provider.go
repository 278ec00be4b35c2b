package provider

import (
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A Driver is a provider's entry in the list of package uverbs.
type Driver struct {
	ID   uint32 // the kernel's, one of abi.Driver*; unlike a name, it cannot change
	Name string
	// Open starts a user context on an open device.
	Open func(*kernel.Context) (Context, error)
}

// A Context is a provider's part of an open device. It issues the commands that
// can carry a driver's private data. Defaults has the methods that may be left out.
type Context interface {
	// Caps returns what the kernel's device attributes do not say.
	Caps() Caps
	AllocPD() (PD, error)
	RegisterMemory(MRSpec) (abi.RegMRResp, error)
	NewCQ(CQSpec) (CQ, error)
	NewQP(QPSpec) (QP, error)
	// ModifyQP changes a queue pair's state, and the attributes that in.AttrMask selects.
	ModifyQP(qp QP, in abi.ModifyQP) error
	// QueryQP returns a queue pair's state, and the attributes that its transport has.
	QueryQP(QP) (abi.QueryQPResp, error)
	NewSRQ(SRQSpec) (SRQ, error)
	// NewAH creates an address handle, and returns what an addressed request needs of it.
	NewAH(AHSpec) (handle uint32, vector Vector, err error)
	// Time converts a completion's timestamp. It is called only with Caps.Timestamps.
	Time(ticks uint64) (time.Time, error)
	// Close releases the provider's own mappings and objects, but not the device.
	Close() error
}

// An Extender is a kernel.System whose device does more than its provider knows of. Package sim adds DC so.
type Extender interface {
	Extend(Context) Context
}

// Caps are a provider's limits and abilities on one device. Each field names a behaviour, not a driver.
type Caps struct {
	// Services has the transports that the device offers.
	Services map[Transport]Service

	MaxInline int
	// MaxMessage, unless it is 0, overrides the longest message that a port states.
	MaxMessage uint32
	// MaxRead returns the most bytes that one read should move on a connection with the given
	// MTU, for the layers that split transfers. It is nil if a read may be as long as any message.
	MaxRead func(mtu int) int
	// AckTimeout and Retries, unless they are 0, replace the defaults of a reliable connection, and the
	// timeout that its path suggests. They are for a device that drops packets more often than a network does.
	AckTimeout time.Duration
	Retries    int
	// SpareSlots is how many of the device's places in a queue the provider keeps for itself.
	SpareSlots int

	Timestamps bool
	DMABuf     bool
	SRQResize  bool
	Pause      bool // the driver moves a queue pair to SQD
	// FixedCQs is true if a CQ keeps the size that it was made with.
	FixedCQs bool
	// LockedRings is true if rings count against the limit on locked memory.
	LockedRings bool
	// HoldsSharedReceives is true if a failed queue pair can hold a buffer of its SRQ until its last-receive event.
	HoldsSharedReceives bool
	// FailsOnRepeats is true of a driver that can fail a correct request when a packet is sent again.
	FailsOnRepeats bool
	// KeepsSharedReceive is true of a driver that never flushes the shared receive which a
	// queue pair has taken for a message that then stays incomplete.
	KeepsSharedReceive bool
	// RacyReset is true of a driver whose reset frees the packet that another CPU is handling.
	RacyReset bool
	// FaultyOnDemandPaging is true of a driver that claims on-demand paging, but moves the wrong bytes with it.
	FaultyOnDemandPaging bool
	// NoInterrupts is true if CQs raise no events. Waiters then poll at intervals.
	NoInterrupts bool
	// SilentRemoval is true if the device sends no event when it is removed.
	SilentRemoval bool
	// Software is true of a device that runs in the kernel. It is for messages and diagnosis, and changes no transfer.
	Software bool
	// NamesSendersByAH is true if a completion has the number of its sender's address handle, which Poll turns into the GID.
	NamesSendersByAH bool
}

// A PD is a protection domain.
type PD struct {
	Handle uint32 // the kernel's
	Number uint32 // the device's, if the provider needs it
}

// MRSpec describes memory to register. It is pinned, and not empty.
type MRSpec struct {
	PD     PD
	Memory []byte
	IOVA   uint64
	Access uint32 // abi.Access*
}

// AHSpec describes an address handle to create.
type AHSpec struct {
	PD       PD
	Attr     abi.AHAttr
	Ethernet bool
	GIDType  uint32 // one of abi.GIDType*, of the source GID
}

// Defaults is for a Context to embed. Its methods send no driver data, or refuse an optional feature.
type Defaults struct {
	Kernel *kernel.Context
}

// AllocPD creates a protection domain.
func (d Defaults) AllocPD() (PD, error) {
	handle, err := d.Kernel.AllocPD(kernel.DriverData{})
	return PD{Handle: handle}, err
}

// RegisterMemory registers a region.
func (d Defaults) RegisterMemory(spec MRSpec) (abi.RegMRResp, error) {
	return d.Kernel.RegMR(spec.PD.Handle, spec.Memory, spec.IOVA, spec.Access, kernel.DriverData{})
}

// ModifyQP passes the command on as it is.
func (d Defaults) ModifyQP(_ QP, in abi.ModifyQP) error {
	return d.Kernel.ModifyQP(in, kernel.DriverData{})
}

// QueryQP asks for every attribute.
func (d Defaults) QueryQP(qp QP) (abi.QueryQPResp, error) {
	return d.Kernel.QueryQP(qp.Handle(), kernel.EveryQPAttr)
}

// NewSRQ fails.
func (Defaults) NewSRQ(SRQSpec) (SRQ, error) {
	return nil, fault.Unsupported("the device's provider has no shared receive queues")
}

// Time fails.
func (Defaults) Time(uint64) (time.Time, error) {
	return time.Time{}, fault.Unsupported("the device has no clock")
}

// Close has nothing to release.
func (Defaults) Close() error { return nil }
