package efa

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A CQ is a completion queue: one ring, or on the first devices several of equal size.
type CQ struct {
	// next is the ring to poll first. They take turns, so that a busy one cannot starve the others.
	next     *cqRing
	rings    int
	consumed uint32  // in all rings together
	doorbell *uint32 // a word of ordinary memory on a CQ without interrupts
	// state is the doorbell's count of the events that were read, in its place.
	state uint32
	qps   qpTable // the context's

	object
	failed   func(work.Completion)
	size     uint32
	reserved atomic.Int64 // the depths of the queues that complete here
}

// A cqRing is a power of two of entries. The device marks each one that it
// writes with the parity of its lap, so there is no producer index to read.
type cqRing struct {
	start       unsafe.Pointer
	index, size uint32 // of the entry that is next, and of all
	phase       uint32 // that the next entry has once it has arrived
	following   *cqRing
}

// The fields of a CQ's doorbell, above the count of consumed entries.
const (
	doorbellEvent  = 1 << 29
	doorbellEvents = 3 * doorbellEvent
	doorbellArm    = 1 << 31
)

func (c *context) NewCQ(spec provider.CQSpec) (provider.CQ, error) {
	q := &CQ{object: object{context: c}, qps: c.qps, doorbell: new(uint32), failed: spec.Failed, size: provider.RingSize(uint32(spec.Size)), rings: max(int(c.rings.SubCQsPerCQ), 1)}
	driver := abi.EFACreateCQ{CQEntrySize: uint32(cqeSize), NumSubCQs: c.rings.SubCQsPerCQ}
	if spec.Channel != provider.NoChannel {
		driver.Flags |= abi.EFACreateCQWithChannel
	}
	if c.has(abi.EFACapCQWithSGID) {
		driver.Flags |= abi.EFACreateCQWithSGID
	}
	var offered abi.EFACreateCQResp
	in := abi.ExCreateCQ{UserHandle: spec.UserHandle, CQE: q.size, CompVector: uint32(spec.Vector), CompChannel: int32(spec.Channel)}
	resp, err := c.Kernel.CreateCQ(in, driverData(&driver, &offered))
	if err != nil {
		return nil, err
	}
	q.handle = resp.CQHandle
	count := q.rings * int(q.size)
	memory := q.place("completion ring", offered.QMmapKey, 0, uint32(count)*uint32(cqeSize), false)
	if offered.CompMask&abi.EFACreateCQRespDBOff != 0 {
		q.doorbell = q.mapDoorbell(offered.DBMmapKey, offered.DBOff)
	} else if spec.Channel != provider.NoChannel {
		q.mapErr = errors.New("the device gave no doorbell for a CQ with interrupts; see the kernel log")
	}
	if q.mapErr != nil {
		return nil, errors.Join(q.mapErr, q.Destroy(), q.Free())
	}
	entries, rings := unsafe.Slice((*cqe)(memory), count), make([]cqRing, q.rings)
	for i := range rings {
		rings[i] = cqRing{start: unsafe.Pointer(&entries[i*int(q.size)]), size: q.size, phase: cqePhase, following: &rings[(i+1)%len(rings)]}
	}
	q.next = &rings[0]
	if c.simulated() {
		return simulatedCQ{q}, nil
	}
	return q, nil
}

// reserve adds a queue of so many requests, even if it returns an error. The device
// overwrites a full ring without a word, so nothing may be made that could fill one.
func (q *CQ) reserve(depth uint32) error {
	if total := q.reserved.Add(int64(depth)); total > int64(q.size) {
		return fault.Exceeded("Size", total, q.size, "the queues of a CQ would hold %d requests, but its Size is %d, and EFA cannot report an overrun; "+
			"make a larger CQ, or lower SendDepth and RecvDepth", total, q.size)
	}
	return nil
}

// Size returns how many completions fit.
func (q *CQ) Size() int { return int(q.size) }

// Arm asks for one event, at the next completion of any kind.
func (q *CQ) Arm(bool) error {
	releaseToDevice(q.doorbell, q.consumed&maxNumber|q.state|doorbellArm)
	return nil
}

// EventRead advances the count by which the device tells a new request for an event from one that it has answered.
func (q *CQ) EventRead() { q.state = (q.state + doorbellEvent) & doorbellEvents }

// Resize fails, as the driver has no such command.
func (*CQ) Resize(int) error { return fault.Unsupported("EFA cannot resize a CQ") }

// Destroy destroys the kernel's queue.
func (q *CQ) Destroy() error { return q.context.Kernel.DestroyCQ(q.handle) }
