package rxe

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// A ring is a queue that the kernel shares with us: a header with two indices,
// then a power of two of slots, of which one stays empty.
type ring struct {
	header *abi.RxeQueueBuf
	slots  unsafe.Pointer
	mask   uint32
	stride uintptr
	// index is the consumer's, of a CQ. The producer's of another queue follows from its ledger.
	index  uint32
	memory []byte
}

// mapRing maps a ring that must hold count entries of entrySize bytes.
func mapRing(file kernel.File, info abi.MMInfo, count uint32, entrySize uintptr) (ring, error) {
	memory, err := file.Map(info.Offset, int(info.Size), true)
	if err != nil {
		return ring{}, fmt.Errorf("map a ring of %d bytes: %w", info.Size, err)
	}
	r, err := newRing(memory, count, entrySize)
	if err != nil {
		return ring{}, errors.Join(err, file.Unmap(memory))
	}
	return r, nil
}

// newRing checks the header once, so that slot needs no bounds check.
func newRing(memory []byte, count uint32, entrySize uintptr) (ring, error) {
	const (
		headerSize = unsafe.Sizeof(abi.RxeQueueBuf{})
		maxShift   = 16
	)
	if uintptr(len(memory)) <= headerSize {
		return ring{}, provider.Corrupt("it is smaller than its header", uint64(len(memory)))
	}
	header := (*abi.RxeQueueBuf)(unsafe.Pointer(&memory[0]))
	mask, shift := header.IndexMask, header.Log2ElemSize
	if shift > maxShift || 1<<shift < entrySize {
		return ring{}, provider.Corrupt("its slots have an impossible size", uint64(shift))
	}
	if mask < count || mask&(mask+1) != 0 || (uint64(mask)+1)<<shift > uint64(len(memory))-uint64(headerSize) {
		return ring{}, provider.Corrupt("it has an impossible number of slots", uint64(mask))
	}
	return ring{header: header, slots: unsafe.Pointer(&memory[headerSize]), mask: mask, stride: 1 << shift, memory: memory}, nil
}

func (r *ring) slot(index uint32) unsafe.Pointer {
	return unsafe.Add(r.slots, uintptr(index&r.mask)*r.stride)
}

// produce hands the kernel the slots before index.
func (r *ring) produce(index uint32) { memorder.StoreRelease(&r.header.ProducerIndex, index&r.mask) }

// consume gives the kernel back the slots before index, which is within the mask.
func (r *ring) consume(index uint32) {
	r.index = index
	memorder.StoreRelease(&r.header.ConsumerIndex, index)
}

// unmap releases the ring, if there is one.
func (r *ring) unmap(file kernel.File) error {
	memory := r.memory
	if memory == nil {
		return nil
	}
	*r = ring{}
	return file.Unmap(memory)
}

// replace swaps in the ring that the kernel made for a resize. The old one is
// dead even if the new one cannot be mapped.
func (r *ring) replace(file kernel.File, info abi.MMInfo, count uint32, entrySize uintptr) error {
	next, err := mapRing(file, info, count, entrySize)
	if err != nil {
		return fmt.Errorf("%w: %w", provider.ErrBroken, err)
	}
	old := *r
	*r = next
	if err := old.unmap(file); err != nil {
		return fmt.Errorf("%w: unmap the old ring: %w", provider.ErrBroken, err)
	}
	return nil
}

// The kernel's failed completions carry only a request id and a status. So the
// id that it sees is a tag that leads to our record of the request.
const (
	tagSend = iota << tagKindShift
	tagRecv
	tagShared

	tagKindShift   = 32
	tagSharedShift = 33
	tagIndexShift  = 34
)

// newTag returns the tag of slot 0 in a queue. index is that of its QP or SRQ.
func newTag(kind uint64, index uint32) uint64 { return uint64(index)<<tagIndexShift | kind }
