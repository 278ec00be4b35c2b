package rxe

import (
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// Poll moves completions from the ring to dst. It reads the kernel's index and
// publishes its own once, not once for each entry.
//
// Its loop takes the successes of all queue pairs' own queues, and makes no call.
func (q *CQ) Poll(dst []work.Completion) (int, error) {
	r := &q.ring
	index, end := r.index, atomic.LoadUint32(&r.header.ProducerIndex)
	if index == end || len(dst) == 0 {
		return 0, nil
	}
	if end > r.mask {
		return 0, provider.Corrupt("the producer index is out of range", uint64(end))
	}
	memorder.Polled()
	c, left := unsafe.SliceData(dst), min(int((end-index)&r.mask), len(dst))
	count := left
	for {
		wc, qp := (*abi.WC)(unsafe.Add(r.slots, uintptr(index)*r.stride)), q.recent
		if wc.WRID>>tagSharedShift != qp.tag.Load() {
			qp = q.context.qps.Get(uint(wc.WRID >> tagIndexShift))
			if qp == nil || wc.WRID&tagShared != 0 {
				break
			}
			q.recent = qp
		}
		if wc.Status != abi.WCStatusSuccess {
			break
		}
		if tag := wc.WRID; tag&tagRecv == 0 {
			record, posted := qp.sends.Record(uint32(tag)), atomic.LoadUint32(&qp.sends.Posted)
			if posted-record.Seq >= posted-qp.sends.Retired || qp.hasFetched.Load() && (qp.misanswered || qp.firstUnanswered(record.Seq) != nil) {
				break
			}
			*c = work.Completion{}
			c.ID, c.Len, c.Op, c.QPN = record.ID, record.Len, record.Op, wc.QPNum
			memorder.StoreRelease(&qp.sends.Retired, record.Seq)
		} else {
			seq, posted := qp.recvs.Retired, atomic.LoadUint32(&qp.recvs.Posted)
			if seq == posted {
				break
			}
			for {
				*c = work.Completion{}
				c.Op, c.Len, c.QPN, c.ID = work.OpRecv, wc.ByteLen, wc.QPNum, *qp.recvs.ID(seq)
				if wc.SrcQP|wc.WCFlags&(abi.WCWithImm|abi.WCWithInv) != 0 {
					describeRecv(wc, c)
				}
				seq++
				if left == 1 {
					break
				}
				next := (index + 1) & r.mask
				wc = (*abi.WC)(unsafe.Add(r.slots, uintptr(next)*r.stride))
				if seq == posted || wc.WRID != tag || wc.Status != abi.WCStatusSuccess {
					break
				}
				index, left, c = next, left-1, provider.Next(c)
			}
			memorder.StoreRelease(&qp.recvs.Retired, seq)
		}
		index, left = (index+1)&r.mask, left-1
		if left == 0 {
			r.consume(index)
			return count, nil
		}
		c = provider.Next(c)
	}
	r.index = index
	return q.pollOn(unsafe.Slice(c, len(dst)-count+left), count-left, end)
}

// pollOn goes on with takeOther, after n completions, into rest.
func (q *CQ) pollOn(rest []work.Completion, n int, end uint32) (_ int, err error) {
	for len(rest) > 0 && q.ring.index != end {
		if err = q.takeOther(&rest[0]); err != nil {
			break
		}
		if rest[0].Status == work.StatusSuccess || q.reportFailure(&rest[0]) {
			rest, n = rest[1:], n+1
		}
	}
	q.ring.consume(q.ring.index)
	return n, err
}

// takeOther retires the request of the next entry, which may have failed or be of an SRQ, or finds that it is corrupt.
func (q *CQ) takeOther(c *work.Completion) error {
	r := &q.ring
	wc := (*abi.WC)(r.slot(r.index))
	*c = work.Completion{QPN: wc.QPNum, Op: work.OpRecv, Status: work.Status(wc.Status)}
	var known, ahead bool
	switch qp, srq := q.context.qps.Get(uint(wc.WRID>>tagIndexShift)), q.context.srqs.Get(uint(wc.WRID>>tagIndexShift)); {
	case wc.WRID&tagShared != 0:
		known = srq != nil && srq.retire(uint32(wc.WRID), c)
	case qp == nil:
	case wc.WRID&tagRecv == 0:
		known, ahead = qp.completeSend(uint32(wc.WRID), c)
	case qp.recvs.AnyPending():
		known, c.ID = true, qp.recvs.Retire()
	}
	if !known {
		return provider.Corrupt("a completion matches no request", wc.WRID)
	}
	if c.Op == work.OpRecv && c.Status == work.StatusSuccess {
		c.Len = wc.ByteLen
		describeRecv(wc, c)
	}
	if !ahead {
		r.index = (r.index + 1) & r.mask
	}
	return nil
}

// reportFailure reports whether the program is to see c.
func (q *CQ) reportFailure(c *work.Completion) bool {
	if c.Op == provider.OpMarker {
		return false
	}
	q.failed(*c)
	return true
}

// completeSend retires the request in slot. If an unsignalled one before it is unanswered,
// that completes ahead of it, and the entry is for the next call.
func (q *QP) completeSend(slot uint32, c *work.Completion) (known, ahead bool) {
	record := q.sends.Record(slot)
	if !q.sends.IsPending(record) {
		return false, false
	}
	lastSuccess := record.Seq
	if c.Status != work.StatusSuccess {
		lastSuccess--
	}
	if q.misanswered {
		c.Status = work.StatusFlushed
	} else if unanswered := q.firstUnanswered(lastSuccess); unanswered != nil {
		record, ahead = unanswered, unanswered != record
		c.Status, q.misanswered = work.StatusBadResponse, true
	}
	c.ID, c.Op = record.ID, record.Op
	switch c.Status {
	case work.StatusSuccess:
		c.Len = record.Len
	case work.StatusFlushed:
		c.Status = q.trueStatus(record.Seq)
	}
	q.sends.Retire(record)
	return true, ahead
}

// trueStatus returns why the flushed request number seq failed. Linux 6.12
// reports a request that failed locally as flushed, like those around it, but
// leaves the real status in its WQE, which is ours until it is retired.
func (q *QP) trueStatus(seq uint32) work.Status {
	wqe := (*abi.RxeSendWQE)(q.sendRing.slot(q.firstIndex + seq - 1))
	if status := work.Status(memorder.LoadAcquire(&wqe.Status)); status != work.StatusSuccess {
		return status
	}
	return work.StatusFlushed
}

// describeRecv adds what a successful receive has beyond its length.
func describeRecv(wc *abi.WC, c *work.Completion) {
	if wc.SrcQP != 0 { // the kernel claims a header on every transport; only datagrams have a source
		c.SourceQPN, c.HasHeader = wc.SrcQP, true
	}
	if wc.WCFlags&abi.WCWithImm != 0 {
		c.Imm, c.HasImm = wc.ImmData.Host(), true
		if wc.Opcode == abi.WCRecvRDMAWithImm {
			c.Op = work.OpRecvWrite
		}
	} else if wc.WCFlags&abi.WCWithInv != 0 {
		c.Invalidated = uint32(wc.ImmData)
	}
}
