package efa

import (
	"cmp"
	"errors"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// A QP is a queue pair.
type QP struct {
	sendRing sendRing
	sends    provider.TaggedSends

	number                uint32
	maxInline, maxSendSGE uint32
	reliable              bool
	sendCQ, recvCQ        *CQ
	object

	_        cpu.CacheLinePad
	recvRing recvRing
	recvs    provider.TaggedRecvs
}

// maxBatch bounds the room for staged WQEs on a device that states no limit.
const maxBatch = 64

func (c *context) NewQP(spec provider.QPSpec) (provider.QP, error) {
	send, recv := &spec.Send, &spec.Recv
	wqes, descriptors := provider.RingSize(max(send.Depth, uint32(c.rings.MinSQWR), 2)), provider.RingSize(recv.Depth*recv.MaxSGE)
	if most := min(c.rings.MaxLLQSize/uint32(wqeSize), provider.MaxTaggedDepth); wqes > most {
		return nil, fault.Exceeded("SendDepth", send.Depth, most, "SendDepth is %d, but the device's memory holds only %d requests; lower it", send.Depth, most)
	}
	if most := min(c.limits.MaxRQWR/recv.MaxSGE, provider.MaxTaggedDepth); recv.Depth > most {
		return nil, fault.Exceeded("RecvDepth", recv.Depth, most, "RecvDepth is %d, but the device holds only %d receives of %d SGEs; lower it, or MaxRecvSGE", recv.Depth, most, recv.MaxSGE)
	}
	q := &QP{
		object: object{context: c}, sendCQ: ownCQ(spec.SendCQ), recvCQ: ownCQ(spec.RecvCQ),
		maxInline: min(send.MaxInline, inlineSize), maxSendSGE: min(send.MaxSGE, sendSGEs), reliable: send.Service.Reliable,
	}
	q.sends.Init(*send)
	q.recvs.Init(*recv)
	if err := errors.Join(q.sendCQ.reserve(send.Depth), q.recvCQ.reserve(recv.Depth)); err != nil {
		return nil, errors.Join(err, q.Free())
	}

	in := spec.Command()
	in.MaxSendWR, in.MaxRecvWR, in.MaxSendSGE, in.MaxInlineData = wqes, descriptors/recv.MaxSGE, q.maxSendSGE, q.maxInline
	driver := abi.EFACreateQP{SQRingSize: wqes * uint32(wqeSize), RQRingSize: descriptors * uint32(descriptorSize), DriverQPType: abi.EFAQPDriverTypeSRD}
	var rings abi.EFACreateQPResp
	resp, err := c.Kernel.CreateQP(in, driverData(&driver, &rings))
	if err != nil {
		return nil, errors.Join(err, q.Free())
	}
	q.handle, q.number = resp.QPHandle, resp.QPN
	// The device cannot take a doorbell for a whole ring.
	staged := make([]sendWQE, min(cmp.Or(uint32(c.rings.MaxTxBatch), maxBatch), maxBatch, wqes-1))
	q.sendRing = sendRing{
		start: q.place("send ring", rings.LLQDescMmapKey, rings.LLQDescOffset, driver.SQRingSize, true), mask: wqes - 1, lapBit: wqes,
		doorbell: q.mapDoorbell(rings.SQDBMmapKey, rings.SQDBOffset), staged: &staged[0], batch: uint32(len(staged)),
	}
	q.recvRing = recvRing{
		start: q.place("receive ring", rings.RQMmapKey, 0, driver.RQRingSize, true), mask: descriptors - 1,
		doorbell: q.mapDoorbell(rings.RQDBMmapKey, rings.RQDBOffset),
	}
	if q.mapErr != nil {
		return nil, errors.Join(q.mapErr, q.Destroy(), q.Free())
	}
	tags := c.nextTags[q.number&c.qps.mask].Load()
	q.sends.NextTag, q.recvs.NextTag = uint16(tags), uint16(tags>>tagBits)
	c.qps.at(q.number).Store(q)
	if c.simulated() {
		return simulatedQP{q}, nil
	}
	return q, nil
}

// A qpTable is indexed by the low bits of a queue pair's number, which is all that a completion has of it.
type qpTable struct {
	first *atomic.Pointer[QP]
	mask  uint32
}

// noQP fills the table's empty places. Its number is that of no completion.
var noQP = &QP{number: maxNumber + 1}

func newQPTable(least uint32) qpTable {
	entries := make([]atomic.Pointer[QP], provider.RingSize(least))
	for i := range entries {
		entries[i].Store(noQP)
	}
	return qpTable{&entries[0], uint32(len(entries) - 1)}
}

func (t *qpTable) at(number uint32) *atomic.Pointer[QP] {
	return (*atomic.Pointer[QP])(unsafe.Add(unsafe.Pointer(t.first), uintptr(number&t.mask)*unsafe.Sizeof(*t.first)))
}

// Number returns the queue pair's number on the wire, which may be 0.
func (q *QP) Number() uint32 { return q.number }

// Sends returns the ledger of the send queue.
func (q *QP) Sends() *provider.Sends { return &q.sends.Sends }

// Recvs returns the ledger of the receive queue.
func (q *QP) Recvs() *provider.Recvs { return &q.recvs.Recvs }

// Reset forgets every request. The device starts both rings afresh.
func (q *QP) Reset() {
	q.sends.Reset()
	q.recvs.Reset()
	q.sendRing.head, q.recvRing.head = 0, 0
}

// Destroy destroys the kernel's queue pair. Completions that the device writes meanwhile match nothing.
func (q *QP) Destroy() error {
	if c := q.context; c.qps.at(q.number).Load() == q {
		c.nextTags[q.number&c.qps.mask].Store(uint32(q.sends.NextTag) | uint32(q.recvs.NextTag)<<tagBits)
		c.qps.at(q.number).Store(noQP)
	}
	return q.context.Kernel.DestroyQP(q.handle)
}

// Free releases the rings, and the room in the CQs.
func (q *QP) Free() error {
	q.sendCQ.reserved.Add(-int64(q.sends.Depth))
	q.recvCQ.reserved.Add(-int64(q.recvs.Depth))
	return q.object.Free()
}
