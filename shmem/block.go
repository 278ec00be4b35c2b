package shmem

import (
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A Block is a range of a heap, at the same place on every member. The zero Block,
// and one that was freed, are refused by every call.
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

// Slice returns bytes from to to-1 of b, or the zero Block for bounds outside it.
func (b Block) Slice(from, to int) Block {
	if from < 0 || to < from || to > b.size {
		return Block{}
	}
	b.offset, b.size = b.offset+from, to-from
	return b
}

// Word returns the i-th 8 bytes of b, as the atomics want them.
func (b Block) Word(i int) Block {
	if i < 0 || i >= b.size/wordSize {
		return Block{}
	}
	return b.Slice(i*wordSize, (i+1)*wordSize)
}

// Bytes returns this member's memory of the block.
func (b Block) Bytes() []byte {
	if b.heap == nil {
		return nil
	}
	return b.heap.region.Bytes()[b.offset:][:b.size:b.size]
}

const wordSize = 8

// Number is the types that a block can be viewed as and reduced over.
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

// AsBytes returns the memory of some numbers, to be put or to get into.
func AsBytes[T Number](numbers []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(numbers))), len(numbers)*sizeOf[T]())
}

// holds reports whether checkBlock would return nil.
func (h *heap) holds(b Block) bool {
	return b.heap == h && !b.allocation.freed.Load() && !h.closed.Load()
}

func (h *heap) checkBlock(b Block) error {
	switch {
	case h.closed.Load():
		return errClosed
	case b.heap == nil:
		return fault.Invalid("the block is the zero Block; mind that Slice and Word return it for bounds outside a block")
	case b.heap != h:
		return fault.Invalid("the block belongs to another heap")
	case b.allocation.freed.Load():
		return fault.Invalid("the block was freed already, and its memory may be another's; allocate a new one")
	}
	return nil
}

func (h *heap) checkWord(b Block) error {
	if err := h.checkBlock(b); err != nil {
		return err
	}
	if b.size != wordSize || b.offset%wordSize != 0 {
		return fault.Invalid("the block must be %d bytes at a multiple of %[1]d, and is %d at offset %d; use Block.Word", wordSize, b.size, b.offset)
	}
	return nil
}
