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

	// count is how many there are, promised how many the windows of the connections add up to, and held how many have a message for the program.
	count, promised, held atomic.Int32

	mu     sync.Mutex // serializes promises
	grants []*bufpool.Grant
	closed bool
}

// mostGrownBuffers bounds the SRQ of a domain that grows, and so the size of its CQs.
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

// promise counts a window, and returns its size: wide while buffers are plenty, and otherwise least.
// If the buffers cannot grow to back even that, senders whose credits overlap wait for each other's messages to be polled.
func (b *sharedBuffers) promise(least, wide int) (window int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	before := int(b.promised.Load()) + controlBuffers
	window = wide
	// Most of the capacity is left for the least windows of later connections.
	if before+wide > b.capacity/4 || !b.growTo(before+wide) {
		window = least
		b.growTo(before + least)
	}
	b.promised.Add(int32(window + controlBuffers))
	return window
}

func (b *sharedBuffers) withdrawPromise(window int) { b.promised.Add(-int32(window + controlBuffers)) }

// growTo reports whether there are that many buffers now. mu is held.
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
		if b.fill(b.pd, count/b.perSlab) != nil { // those that there are will do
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

// close gives the allowance back, and does nothing on nil. The buffers close with the PD.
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
