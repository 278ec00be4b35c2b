package efa

import (
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A recvRing is a power of two of descriptors. The device takes them in order, and the ledger
// keeps the ring from overflowing, since that has room for the queue's depth in the longest lists.
type recvRing struct {
	doorbell *uint32
	start    unsafe.Pointer
	head     uint32 // descriptors written
	mask     uint32
}

func (r *recvRing) at(index uint32) *descriptor {
	return (*descriptor)(unsafe.Add(r.start, uintptr(index&r.mask)*descriptorSize))
}

// set leaves out what lies beyond the longest message.
func (d *descriptor) set(sge *work.SGE, tag uint16, flags uint32) (length uint64) {
	length = uint64(sge.Len)
	d.address, d.tag, d.length, d.key = sge.Addr, tag, uint16(length), sge.Key&keyMask|flags
	if length > maxDescriptorLength {
		d.length = maxDescriptorLength
	}
	return length
}

// PostRecv writes requests into the ring up to the first that is refused, and rings the doorbell once.
//
// Like PostSend, it tests the rules as it goes. A refused request may leave descriptors behind the head.
func (q *QP) PostRecv(reqs []work.Recv) (int, error) {
	ledger, ring, count := &q.recvs, &q.recvRing, len(reqs)
	if uint(count-1) >= uint(ledger.Depth-ledger.Posted+atomic.LoadUint32(&ledger.Retired)) {
		return q.receiveFitting(reqs[:count:count])
	}
	r := unsafe.SliceData(reqs)
	for left := count; ; r = provider.Next(r) {
		if uint(len(r.Local)) > uint(ledger.MaxSGE) {
			return q.stopReceiving(r, count-left)
		}
		slot, tag := ledger.Claim()
		head, sge, length := ring.head, unsafe.SliceData(r.Local), uint64(0)
		last := ring.at(head)
		if len(r.Local) == 0 {
			*last = descriptor{tag: tag, key: descriptorFirst}
		} else {
			length = last.set(sge, tag, descriptorFirst)
		}
		for more := len(r.Local); more > 1; more-- {
			sge = (*work.SGE)(unsafe.Add(unsafe.Pointer(sge), unsafe.Sizeof(*sge)))
			switch {
			case length == 0: // the device gets no empty element
				length = last.set(sge, tag, descriptorFirst)
			case sge.Len != 0:
				head++
				last = ring.at(head)
				length += last.set(sge, 0, 0)
			}
		}
		if length > provider.MaxMessage || uint32(length) < ledger.MinLen {
			return q.stopReceiving(r, count-left)
		}
		last.key |= descriptorLast
		slot.Record(tag, r.ID)
		ring.head = head + 1
		left--
		if left == 0 {
			break
		}
	}
	ledger.Publish(ledger.Posted + uint32(count))
	releaseToDevice(ring.doorbell, ring.head&maxNumber)
	return count, nil
}

// receiveFitting is for a post that is empty, or is more than the queue can take.
func (q *QP) receiveFitting(reqs []work.Recv) (posted int, err error) {
	if fit := q.recvs.Fit(len(reqs)); fit > 0 {
		posted, err = q.PostRecv(reqs[:fit])
	}
	if err == nil {
		err = q.recvs.RefusalOfFirst(reqs[posted:])
	}
	return posted, err
}

// stopReceiving ends a post at r, which follows so many others.
func (q *QP) stopReceiving(r *work.Recv, posted int) (int, error) {
	if posted > 0 {
		q.recvs.Publish(q.recvs.Posted + uint32(posted))
		releaseToDevice(q.recvRing.doorbell, q.recvRing.head&maxNumber)
	}
	return posted, q.recvs.Refusal(r)
}
