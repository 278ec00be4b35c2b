package shmem

import (
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A Block is a range of a heap, at the same place on every member. Every call refuses
// the zero Block, and a block that was freed.
type Block struct {
	heap         *heap
	offset, size int
	allocation   *allocation
}

// An allocation is what a block from Alloc shares with its slices.
type allocation struct {
	serial uint64
	freed  atomic.Bool
}

// Len returns the block's size in bytes.
func (b Block) Len() int { return b.size }

// Slice returns the part of b that b.Bytes()[from:to] covers, or the zero Block for bounds outside b.
func (b Block) Slice(from, to int) Block {
	if from < 0 || to < from || to > b.size {
		return Block{}
	}
	b.offset, b.size = b.offset+from, to-from
	return b
}

// Word returns the i-th 8-byte word of b, for an atomic to act on, or the zero Block if b has no such word.
func (b Block) Word(i int) Block {
	if i < 0 || i >= b.size/wordSize {
		return Block{}
	}
	return b.part(i, wordSize)
}

// Bytes returns this member's memory of the block.
func (b Block) Bytes() []byte {
	if b.heap == nil {
		return nil
	}
	return b.heap.region.Bytes()[b.offset:][:b.size:b.size]
}

// part returns the i-th of the consecutive parts of b that have a given size.
func (b Block) part(i, size int) Block { return b.Slice(i*size, (i+1)*size) }

// share divides b among some owners, in whole elements, and returns the share of the i-th. The last shares may be smaller, or empty.
func (b Block) share(i, owners, elementSize int) Block {
	count := b.size / elementSize
	each := (count + owners - 1) / owners
	return b.Slice(min(i*each, count)*elementSize, min((i+1)*each, count)*elementSize)
}

func (b Block) overlaps(other Block) bool {
	return max(b.offset, other.offset) < min(b.offset+b.size, other.offset+other.size)
}

const wordSize = 8

// Number lists the types that a block can be viewed as and reduced over.
type Number interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~int | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uint | ~float32 | ~float64
}

func sizeOf[T Number]() int { return int(unsafe.Sizeof(T(0))) }

// View returns this member's memory of the block as numbers, as many as fit. It
// returns nil if the block does not start at a multiple of their size.
func View[T Number](b Block) []T {
	if b.size < sizeOf[T]() || b.offset%sizeOf[T]() != 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&b.Bytes()[0])), b.size/sizeOf[T]())
}

// AsBytes returns the memory of some numbers without copying it, as the source of a put or the target of a get.
func AsBytes[T Number](numbers []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(numbers))), len(numbers)*sizeOf[T]())
}

// holds reports whether checkBlock would return nil.
func (t *team) holds(b Block) bool {
	return b.heap == t.heap && !b.allocation.freed.Load() && t.unusable.Load() == nil
}

func (t *team) checkBlock(b Block) error {
	switch {
	case t.unusable.Load() != nil:
		return *t.unusable.Load()
	case b.heap == nil:
		return fault.Invalid("the block is the zero Block; mind that Slice and Word return it for bounds outside a block")
	case b.heap != t.heap:
		return fault.Invalid("the block belongs to another heap")
	case b.allocation.freed.Load():
		return fault.Invalid("the block was freed already, and its memory may be another's; allocate a new one")
	}
	return nil
}

func (t *team) checkWord(b Block) error {
	if err := t.checkBlock(b); err != nil {
		return err
	}
	if b.size != wordSize || b.offset%wordSize != 0 {
		return fault.Invalid("the block must be %d bytes at a multiple of %[1]d, and is %d at offset %d; use Block.Word", wordSize, b.size, b.offset)
	}
	return nil
}
