package rxe

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// PostRecv writes requests into the ring up to the first that is refused. The
// kernel looks there when a message arrives, so there is no doorbell.
//
// Like PostSend, it tests the rules as it goes.
func (q *QP) PostRecv(reqs []work.Recv) (int, error) {
	ledger, ring := &q.recvs, &q.recvRing
	seq := ledger.Posted
	end := seq + ledger.Fit(len(reqs))
	if seq == end {
		return q.stopRecvs(reqs[:len(reqs):len(reqs)], seq)
	}
	for r := unsafe.SliceData(reqs); ; r = provider.Next(r) {
		wqe, count, length := (*abi.RxeRecvWQE)(ring.slot(q.firstRecvIndex+seq)), uint32(0), uint64(0)
		if len(r.Local) == 1 && r.Local[0].Len != 0 {
			count, length = 1, uint64(r.Local[0].Len)
			putSGE(unsafe.Add(unsafe.Pointer(wqe), recvWQESize), &r.Local[0])
		} else if len(r.Local) != 0 {
			if uint(len(r.Local)) > uint(ledger.MaxSGE) {
				break
			}
			count, length = putList(unsafe.Add(unsafe.Pointer(wqe), recvWQESize), r.Local)
		}
		if length > provider.MaxMessage || uint32(length) < ledger.MinLen {
			break
		}
		setRecv(wqe, q.recvTag, count, length)
		*ledger.ID(seq) = r.ID
		seq++
		if seq == end {
			if uint(seq-ledger.Posted) != uint(len(reqs)) {
				break
			}
			memorder.StoreRelease(&ledger.Posted, seq)
			ring.produce(q.firstRecvIndex + seq)
			return len(reqs), nil
		}
	}
	return q.stopRecvs(reqs[:len(reqs):len(reqs)], seq)
}

// stopRecvs ends a post that is empty or has met a refused request, with seq requests in the ledger.
func (q *QP) stopRecvs(reqs []work.Recv, seq uint32) (int, error) {
	posted := int(seq - q.recvs.Posted)
	q.recvs.Publish(seq)
	q.recvRing.produce(q.firstRecvIndex + seq)
	if posted == len(reqs) {
		return posted, nil
	}
	return posted, q.recvs.Refusal(&reqs[posted])
}
