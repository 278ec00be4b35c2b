package mlx5

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// Poll moves completions from the ring to dst. It finds out first how many have
// arrived, so that one barrier and one update of the record serve them all.
func (q *CQ) Poll(dst []work.Completion) (int, error) {
	for n := 0; ; q.seek(q.consumer) {
		end := q.arrived(len(dst) - n)
		if end == q.offset {
			return n, nil
		}
		acquireFromDevice()
		memorder.Polled()

		for {
			e, qp := q.ring.entry(q.offset), q.recent
			if uint64(e.userIndex)<<32|uint64(e.qpn>>8) != qp.identity.Load() {
				qp = q.find(e)
			}
			var taken int
			c := (*work.Completion)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(dst)), uintptr(n)*unsafe.Sizeof(dst[0])))
			switch {
			case e.last&kindBits == kindSent:
				taken = q.takeSends(e, c, qp, end)
			case qp.srq == nil:
				taken = q.takeRecvs(e, c, qp, end)
			default:
				taken = q.takeShared(e, c, qp, end)
			}
			if taken == 0 {
				var err error
				if taken, err = q.takeOther(c); err != nil {
					q.report()
					return n, err
				}
			}
			n += taken
			if q.offset == end {
				break
			}
		}
		q.report()
		if end != q.ring.size && !q.rescan {
			return n, nil
		}
	}
}

// find returns the queue pair that e is for, or else noQP.
func (q *CQ) find(e *cqe) *QP {
	qp := q.qps.Get(uint(bits.ReverseBytes32(uint32(e.userIndex))) & numberMask)
	if qp == nil || uint32(e.qpn>>8) != uint32(qp.identity.Load()) {
		return noQP
	}
	q.recent = qp
	return qp
}

// takeSends takes entries from e on, which is the next, into the completions from c on, for as long as they are successes
// of qp's send queue and lie before offset end. It returns how many it took. Like PostSend's, its loop makes no call.
func (q *CQ) takeSends(e *cqe, c *work.Completion, qp *QP, end uintptr) (taken int) {
	ledger, offset, user := &qp.sends, q.offset, e.userIndex
	posted, retired := atomic.LoadUint32(&ledger.Posted), ledger.Retired
	for {
		record := ledger.Record(bits.ReverseBytes32(uint32(e.last)) >> 16)
		if posted-record.Seq >= posted-retired || record.Op == provider.OpMarker {
			break
		}
		retired = record.Seq
		*c = work.Completion{}
		c.ID, c.Len = record.ID, record.Len
		c.Op, c.QPN = record.Op, qp.number
		if q.timestamps {
			c.Timestamp = bits.ReverseBytes64(uint64(e.timestamp))
		}
		taken, offset = taken+1, offset+q.ring.stride
		if offset == end {
			break
		}
		e, c = (*cqe)(unsafe.Add(unsafe.Pointer(e), q.ring.stride)), provider.Next(c)
		if e.userIndex != user || e.last&kindBits != kindSent {
			break
		}
	}
	memorder.StoreRelease(&ledger.Retired, retired)
	q.consumer, q.offset = q.consumer+uint32(taken), offset
	return taken
}

// takeRecvs is takeSends for qp's own receive queue.
func (q *CQ) takeRecvs(e *cqe, c *work.Completion, qp *QP, end uintptr) int {
	ledger, offset, user := &qp.recvs, q.offset, e.userIndex
	posted, retired := atomic.LoadUint32(&ledger.Posted), ledger.Retired
	for retired != posted && e.userIndex == user && e.isReceived() {
		q.describer()(e, c, qp)
		c.ID = *ledger.ID(retired)
		retired, offset = retired+1, offset+q.ring.stride
		if offset == end {
			break
		}
		e, c = (*cqe)(unsafe.Add(unsafe.Pointer(e), q.ring.stride)), provider.Next(c)
	}
	taken := retired - ledger.Retired
	memorder.StoreRelease(&ledger.Retired, retired)
	q.consumer, q.offset = q.consumer+taken, offset
	return int(taken)
}

// takeShared is takeSends for qp's receives from its SRQ.
func (q *CQ) takeShared(e *cqe, c *work.Completion, qp *QP, end uintptr) (taken int) {
	srq := qp.srq
	srq.retireLock.Lock()
	offset, user := q.offset, e.userIndex
	for e.userIndex == user && e.isReceived() {
		number := e.counter()
		slot := srq.ledger.Find(number)
		if slot == nil {
			break
		}
		q.describer()(e, c, qp)
		c.ID = slot.ID
		srq.link(number)
		srq.ledger.Retire(slot)
		taken, offset = taken+1, offset+q.ring.stride
		if offset == end {
			break
		}
		e, c = (*cqe)(unsafe.Add(unsafe.Pointer(e), q.ring.stride)), provider.Next(c)
	}
	srq.retireLock.Unlock()
	q.consumer, q.offset = q.consumer+uint32(taken), offset
	return taken
}

// describer returns the function that fills in all of a receive's completion but its ID.
// Like provider.Copier's, that is inlined if it is called at once.
func (q *CQ) describer() func(e *cqe, c *work.Completion, qp *QP) {
	return func(e *cqe, c *work.Completion, qp *QP) {
		*c = work.Completion{}
		c.Op, c.QPN, c.Len = work.OpRecv, qp.number, bits.ReverseBytes32(uint32(e.length))
		if kind := uint32(e.last >> 28); kind != kindRecv {
			e.describeImmediate(kind, c)
		}
		if qp.datagram {
			e.describeSource(qp.infiniBand, c)
		}
		if q.timestamps {
			c.Timestamp = bits.ReverseBytes64(uint64(e.timestamp))
		}
	}
}

// takeOther takes the next entry if it is a failure or a marker, and otherwise finds what is corrupt
// about it. It returns 1 if the program is to see c, and 0 if not.
func (q *CQ) takeOther(c *work.Completion) (reported int, err error) {
	e := q.ring.entry(q.offset)
	qp := q.find(e)
	if qp == noQP {
		return 0, provider.Corrupt("a completion matches no queue pair", uint64(e.qpn.Host()&numberMask))
	}
	*c = work.Completion{QPN: qp.number, Op: work.OpRecv}
	e.describeError(c)
	switch kind, record := e.kind(), qp.sends.Record(e.counter()); {
	case (kind == kindSendError || kind == kindSent && record.Op == provider.OpMarker) && qp.sends.IsPending(record):
		c.ID, c.Op = record.ID, record.Op
		qp.sends.Retire(record)
	case kind > kindRecvInvalidate && kind != kindSendError && kind != kindRecvError:
		return 0, provider.Corrupt("a completion is of an unknown kind", uint64(kind))
	case kind == kindRecvError && qp.recvs.AnyPending():
		c.ID = qp.recvs.Retire()
	case kind != kindRecvError || qp.srq == nil:
		return 0, unmatched(e)
	case c.Status == work.StatusRemoteAborted && c.Vendor == vendorPageFault && qp.srq.repost(e.counter()):
		c.Op = provider.OpMarker
	case !qp.srq.retire(e.counter(), c):
		return 0, unmatched(e)
	}
	q.consumer, q.offset = q.consumer+1, q.offset+q.ring.stride
	if c.Op == provider.OpMarker {
		q.rescan = true
		return 0, nil
	}
	q.failed(*c)
	return 1, nil
}

func unmatched(e *cqe) error {
	return provider.Corrupt("a completion matches no request", uint64(e.counter()))
}
