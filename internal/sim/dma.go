package sim

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// buffers are the pieces of a scatter/gather list.
type buffers [][]byte

// write copies p to the front of b, which must have room, and drops that part of b.
func (b *buffers) write(p []byte) {
	for len(p) > 0 {
		first := &(*b)[0]
		n := copy(*first, p)
		p, *first = p[n:], (*first)[n:]
		if len(*first) == 0 {
			*b = (*b)[1:]
		}
	}
}

// skip drops so many bytes from the front of b, which must have them.
func (b *buffers) skip(count int) {
	for count > 0 {
		first := &(*b)[0]
		n := min(count, len(*first))
		count, *first = count-n, (*first)[n:]
		if len(*first) == 0 {
			*b = (*b)[1:]
		}
	}
}

// fill copies all of source to b, which it uses up.
func (b *buffers) fill(source buffers) {
	for _, piece := range source {
		b.write(piece)
	}
}

// isWord reports whether memory is one aligned word.
func isWord(memory []byte) bool {
	return len(memory) == wordSize && kernel.Address(memory)%wordSize == 0
}

func asWord(memory []byte) *uint64 { return (*uint64)(unsafe.Pointer(&memory[0])) }

// store writes source to target, which has the same length. Programs watch the
// last word of a write with atomic loads, so an aligned one is stored
// atomically, and last.
func store(target []byte, source buffers) {
	var last [wordSize]byte
	body, tail := target, last[:0]
	if end := len(target) - wordSize; end >= 0 && isWord(target[end:]) {
		body = target[:end]
	}
	for _, piece := range source {
		n := copy(body, piece)
		body, tail = body[n:], append(tail, piece[n:]...)
	}
	if len(tail) > 0 {
		atomic.StoreUint64(asWord(target[len(target)-wordSize:]), binary.NativeEndian.Uint64(tail))
	}
}

// fetchWord applies a read or an atomic operation to a word, and returns its old value.
func fetchWord(memory []byte, wr *abi.RxeSendWR) uint64 {
	word, operands := asWord(memory), wr.Atomic()
	if wr.Opcode == abi.WRAtomicFetchAndAdd {
		return atomic.AddUint64(word, operands.CompareAdd) - operands.CompareAdd
	}
	for {
		old := atomic.LoadUint64(word)
		if wr.Opcode == abi.WRRDMARead || old != operands.CompareAdd || atomic.CompareAndSwapUint64(word, old, operands.Swap) {
			return old
		}
	}
}
