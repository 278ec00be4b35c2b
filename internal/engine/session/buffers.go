package session

import (
	"errors"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// recvBuffers are the receive buffers that are posted in advance, to one queue pair or to a shared receive queue. They are
// allocated in slabs of equal size. The ID of each receive request holds the number of its slab and the buffer's index in
// that slab.
type recvBuffers struct {
	slabs         []atomic.Pointer[slab]
	size, perSlab int
	qp            *uverbs.QP
	srq           *uverbs.SRQ
	// unposted holds the buffers that wait for a free slot, if there are more buffers than the queue has slots. Otherwise it
	// is nil.
	unposted chan bufferID
}

type bufferID uint32

const indexBits = 16

// A slab is a registered region of buffers. It caches the region's fields that the data path needs.
type slab struct {
	region *uverbs.MR
	bytes  []byte
	first  work.SGE
	stride int
}

// locate returns the buffer's slab and its offset there.
func (b *recvBuffers) locate(id bufferID) (*slab, int) {
	s := b.slabs[id>>indexBits].Load()
	return s, int(uint16(id)) * s.stride
}

// fill allocates a slab and posts its buffers.
func (b *recvBuffers) fill(pd *uverbs.PD, number int) error {
	if b.perSlab > math.MaxInt/bufpool.AlignUp(b.size) {
		return fault.Invalid("%d receive buffers of %d bytes do not fit the address space", b.perSlab, b.size)
	}
	region, err := pd.Alloc(b.perSlab*bufpool.AlignUp(b.size), bufpool.Access)
	if err != nil {
		return fmt.Errorf("allocate %d receive buffers of %d bytes: %w", b.perSlab, b.size, err)
	}
	b.slabs[number].Store(&slab{region: region, bytes: region.Bytes(), first: region.Slice(0, b.size), stride: bufpool.AlignUp(b.size)})
	for index := range b.perSlab {
		if err := b.tryPost(bufferID(number<<indexBits | index)); err != nil {
			return errors.Join(err, region.Close())
		}
	}
	return nil
}

func (b *recvBuffers) tryPost(id bufferID) (err error) {
	s, start := b.locate(id)
	request := []work.Recv{{ID: uint64(id), Local: []work.SGE{{Addr: s.first.Addr + uint64(start), Len: s.first.Len, Key: s.first.Key}}}}
	if b.srq != nil {
		_, err = b.srq.PostRecv(request...)
	} else {
		_, err = b.qp.PostRecv(request...)
	}
	if err != nil && b.unposted != nil && errors.Is(err, uverbs.ErrQueueFull) {
		b.unposted <- id
		return nil
	}
	return err
}

// post gives a buffer back to the device. That fails only if the queue is closed
// or the device lost, which the connection learns by other means.
func (b *recvBuffers) post(id bufferID) { _ = b.tryPost(id) }

// refill posts a waiting buffer into the slot that a completion has freed.
func (b *recvBuffers) refill() {
	select {
	case id := <-b.unposted:
		b.post(id)
	default:
	}
}

func (b *recvBuffers) bytes(id bufferID, length int) []byte {
	s, start := b.locate(id)
	return s.bytes[start : start+length : start+length]
}
