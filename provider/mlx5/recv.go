package mlx5

import (
	"math/bits"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A recvRing is a power of two of WQEs, each a power of two of segments.
type recvRing struct {
	start  unsafe.Pointer
	stride uintptr
	mask   uint32
}

func (r *recvRing) at(index uint32) unsafe.Pointer {
	return unsafe.Add(r.start, uintptr(index&r.mask)*r.stride)
}

// endOfList follows a receive's list, unless that fills its WQE.
func endOfList() segment { return segment{high: endOfListKey << 40} }

// PostRecv writes requests into the ring up to the first that is refused. The
// device reads the record when a message arrives, so there is no doorbell.
//
// Like PostSend, it tests the rules as it goes.
func (q *QP) PostRecv(reqs []work.Recv) (int, error) {
	ledger, ring := &q.recvs, &q.recvRing
	seq := ledger.Posted
	end := seq + ledger.Fit(len(reqs))
	if seq == end {
		return 0, ledger.RefusalOfFirst(reqs[:len(reqs):len(reqs)])
	}
	r := unsafe.SliceData(reqs)
posting:
	for ; ; r = provider.Next(r) {
		wqe, size, length := unsafe.Add(ring.start, uintptr(seq&ring.mask)*ring.stride), uintptr(0), uint64(0)
		switch {
		case len(r.Local) == 1 && int32(r.Local[0].Len) > 0:
			size, length = segmentSize, uint64(r.Local[0].Len)
			(*dataSegment)(wqe).set(&r.Local[0])
		case uint(len(r.Local)-1) < uint(ledger.MaxSGE):
			size, length = lister()(wqe, 0, r.Local)
			if length > lengthMask {
				if length > provider.MaxMessage {
					break posting
				}
				trimLength(wqe, size)
			}
		case len(r.Local) != 0:
			break posting
		}
		if uint32(length) < ledger.MinLen {
			break
		}
		if size != ring.stride {
			*(*segment)(unsafe.Add(wqe, size)) = endOfList()
		}
		*ledger.ID(seq) = r.ID
		seq++
		if seq == end {
			if uint(seq-ledger.Posted) != uint(len(reqs)) {
				r = provider.Next(r)
				break
			}
			q.publishRecvs(seq)
			return len(reqs), nil
		}
	}
	return q.stopRecvs(r, seq)
}

func (q *QP) publishRecvs(seq uint32) {
	memorder.StoreRelease(&q.recvs.Posted, seq)
	releaseToDevice(&q.record[recordRecv], abi.BE32(bits.ReverseBytes32(seq&counterMask)))
}

// stopRecvs ends a post at r, which is refused, with seq requests in the ledger.
func (q *QP) stopRecvs(r *work.Recv, seq uint32) (int, error) {
	posted := int(seq - q.recvs.Posted)
	q.publishRecvs(seq)
	return posted, q.recvs.Refusal(r)
}
