package efa

import (
	"sync/atomic"
	"unsafe"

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

func (r *cqRing) entry() *cqe { return (*cqe)(unsafe.Add(r.start, uintptr(r.index)*cqeSize)) }

func (r *cqRing) arrived() bool { return atomic.LoadUint32(&r.entry().head)&cqePhase == r.phase }

// consume steps past so many entries of the ring that is next, which reach its end at most.
func (q *CQ) consume(count uint32) {
	ring := q.next
	q.consumed += count
	ring.index += count
	if ring.index == ring.size {
		ring.index, ring.phase = 0, ring.phase^cqePhase
	}
}

// Poll moves completions from the rings to dst, and then tells the device how many were read.
func (q *CQ) Poll(dst []work.Completion) (int, error) {
	n := q.takeSuccesses(unsafe.SliceData(dst), uint(len(dst)))
	if q.rings > 1 || n < len(dst) && q.next.arrived() {
		return q.pollOn(dst[:len(dst):len(dst)], n)
	}
	if n > 0 {
		releaseToDevice(q.doorbell, q.consumed&maxNumber|q.state)
	}
	return n, nil
}

// pollOn goes on after n completions: past the end of a ring, past entries that are no successes, and to the other rings.
func (q *CQ) pollOn(dst []work.Completion, n int) (_ int, err error) {
	consumed := q.consumed - uint32(n)
	for idle := 0; err == nil; {
		q.next = q.next.following
		if n == len(dst) || idle == q.rings {
			break
		}
		if !q.next.arrived() {
			idle++
			continue
		}
		taken := q.takeSuccesses(&dst[n], uint(len(dst)-n))
		if taken == 0 {
			taken, err = q.takeOther(&dst[n])
		}
		n, idle = n+taken, 0
	}
	if q.consumed != consumed {
		releaseToDevice(q.doorbell, q.consumed&maxNumber|q.state)
	}
	return n, err
}

// takeSuccesses fills up to room completions from c on, for as long as the ring that is next has successes
// of pending requests, up to its end. It returns how many it took. Like PostSend's, its loop makes no call.
func (q *CQ) takeSuccesses(c *work.Completion, room uint) int {
	if room == 0 {
		return 0
	}
	ring := q.next
	most, phase := min(room, uint(ring.size-ring.index)), ring.phase
	left := most
	for e := ring.entry(); ; e, c = (*cqe)(unsafe.Add(unsafe.Pointer(e), cqeSize)), (*work.Completion)(unsafe.Add(unsafe.Pointer(c), unsafe.Sizeof(*c))) {
		if kind := (atomic.LoadUint32(&e.head) ^ phase) & (cqePhase | cqeStatus | cqeQueue); kind == cqeSendQueue {
			acquireFromDevice()
			number, qp := uint32(e.qpn), q.qps.at(uint32(e.qpn)).Load()
			if qp.number != number {
				break
			}
			slot, pending := qp.sends.Find(uint16(e.head))
			if !pending {
				break
			}
			*c = work.Completion{}
			c.Len, c.Op, c.QPN = slot.Len, slot.Op, number
			c.ID = qp.sends.Retire(slot)
		} else {
			if kind != cqeRecvQueue {
				break
			}
			acquireFromDevice()
			number, qp := uint32(e.qpn), q.qps.at(uint32(e.qpn)).Load()
			if qp.number != number {
				break
			}
			slot, pending := qp.recvs.Find(uint16(e.head))
			senders := q.context.senders.known.Load()
			if !pending || senders == nil {
				break
			}
			*c = work.Completion{}
			c.Len, c.Op, c.QPN, c.SourceQPN, c.Reliable = uint32(e.length), work.OpRecv, number, uint32(e.sourceQPN), qp.reliable
			if ah := int(e.ah); ah < len(*senders) {
				c.SourceGID = (*senders)[ah]
			} else if ah == noAH && e.head&cqeOp != cqeWrite {
				c.SourceGID = e.extra
			}
			if e.head&cqeImmediate != 0 { // as every write that completes here has
				c.Imm, c.HasImm = e.immediate, true
				if e.head&cqeOp == cqeWrite {
					c.Op, c.Len = work.OpRecvWrite, c.Len|uint32(*(*uint16)(unsafe.Pointer(&e.extra)))<<16
				}
			}
			c.ID = qp.recvs.Retire(slot)
		}
		left--
		if left == 0 {
			break
		}
	}
	q.consume(uint32(most - left))
	return int(most - left)
}

// takeOther deals with an entry that has arrived, and at which takeSuccesses has stopped.
// It returns 1 if the program is to see c, and 0 if not.
func (q *CQ) takeOther(c *work.Completion) (reported int, err error) {
	acquireFromDevice()
	e := q.next.entry()
	queue, tag, vendor := e.head&cqeQueue, uint16(e.head), uint8(e.head>>cqeStatusShift)
	var slot *provider.TaggedSlot
	pending := false
	qp := q.qps.at(uint32(e.qpn)).Load()
	switch {
	case queue != cqeSendQueue && queue != cqeRecvQueue:
		return 0, provider.Corrupt("a completion is of an unknown queue", uint64(e.head))
	case qp.number != uint32(e.qpn):
	case queue == cqeSendQueue:
		slot, pending = qp.sends.Find(tag)
	default:
		slot, pending = qp.recvs.Find(tag)
	}
	if pending && vendor == 0 { // it is sound, and has met an address handle in the making
		q.context.senders.await()
		return 0, nil
	}
	q.consume(1)
	if !pending { // it has outlived a reset, or its queue pair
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
