package shmem

import (
	"context"
	"reflect"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/work"
)

// A Reduction is a way to combine two numbers.
type Reduction uint8

// The reductions.
const (
	Sum Reduction = iota
	Product
	Min
	Max
)

func combine[T Number](reduction Reduction, into, next []T) {
	for i, value := range next {
		switch reduction {
		case Sum:
			into[i] += value
		case Product:
			into[i] *= value
		case Min:
			into[i] = min(into[i], value)
		case Max:
			into[i] = max(into[i], value)
		}
	}
}

// AllReduce replaces each number of the block, on every member, by the combination of
// all members' numbers at that place. They are combined in the order of the ranks, so
// floating-point results are the same everywhere, and the same as a loop over the ranks gives.
func AllReduce[T Number](ctx context.Context, h *Heap, block Block, reduction Reduction) error {
	s := h.heap
	return s.inTurn(ctx, "all-reduce", func() error {
		var data []byte
		if block.size <= shortData {
			data = block.Bytes()
		}
		numberType := uint64(sizeOf[T]())<<8 | numberClass[T]()
		offers, err := s.agreeOn(ctx, call{kind: callReduce, block: block, argument: numberType<<8 | uint64(reduction)}, data)
		switch {
		case err != nil:
			return err
		case reduction > Max:
			return fault.Invalid("reduction %d is not Sum, Product, Min or Max", reduction)
		case block.size%sizeOf[T]() != 0 || block.offset%sizeOf[T]() != 0:
			return fault.Invalid("%d bytes at offset %d are not whole, aligned numbers of type %v", block.size, block.offset, reflect.TypeFor[T]())
		case block.size > shortData:
			return s.midway(reduceByShares[T](ctx, h.lane, block, reduction))
		}
		return reduceOffers[T](s, offers, block, reduction)
	})
}

// numberClass returns 0 for unsigned integers, 1 for signed ones and 2 for floating point.
func numberClass[T Number]() uint64 {
	switch one := T(1); {
	case one/2 != 0:
		return 2
	case one-2 < 0:
		return 1
	}
	return 0
}

func reduceOffers[T Number](h *heap, offers [][]byte, block Block, reduction Reduction) error {
	result := View[T](block)
	next := make([]T, len(result))
	for i, offer := range offers {
		if len(offer) != block.size {
			return h.team.Expel(h.team.Ranks()[i], mesh.Violation("it offered %d bytes for a block of %d", len(offer), block.size))
		}
		copy(AsBytes(next), offer)
		if i == 0 {
			copy(result, next)
		} else {
			combine(reduction, result, next)
		}
	}
	return nil
}

// reduceByShares has each member reduce one share of the block and hand it to all.
// Nobody else touches that share anywhere, and each member moves twice the block's size.
func reduceByShares[T Number](ctx context.Context, l *lane, block Block, reduction Reduction) error {
	const stepBytes = 256 << 10
	h, size := l.heap, sizeOf[T]()
	ranks, count := h.team.Ranks(), block.size/size
	share := (count + len(ranks) - 1) / len(ranks)
	first := min(slices.Index(ranks, h.rank)*share, count)
	end, step := min(first+share, count), min(share, stepBytes/size)
	results, others := make([]T, step), make([]T, step)
	for from := first; from < end; from += step {
		n := min(step, end-from)
		part, result := block.Slice(from*size, (from+n)*size), results[:n]
		for i, rank := range ranks {
			next := others[:n]
			if i == 0 {
				next = result
			}
			if err := l.transfer(ctx, work.OpRead, rank, part, AsBytes(next)); err != nil {
				return err
			}
			if i > 0 {
				combine(reduction, result, next)
			}
		}
		for _, rank := range ranks {
			// result is plain memory, so it has been copied when this returns.
			if err := l.start(ctx, work.OpWrite, rank, part, AsBytes(result)); err != nil {
				return err
			}
		}
	}
	if err := l.quiet(ctx); err != nil {
		return err
	}
	return h.team.Barrier(ctx)
}
