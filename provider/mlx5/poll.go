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
	e := q.ring.at(q.consumer)
	count := q.ring.arrived(e, q.consumer, len(dst))
	if count == 0 {
		return 0, nil
	}
	acquireFromDevice()
	memorder.Polled()
	n := count - q.take(e, unsafe.SliceData(dst), count)
	consumer := q.consumer + uint32(n)
	q.consume(consumer)
	if n != count || consumer&q.ring.mask == 0 {
		return q.pollOn(dst[:len(dst):len(dst)], n)
	}
	return n, nil
}

// pollOn goes on with a poll that has n completions, and has met the end of the ring or an entry for takeOther.
// It returns only once the ring is empty or dst is full.
func (q *CQ) pollOn(dst []work.Completion, n int) (int, error) {
	for {
		count := q.ring.arrived(q.ring.at(q.consumer), q.consumer, len(dst)-n)
		if count == 0 {
			return n, nil
		}
		acquireFromDevice()
		memorder.Polled()
		for count > 0 {
			taken := count - q.take(q.ring.at(q.consumer), &dst[n], count)
			q.consume(q.consumer + uint32(taken))
			n, count = n+taken, count-taken
			if count == 0 {
				break
			}
			reported, err := q.takeOther(&dst[n])
			if err != nil {
				return n, err
			}
			n, count = n+reported, count-1
		}
	}
}

// take moves the entries from e on into the completions from c on, for as long as they are successes of
// pending requests. So many are left, at least 1, and it returns how many are left afterwards.
//
// It takes them in runs, each of one queue. Its loops make no call, unless they must wait for an SRQ's lock.
func (q *CQ) take(e *cqe, c *work.Completion, left int) int {
	for {
		user := e.userIndex
		if e.last&kindBits == kindSent {
			qp := q.sender
			if e.identity() != qp.identity.Load() {
				qp = q.finder()(e)
				q.sender = qp
			}
			ledger := &qp.sends
			posted, retired := atomic.LoadUint32(&ledger.Posted), ledger.Retired
			for {
				record := ledger.Record(bits.ReverseBytes32(uint32(e.last)) >> 16)
				if posted-record.Seq >= posted-retired || record.Op == provider.OpMarker {
					memorder.StoreRelease(&ledger.Retired, retired)
					return left
				}
				retired = record.Seq
				*c = work.Completion{}
				c.ID, c.Len = record.ID, record.Len
				c.Op, c.QPN = record.Op, qp.number
				if q.timestamps {
					c.Timestamp = bits.ReverseBytes64(uint64(e.timestamp))
				}
				left--
				if left == 0 {
					memorder.StoreRelease(&ledger.Retired, retired)
					return 0
				}
				e, c = (*cqe)(unsafe.Add(unsafe.Pointer(e), q.ring.stride)), provider.Next(c)
				if e.userIndex != user || e.last&kindBits != kindSent {
					break
				}
			}
			memorder.StoreRelease(&ledger.Retired, retired)
			continue
		}

		qp, before := q.receiver, left
		if e.identity() != qp.identity.Load() {
			qp = q.finder()(e)
			q.receiver = qp
		}
		if srq := qp.srq; srq == nil {
			ledger := &qp.recvs
			posted, retired := atomic.LoadUint32(&ledger.Posted), ledger.Retired
			for retired != posted {
				kind := uint32(e.last >> 28)
				if kind-kindRecvWrite > kindRecvInvalidate-kindRecvWrite {
					break
				}
				q.describer()(e, kind, c, qp)
				c.ID = *ledger.ID(retired)
				retired, left = retired+1, left-1
				if left == 0 {
					break
				}
				e, c = (*cqe)(unsafe.Add(unsafe.Pointer(e), q.ring.stride)), provider.Next(c)
				if e.userIndex != user {
					break
				}
			}
			memorder.StoreRelease(&ledger.Retired, retired)
		} else {
			if !srq.retireLock.TryLock() {
				srq.retireLock.Lock()
			}
			for {
				kind, number := uint32(e.last>>28), bits.ReverseBytes32(uint32(e.last))>>16
				if kind-kindRecvWrite > kindRecvInvalidate-kindRecvWrite {
					break
				}
				slot := srq.ledger.Find(number)
				if slot == nil {
					break
				}
				q.describer()(e, kind, c, qp)
				c.ID = slot.ID
				srq.link(number)
				srq.ledger.Retire(slot)
				left--
				if left == 0 {
					break
				}
				e, c = (*cqe)(unsafe.Add(unsafe.Pointer(e), q.ring.stride)), provider.Next(c)
				if e.userIndex != user {
					break
				}
			}
			srq.retireLock.Unlock()
		}
		if left == 0 || left == before {
			return left
		}
	}
}

// finder returns the function that returns the queue pair that e is for, or else noQP.
// Like provider.Copier's, that is inlined if it is called at once.
func (q *CQ) finder() func(e *cqe) *QP {
	return func(e *cqe) *QP {
		qp := q.qps.Get(uint(bits.ReverseBytes32(uint32(e.userIndex))) & numberMask)
		if qp == nil || uint32(e.qpn>>8) != uint32(qp.identity.Load()) {
			return noQP
		}
		return qp
	}
}

// describer returns the function that fills in all of a receive's completion but its ID. It is inlined as finder's is.
func (q *CQ) describer() func(e *cqe, kind uint32, c *work.Completion, qp *QP) {
	return func(e *cqe, kind uint32, c *work.Completion, qp *QP) {
		*c = work.Completion{}
		c.Op, c.QPN, c.Len = work.OpRecv, qp.number, bits.ReverseBytes32(uint32(e.length))
		if kind != kindRecv {
			if kind == kindRecvInvalidate {
				c.Invalidated = bits.ReverseBytes32(uint32(e.immediate))
			} else {
				c.Imm, c.HasImm = bits.ReverseBytes32(uint32(e.immediate)), true
				if kind == kindRecvWrite {
					c.Op = work.OpRecvWrite
				}
			}
		}
		if qp.datagram {
			e.describeSource(qp, c)
		}
		if q.timestamps {
			c.Timestamp = bits.ReverseBytes64(uint64(e.timestamp))
		}
	}
}

// takeOther takes the next entry if it is a failure or a marker, and otherwise finds what is corrupt
// about it. It returns 1 if the program is to see c, and 0 if not.
func (q *CQ) takeOther(c *work.Completion) (reported int, err error) {
	e := q.ring.at(q.consumer)
	qp := q.finder()(e)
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
	q.consume(q.consumer + 1)
	if c.Op == provider.OpMarker {
		return 0, nil
	}
	q.failed(*c)
	return 1, nil
}

func unmatched(e *cqe) error {
	return provider.Corrupt("a completion matches no request", uint64(e.counter()))
}
