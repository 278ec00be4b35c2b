package efa

import (
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A cqe is a completion as the device writes it. That of a send ends after qpn.
type cqe struct {
	head      uint32 // 16 bits of tag, 8 of status, and the flags
	qpn       uint16
	length    uint16
	ah        uint16
	sourceQPN uint16
	immediate uint32
	// extra is the GID of a sender without an address handle, or starts with the upper half of a write's length.
	extra gid
}

const cqeSize = unsafe.Sizeof(cqe{})

// The fields of cqe.head.
const (
	cqeStatusShift = 16
	cqeStatus      = 0xff << cqeStatusShift
	cqePhase       = 1 << 24
	cqeQueue       = 3 << 25
	cqeSendQueue   = 1 << 25
	cqeRecvQueue   = 2 << 25
	cqeImmediate   = 1 << 27
	cqeOp          = 7 << 28
	cqeWrite       = 2 << 28

	noAH = 0xffff
)

var statuses = map[uint8]work.Status{
	1: work.StatusFlushed, 2: work.StatusLocalOperation, 3: work.StatusLocalOperation, 4: work.StatusLocalOperation,
	5: work.StatusLocalProtection, 6: work.StatusLocalLength, 7: work.StatusRemoteAccess, 8: work.StatusRemoteAborted,
	9: work.StatusBadDest, 10: work.StatusRNRRetryExceeded, 11: work.StatusRemoteInvalid, 12: work.StatusBadResponse,
	// libefa calls the two kinds of silent peer a response timeout. Programs know the case by RC's status.
	13: work.StatusRetryExceeded, 14: work.StatusRemoteOperation, 15: work.StatusRetryExceeded, 18: work.StatusRemoteInvalid,
}

// Poll moves completions from the rings to dst, and then tells the device how many were read.
func (q *CQ) Poll(dst []work.Completion) (n int, err error) {
	consumed := q.consumed
	for left := q.rings; n < len(dst); {
		ring := q.next
		if atomic.LoadUint32(&ring.entry.head)&cqePhase != ring.phase {
			q.next = ring.following
			left--
			if left == 0 {
				break
			}
			continue
		}
		memorder.Polled()
		taken := q.takeSuccesses(ring, dst[n:])
		if taken == 0 {
			if taken, err = q.takeOther(ring, &dst[n]); err != nil {
				break
			}
		}
		n, q.next, left = n+taken, ring.following, q.rings
	}
	if q.consumed != consumed && q.doorbell.register != nil {
		q.doorbell.ring(q.consumed&maxNumber | q.state)
	}
	return n, err
}

// advance steps past the entry that is next.
func (r *cqRing) advance() {
	if r.entry == r.last {
		r.entry, r.phase = r.first, r.phase^cqePhase
	} else {
		r.entry = provider.Next(r.entry)
	}
}

// takeSuccesses fills dst, which is not empty, for as long as the ring has successes
// of pending requests. It returns how many it took. Like PostSend's, its loop makes no call.
func (q *CQ) takeSuccesses(ring *cqRing, dst []work.Completion) (taken int) {
	qps := q.context.qps
	for c := unsafe.SliceData(dst); ; c = provider.Next(c) {
		e := ring.entry
		head := atomic.LoadUint32(&e.head)
		if head&(cqePhase|cqeStatus) != ring.phase {
			break
		}
		acquireFromDevice()
		number := uint32(e.qpn)
		qp := qps[int(number)&(len(qps)-1)].Load()
		if qp == nil || qp.number != number {
			break
		}
		if head&cqeQueue == cqeSendQueue {
			slot := qp.sends.Find(head & maxNumber)
			if slot == nil {
				break
			}
			*c = work.Completion{}
			c.ID, c.Len, c.Op, c.QPN = slot.ID, slot.Len, slot.Op, number
			qp.sends.Retire(slot)
		} else {
			slot, senders := qp.recvs.Find(head&maxNumber), q.context.senders.known.Load()
			if slot == nil || senders == nil || head&cqeQueue != cqeRecvQueue {
				break
			}
			*c = work.Completion{}
			c.ID, c.Len, c.Op, c.QPN = slot.ID, uint32(e.length), work.OpRecv, number
			c.SourceQPN, c.Reliable = uint32(e.sourceQPN), qp.reliable
			if head&cqeImmediate != 0 {
				c.Imm, c.HasImm = e.immediate, true
			}
			if head&cqeOp == cqeWrite {
				c.Op, c.Len = work.OpRecvWrite, c.Len|uint32(*(*uint16)(unsafe.Pointer(&e.extra)))<<16
			} else if e.ah == noAH {
				c.SourceGID = e.extra
			}
			if int(e.ah) < len(*senders) {
				c.SourceGID = (*senders)[e.ah]
			}
			qp.recvs.Retire(slot)
		}
		ring.advance()
		taken++
		if taken == len(dst) {
			break
		}
	}
	q.consumed += uint32(taken)
	return taken
}

// takeOther deals with an entry that has arrived, and at which takeSuccesses has stopped.
// It returns 1 if the program is to see c, and 0 if not.
func (q *CQ) takeOther(ring *cqRing, c *work.Completion) (reported int, err error) {
	acquireFromDevice()
	e := ring.entry
	queue, tag, vendor := e.head&cqeQueue, e.head&maxNumber, uint8(e.head>>cqeStatusShift)
	var slot *provider.Slot
	qp := q.context.entry(uint32(e.qpn)).Load()
	switch {
	case queue != cqeSendQueue && queue != cqeRecvQueue:
		return 0, provider.Corrupt("a completion is of an unknown queue", uint64(e.head))
	case qp == nil || qp.number != uint32(e.qpn):
	case queue == cqeSendQueue:
		slot = qp.sends.Find(tag)
	default:
		slot = qp.recvs.Find(tag)
	}
	if slot != nil && vendor == 0 { // it is sound, and has met an address handle in the making
		q.context.senders.await()
		return 0, nil
	}
	ring.advance()
	q.consumed++
	if slot == nil { // it has outlived a reset, or its queue pair
		return 0, nil
	}
	status, known := statuses[vendor]
	if !known {
		status = work.StatusGeneral
	}
	*c = work.Completion{ID: slot.ID, Op: slot.Op, QPN: qp.number, Status: status, Vendor: vendor}
	if queue == cqeSendQueue {
		qp.sends.Retire(slot)
	} else {
		c.Op = work.OpRecv
		qp.recvs.Retire(slot)
	}
	q.failed(*c)
	return 1, nil
}
