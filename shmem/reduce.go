package shmem

import (
	"cmp"
	"context"
	"reflect"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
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

// combine stores the combination of each pair of numbers in result, which may be a or b.
func combine[T Number](reduction Reduction, result, a, b []T) {
	a, b = a[:len(result)], b[:len(result)]
	switch reduction {
	case Sum:
		for i := range result {
			result[i] = a[i] + b[i]
		}
	case Product:
		for i := range result {
			result[i] = a[i] * b[i]
		}
	case Min:
		for i := range result {
			result[i] = min(a[i], b[i])
		}
	case Max:
		for i := range result {
			result[i] = max(a[i], b[i])
		}
	}
}

// fold combines the operands from first to last into result, which may be the operand at index
// own. Until that operand has been used, the first operand holds the running result.
func fold[T Number](reduction Reduction, result []T, operands [][]T, own int) {
	if len(operands) == 1 {
		copy(result, operands[0])
	}
	running := operands[0]
	for i := 1; i < len(operands); i++ {
		next := running
		if i >= own {
			next = result
		}
		combine(reduction, next, running, operands[i])
		running = next
	}
}

// foldParts returns the combination of parts that came in messages, and so need not be aligned.
func foldParts[T Number](reduction Reduction, parts [][]byte) []byte {
	count := len(parts[0]) / sizeOf[T]()
	result, next := make([]T, count), make([]T, count)
	copy(AsBytes(result), parts[0])
	for _, part := range parts[1:] {
		copy(AsBytes(next), part)
		combine(reduction, result, result, next)
	}
	return AsBytes(result)
}

// reductionCode is the argument by which members compare a reduction and its type of number.
func reductionCode[T Number](reduction Reduction) uint64 {
	return uint64(sizeOf[T]())<<16 | numberClass[T]()<<8 | uint64(reduction)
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

func checkReduction[T Number](t *team, block Block, reduction Reduction) error {
	switch err := t.checkBlock(block); {
	case err != nil:
		return err
	case reduction > Max:
		return fault.Invalid("reduction %d is not Sum, Product, Min or Max", reduction)
	case block.size%sizeOf[T]() != 0 || block.offset%sizeOf[T]() != 0:
		return fault.Invalid("%d bytes at offset %d are not whole, aligned numbers of type %v", block.size, block.offset, reflect.TypeFor[T]())
	}
	return nil
}

// AllReduce replaces each number of the block, on every member of the team, by the combination of
// all members' numbers at that place. They are combined in the order of the ranks, so
// floating-point results are the same everywhere, and the same as a loop over the ranks gives.
//
// In a long AllReduce, each member sends less than twice the block's size, and receives as much. The operands
// that it reads land in a registered buffer, which the group keeps for later calls. That buffer has at most
// 1 MiB, or about 8 KiB for each member if that is more.
func AllReduce[T Number](ctx context.Context, h *Heap, block Block, reduction Reduction) error {
	t := h.team
	return t.inTurn(ctx, "all-reduce", func() error {
		if err := checkReduction[T](t, block, reduction); err != nil {
			return t.refuse(ctx, err)
		}
		c, n := callOn(callAllReduce, block, reductionCode[T](reduction)), t.size()
		shareOf := func(member int) Block { return block.share(member, n, sizeOf[T]()) }
		switch {
		case !t.isShort(block.size):
			return longReduction[T]{lane: h.lane, reduction: reduction, src: shareOf(t.self), dst: shareOf(t.self), spread: true}.run(ctx, c)
		case n <= 2 || t.isShort(n*block.size) || t.heap.version == firstVersion:
			// Every member gets all the operands, in one pass.
			parts, err := t.agree(ctx, c, giveToAll(block.Bytes()), nil)
			if err == nil {
				copy(block.Bytes(), foldParts[T](reduction, parts))
			}
			return err
		}
		// Two passes move far fewer bytes: each member reduces one share, and all then gather the results.
		results, err := t.agree(ctx, c, t.giveToEach(shareOf), func(parts [][]byte) (mesh.Pass, bool) {
			return mesh.Pass{ToAll: foldParts[T](reduction, parts), Size: func(from, _ int) int { return shareOf(from).size }}, true
		})
		concatenate(block, results)
		return err
	})
}

// ReduceScatter combines the src of all members of the team as [AllReduce] does, but gives each member only one part of the result.
// It divides src into equal parts, one for each member in the order of their ranks, and puts this member's part of the result
// at the start of dst. That range must either lie outside src, which then does not change, or be this member's own part of src.
// All members pass the same src, but each may pass a different dst.
func ReduceScatter[T Number](ctx context.Context, h *Heap, dst, src Block, reduction Reduction) error {
	t := h.team
	return t.inTurnIfSpoken(ctx, "reduce-scatter", func() error {
		if err := checkReduceScatter[T](t, dst, src, reduction); err != nil {
			return t.refuse(ctx, err)
		}
		c, size := callOn(callReduceScatter, src, reductionCode[T](reduction)), src.size/t.size()
		if !t.isShort(src.size) {
			return longReduction[T]{lane: h.lane, reduction: reduction, src: src.part(t.self, size), dst: dst.Slice(0, size)}.run(ctx, c)
		}
		parts, err := t.agree(ctx, c, t.giveToEach(func(member int) Block { return src.part(member, size) }), nil)
		if err == nil {
			copy(dst.Bytes(), foldParts[T](reduction, parts))
		}
		return err
	})
}

func checkReduceScatter[T Number](t *team, dst, src Block, reduction Reduction) error {
	size := src.size / t.size()
	switch err := cmp.Or(checkReduction[T](t, src, reduction), t.checkBlock(dst)); {
	case err != nil:
		return err
	case src.size%(t.size()*sizeOf[T]()) != 0:
		return fault.Invalid("the %d numbers of src do not divide equally among %d members", src.size/sizeOf[T](), t.size())
	case dst.size < size:
		return fault.Invalid("dst has %d bytes, fewer than the %d of one member's part of src", dst.size, size)
	case dst.Slice(0, size).overlaps(src) && dst.Slice(0, size) != src.part(t.self, size):
		return fault.Invalid("dst overlaps src, but is not this member's own part of it")
	}
	return checkReduction[T](t, dst.Slice(0, size), reduction)
}
