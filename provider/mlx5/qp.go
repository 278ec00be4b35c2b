package mlx5

import (
	"errors"
	"math"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A QP is a queue pair.
type QP struct {
	sendRing sendRing
	// The ledger has a slot for each block, since a completion names the block at which its WQE starts.
	sends provider.OrderedSends

	userHandle uint64
	number     uint32
	// identity is what a completion has of index and number, until the queue pair is freed.
	identity             atomic.Uint64
	datagram, infiniBand bool
	direct               bool // the program writes the send ring itself
	srq                  *SRQ
	sendCQ, recvCQ       *CQ
	index                uint32
	object
	recvRing recvRing

	_     cpu.CacheLinePad
	recvs provider.OrderedRecvs // with an SRQ, it stays empty
}

// nobody is an identity that no completion has.
const nobody = math.MaxUint64

// noQP matches no completion, and has no request pending.
var noQP = func() *QP {
	q := new(QP)
	q.sends.Init(provider.SendRules{}, 1)
	q.identity.Store(nobody)
	return q
}()

// minSendBlocks is the smallest ring that libmlx5 gives an RC queue pair. Nothing
// says that firmware refuses a smaller one, but nothing shows that it works.
const minSendBlocks = 4

// qpLayout is the shape of a queue pair's memory: the receive ring, the send ring, and the
// spare blocks for a WQE's overhang. The device knows nothing of those, and the kernel does not lock them.
type qpLayout struct {
	sendBlocks, spareBlocks uint32
	recvEntries, recvShift  uint32
}

func (l qpLayout) sendOffset() int { return int(l.recvEntries << l.recvShift) }
func (l qpLayout) size() int       { return l.sendOffset() + int(l.sendBlocks+l.spareBlocks)*blockSize }

// largestWQE returns the segments of the largest request that rules let through.
// Unlike libmlx5, it adds up no parts that never share a WQE.
func largestWQE(rules *provider.SendRules) uint32 {
	segments := remoteSegments + max(rules.MaxSGE, inlineSegments(rules.MaxInline))
	switch {
	case rules.Service.Addressed && !rules.Service.Reliable:
		return segments - remoteSegments + datagramSegments
	case rules.Service.Addressed:
		return max(segments, atomicSegments+1) + vectorSegments
	case rules.Ops.Has(work.OpBind):
		return max(segments, bindSegments)
	case rules.Ops.Has(work.OpInvalidate):
		return max(segments, invalidateSegments)
	}
	return max(segments, atomicSegments+1)
}

func (c *context) layOut(spec *provider.QPSpec) (l qpLayout, err error) {
	send, recv := &spec.Send, &spec.Recv
	segments := largestWQE(send)
	if segments*segmentSize > c.maxWQESize() {
		return l, c.wqeTooLarge(send, segments*segmentSize)
	}
	if most := min(c.limits.MaxSendWQEBB, maxRingEntries) / blocksOf(segments); send.Depth > most {
		return l, fault.Exceeded("SendDepth", send.Depth, most,
			"SendDepth is %d, but the device holds only %d requests of %d bytes; lower it, or shrink them with a lower MaxInline or MaxSendSGE, or without Windows",
			send.Depth, most, blocksOf(segments)*blockSize)
	}
	l.sendBlocks = max(provider.RingSize(send.Depth*blocksOf(segments)), minSendBlocks)
	l.spareBlocks = blocksOf(segments) - 1
	if spec.SRQ != nil || recv.Depth == 0 {
		return l, nil
	}
	stride := provider.RingSize(recv.MaxSGE) * segmentSize
	err = errors.Join(
		checkLimit("RecvDepth", recv.Depth, min(c.limits.MaxRecvWR, maxRingEntries)),
		checkLimit("MaxRecvSGE", recv.MaxSGE, c.maxRecvSegments()))
	if err != nil {
		return l, err
	}
	// The send ring that follows must start on a block.
	l.recvEntries, l.recvShift = max(provider.RingSize(recv.Depth), blockSize/stride), uint32(bits.TrailingZeros32(stride))
	return l, nil
}

// wqeTooLarge blames whichever of the two settings takes more room.
func (c *context) wqeTooLarge(send *provider.SendRules, size uint32) error {
	data := max(send.MaxSGE, inlineSegments(send.MaxInline)) * segmentSize
	room := c.maxWQESize() - min(size-data, c.maxWQESize())
	field, value, limit := "MaxSendSGE", send.MaxSGE, room/segmentSize
	if value <= limit {
		field, value, limit = "MaxInline", send.MaxInline, room-min(room, inlineHeaderSize)
	}
	return fault.Exceeded(field, value, limit, "with %d SGEs and %d inline bytes a request takes %d bytes, but the device reads at most %d; lower %s to %d",
		send.MaxSGE, send.MaxInline, size, c.maxWQESize(), field, limit)
}

func checkLimit(field string, value, limit uint32) error {
	if value > limit {
		return fault.Exceeded(field, value, limit, "%s is %d, but the device's rings hold at most %d; lower it", field, value, limit)
	}
	return nil
}

func (c *context) NewQP(spec provider.QPSpec) (provider.QP, error) {
	layout, err := c.layOut(&spec)
	if err != nil {
		return nil, err
	}
	service := &spec.Send.Service
	q := &QP{userHandle: spec.UserHandle, datagram: service.Addressed && !service.Reliable, infiniBand: !c.ethernet(), sendCQ: spec.SendCQ.(*CQ), recvCQ: spec.RecvCQ.(*CQ)}
	if q.sendCQ.direct || q.recvCQ.direct {
		return nil, errDirect
	}
	if q.object, err = c.newObject(layout.size()); err != nil {
		return nil, err
	}
	q.srq, _ = spec.SRQ.(*SRQ)
	q.sendCQ.users.Add(1)
	q.recvCQ.users.Add(1)
	q.initQueues(&spec, layout)
	q.identity.Store(nobody)
	q.index = c.qps.Add(q)

	driver := abi.MLX5CreateQP{
		BufAddr: kernel.Address(q.memory), DBAddr: q.record.address(), UIDX: q.index,
		SQWQECount: layout.sendBlocks, RQWQECount: layout.recvEntries, RQWQEShift: layout.recvShift,
		Flags: abi.MLX5QPFlagUARPageIndex, BFRegIndex: q.sendRing.register.uar,
	}
	describeDC(&driver, &spec)
	resp, err := c.Kernel.CreateQP(spec.Command(), kernel.DriverData{In: kernel.Bytes(&driver), Out: kernel.Bytes(&abi.MLX5CreateQPResp{})})
	if err != nil {
		return nil, errors.Join(err, q.Free())
	}
	q.handle, q.live = resp.QPHandle, true
	q.setNumber(resp.QPN)
	if service.SendOnly {
		return initiator{q}, nil
	}
	return q, nil
}

func (q *QP) setNumber(number uint32) {
	q.number = number
	q.identity.Store(uint64(abi.ToBE32(q.index))<<32 | uint64(abi.ToBE32(number)>>8))
	q.sendRing.setNumber(number)
}

func (q *QP) initQueues(spec *provider.QPSpec, layout qpLayout) {
	q.sends.Init(spec.Send, layout.sendBlocks)
	q.sendRing = sendRing{
		start: unsafe.Pointer(&q.memory[layout.sendOffset()]), mask: layout.sendBlocks - 1,
		counter: &q.record[recordSend], register: q.context.registers.plain,
	}
	q.sendRing.end = uintptr(q.sendRing.start) + uintptr(layout.sendBlocks)*blockSize
	if !spec.PlainDoorbell && !spec.Send.Service.Target {
		q.sendRing.register = q.context.registers.get()
	}

	q.recvs.Init(spec.Recv)
	if layout.recvEntries == 0 {
		q.recvs.Depth = 0
	}
	q.recvRing = recvRing{start: unsafe.Pointer(&q.memory[0]), mask: max(layout.recvEntries, 1) - 1, stride: 1 << layout.recvShift}
}

// Number returns the queue pair's number on the wire.
func (q *QP) Number() uint32 { return q.number }

// Sends returns the ledger of the send queue.
func (q *QP) Sends() *provider.Sends { return &q.sends.Sends }

// Recvs returns the ledger of the receive queue.
func (q *QP) Recvs() *provider.Recvs { return &q.recvs.Recvs }

// Reset forgets every request. The device starts both rings afresh.
func (q *QP) Reset() {
	q.sendRing.head, q.sendRing.flags, *q.record = 0, 0, record{}
	q.sends.Reset()
	q.recvs.Reset()
}

// Destroy destroys the kernel's queue pair.
func (q *QP) Destroy() error { return q.destroy(q.context.Kernel.DestroyQP) }

// Free releases the rings and the register.
func (q *QP) Free() error {
	if q.memory == nil {
		return nil
	}
	q.identity.Store(nobody)
	q.sendCQ.users.Add(-1)
	q.recvCQ.users.Add(-1)
	q.context.qps.Remove(q.index)
	q.context.registers.put(q.sendRing.register)
	return q.object.Free()
}
