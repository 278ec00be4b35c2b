package mlx5

import (
	"math/bits"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// An initiator is a DC initiator. Its WQEs are those of RC, with an address vector after the control segment.
// It has an encoder of its own, because allowing for that shift in QP.PostSend would cost every other transport a register.
// Both encoders spell out the data segments and the ledger's record. Shared as inlined functions, either costs a request up to 3 instructions.
type initiator struct{ *QP }

// PostSend does for a DC initiator what QP.PostSend does for the other transports.
func (in initiator) PostSend(reqs []work.Send) (int, error) {
	q, r, count := in.QP, unsafe.SliceData(reqs), len(reqs)
	if !q.sends.Roomy(count) {
		if fit, err := q.sends.Fit(reqs[:count:count]); fit == 0 || err != nil {
			return provider.PostFitting(in, reqs[:count:count], fit, err)
		}
	}
	ring, seq := &q.sendRing, q.sends.Posted
	end := seq + uint32(count)
	// Requests in a row mostly go to one host, whose route is then looked up once.
	route, routeID := q.sends.Routes.Find(r.Dest), token.Dest(r.Dest).Route()
	if route == nil {
		goto stop
	}
	for ; ; r = provider.Next(r) {
		op, flags := r.Op, uintptr(r.Flags)
		if flags > uintptr(provider.KnownFlags) || op > work.OpCompareSwap {
			goto stop
		}
		if token.Dest(r.Dest).Route() != routeID {
			route, routeID = q.sends.Routes.Find(r.Dest), token.Dest(r.Dest).Route()
			if route == nil {
				goto stop
			}
		}
		wqe := (*sendWQE)(unsafe.Add(ring.start, uintptr(ring.head&ring.mask)*blockSize))
		wqe.control.low = *(*abi.BE64)(unsafe.Add(unsafe.Pointer(&controlFlags), flags*unsafe.Sizeof(controlFlags[0])))
		wqe.setRoute(route, r.Dest)

		var (
			size   uintptr // of the WQE so far
			length uint64  // of its data
		)
		switch op {
		case work.OpWrite:
			goto remote
		case work.OpRead:
			if len(r.Inline) != 0 {
				goto stop
			}
			goto remote
		case work.OpSend:
			goto send
		case work.OpWriteImm:
			wqe.setImmediate(r.Imm)
			goto remote
		case work.OpSendImm:
			wqe.setImmediate(r.Imm)
			goto send
		case work.OpFetchAdd:
			wqe.afterVector().operands.set(r.Add, 0)
		default:
			wqe.afterVector().operands.set(r.Swap, r.Compare)
		}

		if malformedAtomic(r) {
			goto stop
		}
		wqe.afterVector().word.set(&r.Local[0])
		wqe.afterVector().setRemote(&r.Remote)
		size, length = vectorSegments*segmentSize+blockSize, provider.WordSize
		goto bound

	send:
		if r.Remote.Len != 0 {
			goto stop
		}
		size = (vectorSegments + sendSegments) * segmentSize
		goto data

	remote:
		wqe.afterVector().setRemote(&r.Remote)
		size = (vectorSegments + remoteSegments) * segmentSize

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
		if length > r.Remote.Len && op >= work.OpWrite {
			goto stop
		}

	bound:
		if length >= q.sends.Bounds[op] {
			goto stop
		}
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

// afterVector returns w as its later segments lie, which an address vector has pushed back.
func (w *sendWQE) afterVector() *sendWQE {
	return (*sendWQE)(unsafe.Add(unsafe.Pointer(w), vectorSegments*segmentSize))
}
