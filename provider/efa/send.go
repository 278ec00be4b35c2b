package efa

import (
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// A sendRing is a power of two of WQEs in the device's own memory, which is write-combining. Each word
// there must be written once and never read, so WQEs are built in ordinary memory, and copied.
type sendRing struct {
	doorbell *uint32
	start    unsafe.Pointer
	staged   *sendWQE
	batch    uint32 // WQEs that staged holds, and that one doorbell may cover
	head     uint32 // WQEs copied
	mask     uint32
	// lapBit is the bit of a count that changes with each lap.
	lapBit uint32
}

// PostSend writes requests into the ring up to the first that is refused. It rings the doorbell
// once, or as often as the device's limit on a batch demands.
//
// It tests the conditions of SendRules.Check as it goes, which spares a pass of their own.
// Every request takes its loop, which therefore makes no call.
func (q *QP) PostSend(reqs []work.Send) (int, error) {
	ledger, count := &q.sends, len(reqs)
	if last := uint(count - 1); last >= uint(q.sendRing.batch) || uint32(last) >= ledger.Depth-ledger.Posted+atomic.LoadUint32(&ledger.Retired) {
		return q.sendInParts(reqs[:count:count], func(*uint32) {})
	}
	r, head, end := unsafe.SliceData(reqs), q.sendRing.head, q.sendRing.head+uint32(count)
	for wqe := q.sendRing.staged; ; wqe, r = provider.Next(wqe), provider.Next(r) {
		route := ledger.Routes.Find(r.Dest)
		if route == nil {
			return q.stopSending(r, head, end)
		}
		_, peer, qkey := token.Dest(r.Dest).Fields()
		op := r.Op
		if r.Flags&^(work.Solicited|work.Persistent) != 0 || op > work.OpRead || peer > maxNumber {
			return q.stopSending(r, head, end)
		}
		wqe.peer, wqe.ah, wqe.qkey = uint16(peer), uint32(*(*uint16)(unsafe.Pointer(route))), qkey
		wqe.control, wqe.immediate = uint16(operations[op].control), r.Imm&operations[op].immediate

		length, sges, sge := uint64(len(r.Inline)), uint(len(r.Local)), unsafe.SliceData(r.Local)
		switch {
		case op > work.OpSendImm:
			if length != 0 || sges != 1 || uint64(sge.Len) > r.Remote.Len {
				return q.stopSending(r, head, end)
			}
			length, wqe.count = uint64(sge.Len), 1
			wqe.data[0] = element{uint32(length), r.Remote.Key, r.Remote.Addr}
			wqe.data[1] = localElement(sge)
		case r.Remote.Len != 0:
			return q.stopSending(r, head, end)
		case length != 0:
			if length > inlineSize || length > uint64(q.maxInline) || sges != 0 { // the first test lets the compiler drop the longer copies
				return q.stopSending(r, head, end)
			}
			wqe.data, wqe.count = [sendSGEs]element{}, uint16(length)
			wqe.control |= controlInline
			provider.Copier()(unsafe.Pointer(&wqe.data), unsafe.Pointer(unsafe.SliceData(r.Inline)), uintptr(length))
		case sges == 0 || sges == 1 && sge.Len == 0:
			wqe.data, wqe.count = [sendSGEs]element{}, 0
		case sges == 1:
			length, wqe.count, wqe.data[1] = uint64(sge.Len), 1, element{}
			wqe.data[0] = localElement(sge)
		case sges > uint(q.maxSendSGE):
			return q.stopSending(r, head, end)
		default:
			second := provider.Next(sge)
			length = uint64(sge.Len) + uint64(second.Len)
			wqe.data[0] = localElement(sge)
			wqe.data[1] = localElement(second)
			wqe.count = sendSGEs
			if second.Len == 0 { // the device gets no empty element
				wqe.data[1], wqe.count = element{}, 1
			}
			if sge.Len == 0 {
				wqe.data[0], wqe.data[1], wqe.count = wqe.data[1], element{}, wqe.count-1
			}
		}
		if length >= ledger.Bounds[op] {
			return q.stopSending(r, head, end)
		}

		slot, tag := ledger.Claim()
		wqe.tag, slot.Len, slot.Op = tag, uint32(length), op
		slot.Record(tag, r.ID)
		if head&q.sendRing.lapBit != 0 {
			wqe.control |= controlPhase
		}
		head++
		if head == end {
			break
		}
	}
	ledger.Publish(ledger.Posted + uint32(count))
	ringSend(&q.sendRing, end)
	return count, nil
}

// sendInParts is for a post that is empty, or is more than the queue or one doorbell can take. It calls rung after each doorbell.
func (q *QP) sendInParts(reqs []work.Send, rung func(*uint32)) (posted int, _ error) {
	fit, reason := q.sends.Fit(reqs)
	for posted < fit {
		more, err := q.PostSend(reqs[posted:min(fit, posted+int(q.sendRing.batch))])
		posted += more
		if more > 0 {
			rung(q.sendRing.doorbell)
		}
		if err != nil {
			return posted, err
		}
	}
	return posted, reason
}

// stopSending ends a post at r, which was to be the WQE at head of those up to end.
func (q *QP) stopSending(r *work.Send, head, end uint32) (int, error) {
	posted := head - q.sendRing.head
	if posted > 0 {
		q.sends.Publish(q.sends.Posted + posted)
		ringSend(&q.sendRing, head)
	}
	return provider.PostStopped(q, r, posted, end-head)
}

// PostMarker is never needed, since every request has a completion.
func (*QP) PostMarker() error { return fault.Unsupported("EFA has no unsignalled requests") }
