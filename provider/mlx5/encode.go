package mlx5

import (
	"math/bits"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// PostSend writes requests into the ring up to the first that is refused, and rings the doorbell once.
//
// It tests the conditions of SendRules.Check as it goes, which spares a pass of their own. A refused request may
// leave a part of its WQE behind the head, where the ring has room and the device does not read.
//
// Every request takes its loop, which therefore has few variables and no call but for a long copy: more would cost it its registers.
func (q *QP) PostSend(reqs []work.Send) (int, error) {
	r, count := unsafe.SliceData(reqs), len(reqs)
	if !q.sends.Roomy(count) {
		if q.direct {
			return 0, errDirect
		}
		if fit, err := q.sends.Fit(reqs[:count:count]); fit == 0 || err != nil {
			return provider.PostFitting(q, reqs[:count:count], fit, err)
		}
	}
	ring, seq := &q.sendRing, q.sends.Posted
	end := seq + uint32(count)
	for ; ; r = provider.Next(r) {
		op, flags := r.Op, uintptr(r.Flags)
		if flags > uintptr(provider.KnownFlags) || op > work.OpBind {
			goto stop
		}
		wqe := (*sendWQE)(unsafe.Add(ring.start, uintptr(ring.head&ring.mask)*blockSize))
		wqe.control.low = *(*abi.BE64)(unsafe.Add(unsafe.Pointer(&controlFlags), (ring.flags+flags)*unsafe.Sizeof(controlFlags[0])))

		var (
			size   uintptr // of the WQE so far
			length uint64  // of its data
		)
		switch op {
		case work.OpSendInvalidate:
			wqe.setImmediate(r.Invalidate)
			goto send
		case work.OpSendImm:
			wqe.setImmediate(r.Imm)
			goto send
		case work.OpSend:
			goto send
		case work.OpWriteImm:
			wqe.setImmediate(r.Imm)
			goto remote
		case work.OpRead:
			if len(r.Inline) != 0 {
				goto stop
			}
			goto remote
		case work.OpWrite:
			goto remote
		case work.OpFetchAdd:
			wqe.operands.set(r.Add, 0)
			goto atomic
		case work.OpCompareSwap:
			wqe.operands.set(r.Swap, r.Compare)
			goto atomic
		case work.OpInvalidate, work.OpBind:
		}

		// A bind must pass every check before it is recorded.
		if len(r.Local)|len(r.Inline) != 0 || q.sends.Bounds[op] == 0 {
			goto stop
		}
		if op == work.OpInvalidate {
			(*invalidateWQE)(unsafe.Pointer(wqe)).put()
			wqe.setImmediate(r.Invalidate)
			size = invalidateSegments * segmentSize
		} else {
			windows := q.sends.Windows
			if r.Remote.Len-1 >= maxWindow {
				goto stop
			}
			if !windows.Lock.TryLock() {
				goto stop
			}
			window := windows.Find(r)
			if window == nil {
				windows.Lock.Unlock()
				goto stop
			}
			wqe.setImmediate(window.Key)
			window.Bind(q.userHandle, r)
			windows.Lock.Unlock()
			(*bindWQE)(unsafe.Pointer(wqe)).putter()(q.number, r)
			size = bindSegments * segmentSize
		}
		ring.flags = uintptr(afterWindowOp)
		goto record

	atomic:
		if malformedAtomic(r) {
			goto stop
		}
		wqe.word.set(&r.Local[0])
		wqe.setRemote(&r.Remote)
		size, length = blockSize, provider.WordSize
		goto bound

	send:
		if r.Remote.Len != 0 {
			goto stop
		}
		size = sendSegments * segmentSize
		if q.datagram {
			route := q.sends.Routes.Find(r.Dest)
			if route == nil {
				goto stop
			}
			wqe.setRoute(route, r.Dest)
			size = datagramSegments * segmentSize
		}
		goto data

	remote:
		wqe.setRemote(&r.Remote)
		size = remoteSegments * segmentSize

	data:
		length = uint64(len(r.Inline))
		switch {
		case length != 0:
			if length > uint64(q.sends.MaxInline) || len(r.Local) != 0 {
				goto stop
			}
			*(*uint32)(unsafe.Add(unsafe.Pointer(wqe), size)) = bits.ReverseBytes32(inlineMark | uint32(length))
			provider.Copier()(unsafe.Add(unsafe.Pointer(wqe), size+inlineHeaderSize), unsafe.Pointer(unsafe.SliceData(r.Inline)), uintptr(length))
			size = (size + uintptr(length) + (inlineHeaderSize + segmentSize - 1)) &^ (segmentSize - 1)
		case len(r.Local) == 1 && int32(r.Local[0].Len) > 0:
			length = uint64(r.Local[0].Len)
			(*dataSegment)(unsafe.Add(unsafe.Pointer(wqe), size)).set(&r.Local[0])
			size += segmentSize
		case uint(len(r.Local)-1) < uint(q.sends.MaxSGE):
			size, length = lister()(unsafe.Pointer(wqe), size, r.Local)
			if length > lengthMask {
				trimLength(unsafe.Pointer(wqe), size)
			}
		case len(r.Local) != 0:
			goto stop
		}
		if length > r.Remote.Len && op-work.OpWrite <= work.OpRead-work.OpWrite {
			goto stop
		}

	bound:
		if length >= q.sends.Bounds[op] {
			goto stop
		}
		ring.flags = 0

	record:
		seq++
		record := q.sends.Record(ring.head)
		record.Seq, record.Len, record.Op = seq, uint32(length), op
		record.ID = r.ID
		wqe.control.high = firstWord(ring.head, ring.controls[op], size)
		ring.head += uint32((size + blockSize - 1) / blockSize)
		if over := uintptr(unsafe.Add(unsafe.Pointer(wqe), size)); over > ring.end {
			for behind := ring.end; behind < over; behind += blockSize {
				*(*sendWQE)(unsafe.Add(ring.start, behind-ring.end)) = *(*sendWQE)(unsafe.Add(ring.start, behind-uintptr(ring.start)))
			}
		}
		if seq == end {
			posted := end - q.sends.Posted
			q.sends.Commit(r, end)
			ringSend(ring, wqe, posted == 1)
			return int(posted), nil
		}
	}
stop:
	return q.stopAt(r, seq, end)
}

// malformedAtomic reports whether a fetch-add or compare-swap lacks its one word of Local, or an aligned word at Remote.
func malformedAtomic(r *work.Send) bool {
	return len(r.Local) != 1 || r.Local[0].Len != provider.WordSize || len(r.Inline) != 0 ||
		r.Remote.Len < provider.WordSize || r.Remote.Addr%provider.WordSize != 0
}

// lister returns the function that writes those ranges of a list that are not empty into a WQE, from offset on. That returns
// the offset after them, and their bytes; see trimLength for many. The list must not be empty. Like provider.Copier's, it is inlined if it is called at once.
func lister() func(wqe unsafe.Pointer, offset uintptr, local []work.SGE) (uintptr, uint64) {
	return func(wqe unsafe.Pointer, offset uintptr, local []work.SGE) (_ uintptr, length uint64) {
		sge := unsafe.SliceData(local)
		for last := (*work.SGE)(unsafe.Add(unsafe.Pointer(sge), uintptr(len(local)-1)*unsafe.Sizeof(*sge))); ; sge = provider.Next(sge) {
			if sge.Len != 0 {
				data := (*dataSegment)(unsafe.Add(wqe, offset))
				data.length = bits.ReverseBytes32(sge.Len)
				length += uint64(sge.Len) // loaded again, which is cheaper than to keep it
				data.key = bits.ReverseBytes32(sge.Key)
				data.address = bits.ReverseBytes64(sge.Addr)
				offset += segmentSize
			}
			if sge == last {
				break
			}
		}
		return offset, length
	}
}

// trimLength is for a list of more than lengthMask bytes, which ends at offset. A range of
// 2 GiB has 0 for its length, and is alone in any list that is not refused.
func trimLength(wqe unsafe.Pointer, offset uintptr) {
	(*dataSegment)(unsafe.Add(wqe, offset-segmentSize)).length &= bits.ReverseBytes32(lengthMask)
}
