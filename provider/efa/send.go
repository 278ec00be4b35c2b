package efa

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// A sendRing is a power of two of WQEs in the device's own memory, which is write-combining. Each word
// there must be written once and never read, so WQEs are built in ordinary memory, and copied.
type sendRing struct {
	doorbell doorbell
	start    unsafe.Pointer
	// staged has room for as many WQEs as one doorbell may cover, and ends with last.
	staged, last *sendWQE
	head         uint32 // WQEs copied
	mask         uint32
	// lapBit is the bit of a count that changes with each lap.
	lapBit uint32
}

// PostSend writes requests into the ring up to the first that is refused. It rings the doorbell
// once, or as often as the device's limit on a batch demands.
//
// It tests the conditions of SendRules.Check as it goes, which spares a pass of their own.
func (q *QP) PostSend(reqs []work.Send) (int, error) {
	ledger, count := &q.sends, len(reqs)
	if !ledger.Roomy(count) {
		if fit, err := ledger.Fit(reqs[:count:count]); fit == 0 || err != nil {
			return provider.PostFitting(q, reqs[:count:count], fit, err)
		}
	}
	r, first := unsafe.SliceData(reqs), ledger.Posted
	for end := first + uint32(count); ; {
		seq, refused := q.stage(r, end)
		if seq != ledger.Posted {
			ledger.Publish(seq)
			ringSend(&q.sendRing, seq-q.firstSeq)
			if bell := &q.sendRing.doorbell; bell.stored != nil {
				bell.stored(bell.register)
			}
		}
		if seq == end {
			return count, nil
		}
		r = &reqs[seq-first]
		if refused {
			return provider.PostStopped(q, r, seq-first, end-seq)
		}
	}
}

// stage builds and records the requests from r on, until there are end in the ledger, a batch is full, or one is
// refused. It returns how many are in the ledger then. Every request takes its loop, which therefore makes no call.
func (q *QP) stage(r *work.Send, end uint32) (seq uint32, refused bool) {
	ledger := &q.sends
	seq = ledger.Posted
	for wqe := q.sendRing.staged; ; wqe, r = provider.Next(wqe), provider.Next(r) {
		op, route := r.Op, ledger.Routes.Find(r.Dest)
		_, peer, qkey := token.Dest(r.Dest).Fields()
		if r.Flags&^(work.Solicited|work.Persistent) != 0 || op > work.OpRead || route == nil || peer > maxNumber {
			return seq, true
		}
		header := headers[op] | uint64(peer)<<headerPeerShift
		wqe.immediate, wqe.ah, wqe.qkey = 0, uint32(*(*uint16)(unsafe.Pointer(route))), uint64(qkey)
		if header&headerImmediate != 0 {
			wqe.immediate = r.Imm
		}

		length := uint64(len(r.Inline))
		switch {
		case op > work.OpSendImm:
			if length != 0 || len(r.Local) != 1 || uint64(r.Local[0].Len) > r.Remote.Len {
				return seq, true
			}
			length = uint64(r.Local[0].Len)
			wqe.data[0] = element{uint32(length), r.Remote.Key, r.Remote.Addr}
			wqe.data[1].set(&r.Local[0])
		case r.Remote.Len != 0:
			return seq, true
		case length != 0:
			if length > uint64(q.maxInline) || len(r.Local) != 0 {
				return seq, true
			}
			wqe.data = [sendSGEs]element{}
			provider.Copier()(unsafe.Pointer(&wqe.data), unsafe.Pointer(unsafe.SliceData(r.Inline)), uintptr(length))
			header |= headerInline | length<<headerCountShift
		case uint(len(r.Local)) > uint(q.maxSendSGE):
			return seq, true
		default:
			wqe.data = [sendSGEs]element{}
			if len(r.Local) > 0 && r.Local[0].Len != 0 {
				wqe.data[0].set(&r.Local[0])
				header, length = header+headerOneElement, uint64(r.Local[0].Len)
			}
			if len(r.Local) > 1 && r.Local[1].Len != 0 {
				wqe.data[header>>headerCountShift&1].set(&r.Local[1])
				header, length = header+headerOneElement, length+uint64(r.Local[1].Len)
			}
		}
		if length >= ledger.Bounds[op] {
			return seq, true
		}

		tag := ledger.Tag(seq)
		ledger.Record(tag, r, uint32(length))
		if (seq-q.firstSeq)&q.sendRing.lapBit != 0 {
			header |= 1 << headerPhaseBit
		}
		wqe.header = header | uint64(tag)
		seq++
		if seq == end || wqe == q.sendRing.last {
			return seq, false
		}
	}
}

// PostMarker is never needed, since every request has a completion.
func (*QP) PostMarker() error { return fault.Unsupported("EFA has no unsignalled requests") }
