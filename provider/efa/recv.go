package efa

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A recvRing is a power of two of descriptors. The device takes them in order, and the ledger
// keeps the ring from overflowing, since that has room for the queue's depth in the longest lists.
type recvRing struct {
	doorbell doorbell
	start    unsafe.Pointer
	head     uint32 // descriptors written
	mask     uint32
}

func (r *recvRing) at(index uint32) *descriptor {
	return (*descriptor)(unsafe.Add(r.start, uintptr(index&r.mask)*descriptorSize))
}

// PostRecv writes requests into the ring up to the first that is refused, and rings the doorbell once.
//
// Like PostSend, it tests the rules as it goes. A refused request may leave descriptors behind the head.
func (q *QP) PostRecv(reqs []work.Recv) (int, error) {
	ledger, ring := &q.recvs, &q.recvRing
	seq := ledger.Posted
	for r, end := unsafe.SliceData(reqs), seq+ledger.Fit(len(reqs)); seq != end; r = provider.Next(r) {
		if uint(len(r.Local)) > uint(ledger.MaxSGE) {
			break
		}
		tag, head, flags, length := ledger.Tag(seq), ring.head, uint32(descriptorFirst), uint64(0)
		for i := range r.Local {
			if sge := &r.Local[i]; sge.Len != 0 {
				*ring.at(head) = descriptor{sge.Addr, uint16(tag), uint16(min(sge.Len, maxDescriptorLength)), sge.Key&keyMask | flags}
				head, flags, length = head+1, 0, length+uint64(sge.Len)
			}
		}
		if length > provider.MaxMessage || uint32(length) < ledger.MinLen {
			break
		}
		if length == 0 {
			*ring.at(head) = descriptor{tag: uint16(tag), key: descriptorFirst}
			head++
		}
		ring.at(head - 1).key |= descriptorLast
		ledger.Record(tag, r.ID)
		ring.head, seq = head, seq+1
		if seq == end {
			break
		}
	}
	posted := int(seq - ledger.Posted)
	if posted > 0 {
		ledger.Publish(seq)
		ring.doorbell.ring(ring.head & maxNumber)
	}
	if uint(posted) < uint(len(reqs)) {
		return posted, ledger.Refusal(&reqs[posted])
	}
	return posted, nil
}
