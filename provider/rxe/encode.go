package rxe

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// PostSend writes requests into the ring up to the first that is refused, and rings the doorbell once.
//
// It tests the conditions of SendRules.Check as it goes, which spares a pass of their own. A refused
// request may leave a part of its WQE in a free slot, which the kernel does not read.
//
// Every request takes its loop, which therefore has few variables and no call but for a long copy: more would cost it its registers.
func (q *QP) PostSend(reqs []work.Send) (_ int, err error) {
	ledger, r, count := &q.sends, unsafe.SliceData(reqs), len(reqs)
	if !ledger.Roomy(count) {
		if fit, err := ledger.Fit(reqs[:count:count]); fit == 0 || err != nil {
			return provider.PostFitting(q, reqs[:count:count], fit, err)
		}
	}
	seq, cost := ledger.Posted, uint64(count)*packetCostBytes
	end := seq + uint32(count)
	for ; ; r = provider.Next(r) {
		op, flags := r.Op, r.Flags
		if flags > provider.KnownFlags || op > work.OpAtomicWrite {
			goto stop
		}
		wqe := q.beginSend(seq)
		*(*head)(unsafe.Pointer(&wqe.WR.Opcode)) = heads[uint8(op)<<4+uint8(flags)]

		var length uint64
		switch op {
		case work.OpSendInvalidate:
			*wqe.WR.InvalidateRKey() = r.Invalidate
			goto send
		case work.OpSendImm:
			wqe.WR.ImmData = abi.ToBE32(r.Imm)
			goto send
		case work.OpSend:
			goto send
		case work.OpWriteImm:
			wqe.WR.ImmData = abi.ToBE32(r.Imm)
			goto remote
		case work.OpWrite:
			goto remote
		case work.OpRead:
			goto fetch
		case work.OpFetchAdd, work.OpCompareSwap:
			if len(r.Local) != 1 || r.Local[0].Len != provider.WordSize || r.Remote.Addr%provider.WordSize != 0 {
				goto stop
			}
			setAtomic(wqe, r)
			goto fetch
		case work.OpAtomicWrite:
			if len(r.Inline) != provider.WordSize || len(r.Local) != 0 || r.Remote.Addr%provider.WordSize != 0 {
				goto stop
			}
			setRemote(wqe, &r.Remote)
			wqe.WR.SendFlags |= abi.SendInline
			*(*[provider.WordSize]byte)(payloadOf(wqe)), length = [provider.WordSize]byte(r.Inline), provider.WordSize
			goto bound
		}

		// What is left has no data. A bind must pass every check before it is recorded.
		if len(r.Local)|len(r.Inline) != 0 || ledger.Bounds[op] == 0 {
			goto stop
		}
		switch op {
		case work.OpInvalidate:
			*wqe.WR.InvalidateRKey() = r.Invalidate
		case work.OpFlush:
			length = r.Remote.Len
			setFlush(wqe, r)
		default:
			windows := ledger.Windows
			if r.Remote.Len == 0 || !windows.Lock.TryLock() {
				goto stop
			}
			window := windows.Find(r)
			if window == nil {
				windows.Lock.Unlock()
				goto stop
			}
			setBind(wqe, r, window.Key)
			window.Bind(q.userHandle, r)
			windows.Lock.Unlock()
		}
		goto bound

	send:
		if r.Remote.Len != 0 {
			goto stop
		}
		if ledger.Service.Addressed {
			route := ledger.Routes.Find(r.Dest)
			if route == nil {
				goto stop
			}
			setRoute(wqe.WR.UD(), route, r.Dest)
		}
		goto data

	fetch:
		if len(r.Inline) != 0 {
			goto stop
		}
		q.noteFetch()
		if op != work.OpRead {
			goto data
		}

	remote:
		setRemote(wqe, &r.Remote)

	data:
		length = uint64(len(r.Inline))
		switch {
		case length != 0:
			if length > uint64(ledger.MaxInline) || len(r.Local) != 0 {
				goto stop
			}
			wqe.WR.SendFlags |= abi.SendInline
			provider.Copier()(payloadOf(wqe), unsafe.Pointer(unsafe.SliceData(r.Inline)), uintptr(length))
		case len(r.Local) == 1 && r.Local[0].Len != 0:
			wqe.DMA.NumSGE, length = 1, uint64(r.Local[0].Len)
			putSGE(payloadOf(wqe), unsafe.SliceData(r.Local))
		case uint(len(r.Local)) > uint(ledger.MaxSGE):
			goto stop
		case len(r.Local) != 0:
			wqe.DMA.NumSGE, length = putList(payloadOf(wqe), r.Local)
		}

	bound:
		if length >= ledger.Bounds[op] || length > r.Remote.Len && op > work.OpSendImm && op != work.OpSendInvalidate {
			goto stop
		}
		wqe.DMA.Length, wqe.DMA.Resid = uint32(length), uint32(length)
		record, next := ledger.Record(seq), seq+1
		record.Seq, record.Len, record.Op = next, uint32(length), op
		record.ID = r.ID
		seq, cost = next, cost+length
		if seq == end {
			break
		}
	}
	count = int(end - ledger.Posted)
	ledger.Commit(r, end)
	q.sendRing.produce(q.firstIndex + end)
	err = q.doorbell.Fire(cost <= briefBatchBytes)
	if err != nil {
		return count, doorbellFailed(err)
	}
	return count, nil

stop:
	return q.stopAt(r, seq, end)
}
