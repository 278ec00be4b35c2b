package engine

import (
	"errors"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// bufferAccess suits the library's own buffers, which are read only after a completion.
const bufferAccess = uverbs.LocalWrite | uverbs.RelaxedOrdering

// recvBuffers are buffers posted ahead, to one queue pair or to a shared receive
// queue. The ID of each request is the index of its buffer.
type recvBuffers struct {
	region      *uverbs.MR
	size, count int
	qp          *uverbs.QP
	srq         *uverbs.SRQ
	held        atomic.Int32 // buffers that hold a message for the program
	// unposted has the buffers that wait for room, if there are more than the queue holds. Otherwise it is nil.
	unposted chan int
}

func newSharedBuffers(pd *uverbs.PD, size, count int) (*recvBuffers, error) {
	srq, err := pd.NewSRQ(uverbs.SRQConfig{Depth: count, MaxSGE: 1})
	if err != nil {
		return nil, err
	}
	b := &recvBuffers{size: size, count: count, srq: srq}
	return b, b.fill(pd)
}

// fill allocates the buffers and posts them.
func (b *recvBuffers) fill(pd *uverbs.PD) (err error) {
	if b.count > math.MaxInt/alignUp(b.size) {
		return fault.Invalid("%d receive buffers of %d bytes do not fit the address space", b.count, b.size)
	}
	if b.region, err = pd.Alloc(b.count*alignUp(b.size), bufferAccess); err != nil {
		return fmt.Errorf("allocate %d receive buffers of %d bytes: %w", b.count, b.size, err)
	}
	for index := range b.count {
		if err := b.tryPost(index); err != nil {
			return errors.Join(err, b.region.Close())
		}
	}
	return nil
}

func (b *recvBuffers) tryPost(index int) (err error) {
	start := index * alignUp(b.size)
	request := work.Recv{ID: uint64(index), Local: []work.SGE{b.region.Slice(start, start+b.size)}}
	if b.srq != nil {
		_, err = b.srq.PostRecv(request)
	} else {
		_, err = b.qp.PostRecv(request)
	}
	if err != nil && b.unposted != nil && errors.Is(err, uverbs.ErrQueueFull) {
		b.unposted <- index
		return nil
	}
	return err
}

// post gives a buffer back to the device. That fails only if the queue is closed
// or the device lost, which the connection learns by other means.
func (b *recvBuffers) post(index int) { _ = b.tryPost(index) }

// refill uses the room that a completion has made.
func (b *recvBuffers) refill() {
	select {
	case index := <-b.unposted:
		b.post(index)
	default:
	}
}

func (b *recvBuffers) bytes(index, length int) []byte {
	start := index * alignUp(b.size)
	return b.region.Bytes()[start : start+length : start+length]
}

// scarce reports whether so many shared buffers are held that other connections may go short.
func (b *recvBuffers) scarce() bool { return b.srq != nil && int(b.held.Load()) >= b.count/2 }
