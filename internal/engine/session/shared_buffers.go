package session

import (
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// sharedBuffers are the receive buffers of a domain.
type sharedBuffers struct {
	recvBuffers
	pd       *uverbs.PD
	capacity int // the most that there can be

	// count is the number of buffers. promised is the sum of the connections' windows. held is the number of buffers with a
	// message that the program has not released.
	count, promised, held atomic.Int32

	mu     sync.Mutex // serializes promises
	grants []*bufpool.Grant
	closed bool
}

// mostGrownBuffers limits the shared receive queue of a domain that grows, and thereby the size of the domain's CQs.
const mostGrownBuffers = 4096

func newSharedBuffers(pd *uverbs.PD, config DomainConfig, maxDepth int) (*sharedBuffers, error) {
	slabs := 1
	if config.Grows {
		system, _ := verbs.Kernel(pd.Device())
		affordable := min(bufpool.Allowance(system)/uint64(config.MaxMessage), mostGrownBuffers, uint64(maxDepth))
		slabs = max(int(affordable)/config.SharedBuffers, 1)
	}
	b := &sharedBuffers{pd: pd, capacity: slabs * config.SharedBuffers}
	srq, err := pd.NewSRQ(uverbs.SRQConfig{Depth: b.capacity, MaxSGE: 1})
	if err != nil {
		return nil, err
	}
	b.recvBuffers = recvBuffers{slabs: make([]atomic.Pointer[slab], slabs), size: config.MaxMessage, perSlab: config.SharedBuffers, srq: srq}
	b.count.Store(int32(b.perSlab))
	return b, b.fill(pd, 0)
}

// promise chooses the window of a new connection, and adds buffers for it. It returns wide while buffers are plentiful,
// and otherwise least. If too few buffers can be added even for least, the windows overcommit the buffers, and a sender
// may have to wait until other senders' messages have been polled.
func (b *sharedBuffers) promise(least, wide int) (window int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	before := int(b.promised.Load()) + controlBuffers
	window = wide
	// Wide windows may use only a quarter of the capacity, so that later connections still get their least window.
	if before+wide > b.capacity/4 || !b.growTo(before+wide) {
		window = least
		b.growTo(before + least)
	}
	b.promised.Add(int32(window + controlBuffers))
	return window
}

func (b *sharedBuffers) withdrawPromise(window int) { b.promised.Add(-int32(window + controlBuffers)) }

// growTo adds buffers until there are at least wanted, and reports whether it succeeded. mu is held.
func (b *sharedBuffers) growTo(wanted int) bool {
	system, _ := verbs.Kernel(b.pd.Device())
	for count := int(b.count.Load()); count < wanted; count = int(b.count.Add(int32(b.perSlab))) {
		if count == b.capacity || b.closed {
			return false
		}
		grant := bufpool.Reserve(system, b.perSlab*b.size)
		if grant == nil {
			return false
		}
		if b.fill(b.pd, count/b.perSlab) != nil { // make do with the buffers that exist
			grant.Release()
			return false
		}
		b.grants = append(b.grants, grant)
	}
	return true
}

// scarce reports whether so many buffers are held that other connections may go short.
func (b *sharedBuffers) scarce() bool {
	count := b.count.Load()
	return b.held.Load() >= count/2 && b.promised.Load() > count
}

// takeStray reposts a buffer whose connection has gone.
func (b *sharedBuffers) takeStray(wc *work.Completion) {
	if wc.Op.IsRecv() {
		b.post(bufferID(wc.ID))
	}
}

// close returns the grants to the process's allowance. The buffers themselves are freed with the PD. It does nothing on a
// nil pointer.
func (b *sharedBuffers) close() {
	if b == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	for _, grant := range b.grants {
		grant.Release()
	}
}
