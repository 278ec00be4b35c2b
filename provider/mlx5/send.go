package mlx5

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A sendRing is a power of two of blocks. The ledger keeps it from overflowing,
// since it has room for the queue's depth in the largest requests.
//
// A WQE that passes the end goes on at the start. It is first written in one piece, into
// spare memory behind the ring, so that neither the encoder nor BlueFlame's copy has to wrap.
type sendRing struct {
	// controls has the opcode of each operation and the queue pair's number, in their places in a control segment.
	controls [len(opcodes)]uint64
	end      uintptr // the address behind the ring
	start    unsafe.Pointer
	counter  *abi.BE32 // in the doorbell record
	register register
	head     uint32 // blocks written
	mask     uint32
	// flags is the table for the next request: an offset into controlFlags.
	flags uintptr
}

func (r *sendRing) setNumber(qpn uint32) {
	for op, opcode := range opcodes {
		r.controls[op] = uint64(opcode)<<32 | uint64(qpn)<<8
	}
}

func (r *sendRing) wqe(block uint32) *sendWQE {
	return (*sendWQE)(unsafe.Add(r.start, uintptr(block&r.mask)*blockSize))
}

func (r *sendRing) bytes() []byte { return unsafe.Slice((*byte)(r.start), (r.mask+1)*blockSize) }

// overhang returns the part of a WQE of so many blocks that lies behind the ring, and the place in the ring that it stands for.
func (r *sendRing) overhang(first, blocks uint32) (behind, inside []byte) {
	size := max(int(first&r.mask+blocks)-int(r.mask+1), 0) * blockSize
	all := unsafe.Slice((*byte)(r.start), len(r.bytes())+size)
	return all[len(all)-size:], all[:size]
}

// stopAt ends a post at r, which follows seq others, and was to go on until there were end.
func (q *QP) stopAt(r *work.Send, seq, end uint32) (int, error) {
	written := seq - q.sends.Posted
	if written > 0 {
		q.sends.Commit(provider.Previous(r), seq)
		ringSend(&q.sendRing, q.sendRing.findLast(), written == 1)
	}
	if r.Op == work.OpBind && r.Remote.Len > maxWindow {
		return int(written), fault.ExceededAs(fault.ErrUnsupported, "Len", r.Remote.Len, uint64(maxWindow),
			"a window on mlx5 spans at most 2 GiB, not %d bytes; bind several", r.Remote.Len)
	}
	return provider.PostStopped(q, r, written, end-seq)
}

// findLast returns the last of the WQEs that the doorbell record does not count yet.
func (r *sendRing) findLast() (last *sendWQE) {
	for block := r.counter.Host(); uint16(block) != uint16(r.head); block += last.blocks() {
		last = r.wqe(block)
	}
	return last
}

// PostMarker posts a no-op for the device to flush.
func (q *QP) PostMarker() error {
	if q.direct {
		return errDirect
	}
	ring := &q.sendRing
	wqe := ring.wqe(ring.head)
	q.sends.AdmitMarker(ring.head)
	wqe.control = segment{firstWord(ring.head, ring.controls[opNop], sendSegments*segmentSize), controlSignaled}
	ring.head++
	ringSend(ring, wqe, true)
	return nil
}
