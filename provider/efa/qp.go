package efa

import (
	"cmp"
	"errors"
	"sync/atomic"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// A QP is a queue pair.
type QP struct {
	sendRing sendRing
	// firstSeq is the ledger's count at the last reset, where the device starts afresh.
	firstSeq uint32
	sends    provider.UnorderedSends

	number                uint32
	maxInline, maxSendSGE uint32
	reliable              bool
	sendCQ, recvCQ        *CQ
	object

	_        cpu.CacheLinePad
	recvRing recvRing
	recvs    provider.UnorderedRecvs
}

// maxBatch bounds the room for staged WQEs on a device that states no limit.
const maxBatch = 64

func (c *context) NewQP(spec provider.QPSpec) (provider.QP, error) {
	send, recv := &spec.Send, &spec.Recv
	wqes, descriptors := provider.RingSize(max(send.Depth, uint32(c.rings.MinSQWR), 2)), provider.RingSize(recv.Depth*recv.MaxSGE)
	if most := c.rings.MaxLLQSize / uint32(wqeSize); wqes > most {
		return nil, fault.Exceeded("SendDepth", send.Depth, most, "SendDepth is %d, but the device's memory holds only %d requests; lower it", send.Depth, most)
	}
	if most := c.limits.MaxRQWR / recv.MaxSGE; recv.Depth > most {
		return nil, fault.Exceeded("RecvDepth", recv.Depth, most, "RecvDepth is %d, but the device holds only %d receives of %d SGEs; lower it, or MaxRecvSGE", recv.Depth, most, recv.MaxSGE)
	}
	q := &QP{
		object: object{context: c}, sendCQ: spec.SendCQ.(*CQ), recvCQ: spec.RecvCQ.(*CQ),
		maxInline: min(send.MaxInline, inlineSize), maxSendSGE: min(send.MaxSGE, sendSGEs), reliable: send.Service.Reliable,
	}
	tags := provider.Tags{Bits: tagBits, Generation: c.generation.Add(1)}
	q.sends.Init(*send, tags)
	q.recvs.Init(*recv, recv.Depth, tags)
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
		doorbell: q.mapDoorbell(rings.SQDBMmapKey, rings.SQDBOffset), staged: &staged[0], last: &staged[len(staged)-1],
	}
	q.recvRing = recvRing{
		start: q.place("receive ring", rings.RQMmapKey, 0, driver.RQRingSize, true), mask: descriptors - 1,
		doorbell: q.mapDoorbell(rings.RQDBMmapKey, rings.RQDBOffset),
	}
	if q.mapErr != nil {
		return nil, errors.Join(q.mapErr, q.Destroy(), q.Free())
	}
	c.entry(q.number).Store(q)
	return q, nil
}

func (c *context) entry(number uint32) *atomic.Pointer[QP] { return &c.qps[int(number)&(len(c.qps)-1)] }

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
	q.firstSeq, q.sendRing.head, q.recvRing.head = q.sends.Posted, 0, 0
}

// Destroy destroys the kernel's queue pair. Completions that the device writes meanwhile match nothing.
func (q *QP) Destroy() error {
	q.context.entry(q.number).CompareAndSwap(q, nil)
	return q.context.Kernel.DestroyQP(q.handle)
}

// Free releases the rings, and the room in the CQs.
func (q *QP) Free() error {
	q.sendCQ.reserved.Add(-int64(q.sends.Depth))
	q.recvCQ.reserved.Add(-int64(q.recvs.Depth))
	return q.object.Free()
}
