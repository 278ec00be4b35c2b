package shmem

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/work"
)

var errOverlap = fault.Invalid("dst and src overlap; use separate blocks")

// concatenate copies parts to the start of dst.
func concatenate(dst Block, parts [][]byte) {
	rest := dst.Bytes()
	for _, part := range parts {
		rest = rest[copy(rest, part):]
	}
}

// AllGather puts the src of every member of the team, in the order of their ranks, at the start of every member's dst.
// All members pass the same dst. Each may pass a different block as src, but of the same size. src must either lie
// outside the range that is filled, or be this member's own part of it.
func (h *Heap) AllGather(ctx context.Context, dst, src Block) error {
	t := h.team
	return t.inTurnIfSpoken(ctx, "all-gather", func() error {
		if err := t.checkAllGather(dst, src); err != nil {
			return t.refuse(ctx, err)
		}
		c := callOn(callAllGather, dst, uint64(src.size))
		if t.isShort(t.size() * src.size) {
			parts, err := t.agree(ctx, c, giveToAll(src.Bytes()), nil)
			concatenate(dst, parts)
			return err
		}
		if _, err := t.agree(ctx, c, mesh.Pass{}, nil); err != nil {
			return err
		}
		return h.lane.writeToAll(ctx, dst.part(t.self, src.size), src)
	})
}

func (t *team) checkAllGather(dst, src Block) error {
	switch err := cmp.Or(t.checkBlock(dst), t.checkBlock(src)); {
	case err != nil:
		return err
	case src.size > dst.size/t.size():
		return fault.Invalid("dst has %d bytes, too few for %d bytes from each of %d members", dst.size, src.size, t.size())
	case src.overlaps(dst.Slice(0, t.size()*src.size)) && src != dst.part(t.self, src.size):
		return fault.Invalid("src overlaps dst, but is not this member's own part of it")
	}
	return nil
}

// writeToAll is the second half of a long gather, which writes src to the same place on every member.
func (l *lane) writeToAll(ctx context.Context, place, src Block) error {
	writes := l.newBatch()
	writes.spread(ctx, place, src.Bytes(), -1)
	if place != src {
		copy(place.Bytes(), src.Bytes())
	}
	return writes.finish(ctx)
}

// Collect is AllGather for a src whose size differs from member to member, and may be 0. It returns how many
// bytes of dst it has filled. dst and src must not overlap. Collect takes extra rounds to exchange the sizes.
func (h *Heap) Collect(ctx context.Context, dst, src Block) (filled int, err error) {
	t := h.team
	err = t.inTurnIfSpoken(ctx, "collect", func() error {
		err := cmp.Or(t.checkBlock(dst), t.checkBlock(src))
		if err == nil && src.overlaps(dst) {
			err = errOverlap
		}
		if err != nil {
			return t.refuse(ctx, err)
		}
		var bounds []int
		mySize := binary.BigEndian.AppendUint64(nil, uint64(src.size))
		parts, err := t.agree(ctx, callOn(callCollect, dst, 0), giveToAll(mySize), func(sizes [][]byte) (mesh.Pass, bool) {
			bounds = layOut(sizes, dst.size)
			return mesh.Pass{ToAll: src.Bytes(), Size: func(from, _ int) int { return bounds[from+1] - bounds[from] }}, bounds != nil && t.isShort(bounds[t.size()])
		})
		switch {
		case err != nil:
			return err
		case bounds == nil:
			return fault.Invalid("dst has %d bytes, too few for the src of all members together", dst.size)
		case t.isShort(bounds[t.size()]):
			concatenate(dst, parts)
		default:
			err = h.lane.writeToAll(ctx, dst.Slice(bounds[t.self], bounds[t.self+1]), src)
		}
		if err == nil {
			filled = bounds[t.size()]
		}
		return err
	})
	return filled, err
}

// layOut returns where each of some consecutive parts starts, followed by where the last one ends. It returns nil if they exceed the capacity.
func layOut(sizes [][]byte, capacity int) []int {
	bounds := make([]int, len(sizes)+1)
	for i, field := range sizes {
		size := binary.BigEndian.Uint64(field)
		if size > uint64(capacity-bounds[i]) {
			return nil
		}
		bounds[i+1] = bounds[i] + int(size)
	}
	return bounds
}

// AllToAll divides src into equal parts, one for each member of the team in the order of their ranks, and
// sends each member its part. Part j of member i's src becomes part i of member j's dst. dst must be
// at least as large as src, and the two must not overlap. All members pass the same dst, and a src of the same size.
func (h *Heap) AllToAll(ctx context.Context, dst, src Block) error {
	t := h.team
	return t.inTurnIfSpoken(ctx, "all-to-all", func() error {
		if err := t.checkAllToAll(dst, src); err != nil {
			return t.refuse(ctx, err)
		}
		c, size := callOn(callAllToAll, dst, uint64(src.size)), src.size/t.size()
		if t.isShort(src.size) {
			parts, err := t.agree(ctx, c, t.giveToEach(func(member int) Block { return src.part(member, size) }), nil)
			concatenate(dst, parts)
			return err
		}
		if _, err := t.agree(ctx, c, mesh.Pass{}, nil); err != nil {
			return err
		}
		writes, place := h.lane.newBatch(), dst.part(t.self, size)
		for member := range t.others {
			writes.start(ctx, work.OpWrite, member, place, src.part(member, size).Bytes())
		}
		copy(place.Bytes(), src.part(t.self, size).Bytes())
		return writes.finish(ctx)
	})
}

func (t *team) checkAllToAll(dst, src Block) error {
	switch err := cmp.Or(t.checkBlock(dst), t.checkBlock(src)); {
	case err != nil:
		return err
	case src.size%t.size() != 0:
		return fault.Invalid("the %d bytes of src do not divide equally among %d members", src.size, t.size())
	case dst.size < src.size:
		return fault.Invalid("dst has %d bytes, fewer than the %d of src", dst.size, src.size)
	case src.overlaps(dst.Slice(0, src.size)):
		return errOverlap
	}
	return nil
}
