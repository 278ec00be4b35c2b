// Package provider is the contract between package uverbs and the providers,
// and the bookkeeping that they share so that both refuse the same requests.
//
// The interfaces cover set-up and teardown. Posting and polling are methods of
// the providers' concrete types, because arguments of interface methods escape:
//
//	(*QP).PostSend([]work.Send) (posted int, err error)
//	(*QP).PostRecv([]work.Recv) (posted int, err error)
//	(*SRQ).PostRecv([]work.Recv) (posted int, err error)
//	(*CQ).Poll([]work.Completion) (n int, err error)
//
// Package uverbs holds one lock for each send queue, receive queue, SRQ and CQ
// around those calls, and around the methods below that say so. It checks
// states and device limits, and closes children before their parents.
package provider

import (
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/work"
)

// A Context is a provider's part of an open device.
type Context interface {
	// Caps returns what the kernel's device attributes do not say.
	Caps() Caps
	AllocPD() (PD, error)
	NewCQ(CQSpec) (CQ, error)
	NewQP(QPSpec) (QP, error)
	NewSRQ(SRQSpec) (SRQ, error)
	// NewAH creates an address handle, and returns what a datagram's WQE needs of it.
	NewAH(AHSpec) (handle uint32, vector Vector, err error)
	// Time converts a completion's timestamp. It is called only with Caps.Timestamps.
	Time(ticks uint64) (time.Time, error)
	// Close releases the provider's own mappings and objects, but not the device.
	Close() error
}

// Caps are a provider's limits and abilities on one device.
type Caps struct {
	MaxInline int
	// SpareSlots is how many of the device's places in a queue the provider keeps for itself.
	SpareSlots int
	Timestamps bool
	DMABuf     bool
	SRQResize  bool
	Pause      bool // the driver moves a queue pair to SQD
	// MaxRead returns the most bytes that one read should move on a connection with the given
	// MTU, for the layers that split transfers. It is nil if a read may be as long as any message.
	MaxRead func(mtu int) int
	// FailsOnRepeats is true of a driver that can fail a correct request when a packet is sent again.
	FailsOnRepeats bool
	// KeepsSharedReceive is true of a driver that never flushes the shared receive which a
	// queue pair has taken for a message that then stays incomplete.
	KeepsSharedReceive bool
	// FlatPageList is true of a driver that lists a region's pages in a single allocation.
	// Asking it for a larger one than the kernel can make logs a warning, or panics.
	FlatPageList bool
	// Software is true of a device that runs in the kernel. Such a device sends
	// no event when it is removed, and flushes receives only on entering the
	// error state.
	Software bool
}

// A PD is a protection domain.
type PD struct {
	Handle uint32 // the kernel's
	Number uint32 // the device's, if the provider needs it
}

// An Object is a queue with rings. Destroy comes first, then the last polls
// that can mention the object, then Free, which is called even if Destroy failed.
type Object interface {
	// Handle returns the kernel's handle.
	Handle() uint32
	// Destroy destroys the kernel's object.
	Destroy() error
	// Free releases the rings.
	Free() error
}

// CQSpec describes a completion queue to create.
type CQSpec struct {
	Size       int
	UserHandle uint64 // names the queue in events
	Channel    int    // descriptor of its completion channel
	Vector     int
	Timestamps bool
	EntrySize  int // 0, 64 or 128; only for providers whose rings hardware writes
	// Failed is told of each completion without success, during Poll.
	Failed func(work.Completion)
}

// A CQ is a completion queue. Its Poll returns the completions before a corrupt
// entry together with an error. Arm, EventRead and Resize hold the poll lock.
type CQ interface {
	Object
	// Size returns how many completions fit.
	Size() int
	// Arm asks for one event, at the next completion or the next solicited one.
	Arm(solicitedOnly bool) error
	// EventRead notes that one event was read from the completion channel.
	EventRead()
	// Resize changes the size and keeps the completions. ErrBroken means that
	// the queue must not be polled again; after other errors it is as it was.
	Resize(size int) error
}

// QPSpec describes a queue pair to create.
type QPSpec struct {
	PD             PD
	SendCQ, RecvCQ CQ
	SRQ            SRQ // or nil
	UserHandle     uint64
	Send           SendRules
	Recv           RecvRules
	// PlainDoorbell rules out writing requests straight to the device.
	PlainDoorbell bool
}

// Command returns the provider-independent part of the command that creates the queue pair.
func (s *QPSpec) Command() abi.CreateQP {
	in := abi.CreateQP{
		UserHandle: s.UserHandle, PDHandle: s.PD.Handle, SendCQHandle: s.SendCQ.Handle(), RecvCQHandle: s.RecvCQ.Handle(),
		QPType: s.Send.Transport, MaxSendWR: s.Send.Depth, MaxSendSGE: s.Send.MaxSGE, MaxInlineData: s.Send.MaxInline,
	}
	if s.SRQ != nil {
		in.IsSRQ, in.SRQHandle = 1, s.SRQ.Handle()
	} else {
		in.MaxRecvWR, in.MaxRecvSGE = s.Recv.Depth, s.Recv.MaxSGE
	}
	return in
}

// A QP is a queue pair. Before Reset and Free, uverbs polls both of its CQs
// empty, so a provider never has to take entries out of the middle of a ring.
type QP interface {
	Object
	Number() uint32
	// Sends and Recvs return the ledgers of the two queues.
	Sends() *Sends
	Recvs() *Recvs
	// PostMarker posts a request with OpMarker, under the send lock. It is called
	// only in the error state and with room in the queue.
	PostMarker() error
	// Reset empties the queues after the kernel has reset the queue pair, under both locks.
	Reset()
}

// SRQSpec describes a shared receive queue to create.
type SRQSpec struct {
	PD         PD
	UserHandle uint64
	Rules      RecvRules
}

// An SRQ is a shared receive queue. Pollers of several CQs return its slots
// without the lock that uverbs holds for posting, so it guards them itself.
type SRQ interface {
	Object
	// SetLimit arms the limit event.
	SetLimit(limit int) error
	// Resize is called only with Caps.SRQResize, under the post lock. Its errors are those of CQ.Resize.
	Resize(depth int) error
}

// AHSpec describes an address handle to create.
type AHSpec struct {
	PD       PD
	Attr     abi.AHAttr
	Ethernet bool
	GIDType  uint32 // one of abi.GIDType*, of the source GID
}
