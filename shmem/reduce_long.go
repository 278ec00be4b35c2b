package shmem

import (
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A longReduction is one member's work in a long AllReduce or ReduceScatter. The member owns one share of the block, which no
// other member touches in any heap. It reads that share from all others, a piece at a time, and combines the operands where they land.
//
// The landing area has two banks, each with a piece for every other member, so the reads of one step overlap the arithmetic of the last.
type longReduction[T Number] struct {
	lane      *lane
	reduction Reduction
	src, dst  Block // this member's share, and where its result goes
	spread    bool  // whether the other members get the result too

	landing []byte
	piece   int // in bytes
}

const banks = 2

func (r longReduction[T]) run(ctx context.Context, c call) error {
	t := r.lane.team
	// The buffer comes first, so that a lack of locked memory fails the call on all members.
	buffer, piece, err := t.borrowLanding(r.src.size)
	if err != nil {
		return t.refuse(ctx, err)
	}
	_, err = t.agree(ctx, c, mesh.Pass{}, nil)
	if err != nil {
		buffer.Release()
		return err
	}
	r.landing, r.piece = buffer.Bytes, piece
	writes := r.lane.newBatch()
	err = r.reduce(ctx, writes)
	if err == nil {
		buffer.Release()
	} else {
		t.heap.strand(buffer)
	}
	writes.err = cmp.Or(err, writes.err)
	return writes.finish(ctx)
}

// borrowLanding returns a landing area for a share, and the size of its pieces. It makes do with smaller pieces if locked memory is short.
func (t *team) borrowLanding(share int) (buffer *bufpool.Buffer, piece int, err error) {
	const usualLanding, leastUsualPiece = 1 << 20, 4 << 10
	pieces := banks * max(t.size()-1, 1)
	piece = min(bufpool.AlignUp(max(share, 1)), max(usualLanding/pieces&^(blockAlignment-1), leastUsualPiece))
	for {
		buffer, err = t.heap.domain.Lend(pieces * piece)
		if !errors.Is(err, uverbs.ErrMemlock) || piece == blockAlignment {
			return buffer, piece, err
		}
		piece = bufpool.AlignUp(piece / 2)
	}
}

// strand keeps a buffer, in which reads may yet land, until the heap is closed.
func (h *heap) strand(buffer *bufpool.Buffer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stranded = append(h.stranded, buffer)
}

// reduce computes the result. If the others are to get it, reduce starts those writes in the given batch.
func (r longReduction[T]) reduce(ctx context.Context, writes *batch) error {
	t := r.lane.team
	reads := [banks]*batch{r.lane.newBatch(), r.lane.newBatch()}
	fetch := func(step int) {
		for member := range t.others {
			reads[step%banks].start(ctx, work.OpRead, member, r.pieceOf(r.src, step), r.operand(step, member))
		}
	}
	fetch(0)
	operands := make([][]T, t.size())
	for step := 0; r.pieceOf(r.src, step).size > 0; step++ {
		fetch(step + 1)
		if err := cmp.Or(reads[step%banks].wait(ctx), writes.err); err != nil {
			return cmp.Or(err, reads[(step+1)%banks].wait(ctx))
		}
		for member := range operands {
			b := r.operand(step, member)
			operands[member] = unsafe.Slice((*T)(unsafe.Pointer(&b[0])), len(b)/sizeOf[T]())
		}
		result := r.pieceOf(r.dst, step)
		fold(r.reduction, View[T](result), operands, t.self)
		if r.spread {
			writes.spread(ctx, result, result.Bytes(), -1)
		}
	}
	return nil
}

// pieceOf returns the part of a share that a step covers, which is empty after the last step.
func (r longReduction[T]) pieceOf(share Block, step int) Block {
	return share.Slice(min(step*r.piece, share.size), min((step+1)*r.piece, share.size))
}

// operand returns where a member's piece lies once a step's reads have completed.
func (r longReduction[T]) operand(step, member int) []byte {
	t, own := r.lane.team, r.pieceOf(r.src, step)
	if member == t.self {
		return own.Bytes()
	}
	slot := step%banks*(t.size()-1) + (member-t.self-1+t.size())%t.size()
	return r.landing[slot*r.piece:][:own.size]
}
