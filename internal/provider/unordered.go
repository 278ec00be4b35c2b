package provider

import (
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/memorder"
)

// UnorderedRecvs is the ledger of a receive queue whose requests complete in any order, as an SRQ's do. It gives each
// request a slot, whose index is the tag that the device hands back. If it has several pollers, they need a lock around Find and Retire.
//
// The free tags wait in a queue that the ledger's counters index: the poster takes the one at
// Posted, and the poller puts one back at Retired, a lap ahead. So the two need no common lock.
type UnorderedRecvs struct {
	Recvs
	slots ring[Slot]
	free  ring[uint32]
}

// A Slot is what a completion needs of its receive.
type Slot struct {
	ID    uint64
	state uint32 // the tag with pendingBit, or 0
}

const pendingBit = 1 << 31

// Init prepares an empty ledger with at least so many slots, which must be no fewer than the depth.
func (s *UnorderedRecvs) Init(rules RecvRules, slots uint32) {
	s.RecvRules, s.slots = rules, newRing[Slot](slots)
	s.listFree()
}

func (s *UnorderedRecvs) listFree() {
	s.free = newRing[uint32](s.slots.mask + 1)
	position := s.Posted
	for index, slot := range s.slots.all() {
		if slot.state == 0 {
			*s.free.at(position) = uint32(index)
			position++
		}
	}
}

// Tag returns the tag of the request that follows seq others. The ledger must have room for that request.
func (s *UnorderedRecvs) Tag(seq uint32) uint32 { return *s.free.at(seq) }

// Record notes a request's ID under a result of Tag.
func (s *UnorderedRecvs) Record(tag uint32, id uint64) {
	slot := s.slots.at(tag)
	slot.ID = id
	memorder.StoreRelease(&slot.state, tag|pendingBit)
}

// Find returns the slot of the pending request with the given tag, or nil. It holds until Retire.
func (s *UnorderedRecvs) Find(tag uint32) *Slot {
	if slot := s.slots.at(tag); atomic.LoadUint32(&slot.state) == tag|pendingBit {
		return slot
	}
	return nil
}

// Retire makes room for the request in a result of Find.
func (s *UnorderedRecvs) Retire(slot *Slot) {
	*s.free.at(s.Retired) = slot.state &^ pendingBit
	memorder.StoreRelease(&slot.state, 0)
	memorder.StoreRelease(&s.Retired, s.Retired+1)
}

// Resize changes the depth, and keeps the pending requests. Neither the poster nor a poller may run meanwhile.
func (s *UnorderedRecvs) Resize(depth uint32) {
	slots := newRing[Slot](max(depth, s.slots.mask+1))
	copy(slots.all(), s.slots.all())
	s.Depth, s.slots = depth, slots
	s.listFree()
}

// A ring is a power of two of entries, which any index wraps around without a bounds check.
type ring[T any] struct {
	first *T
	mask  uint32
}

func newRing[T any](least uint32) ring[T] {
	entries := make([]T, RingSize(least))
	return ring[T]{&entries[0], uint32(len(entries) - 1)}
}

func (r *ring[T]) at(index uint32) *T {
	return (*T)(unsafe.Add(unsafe.Pointer(r.first), uintptr(index&r.mask)*unsafe.Sizeof(*r.first)))
}

func (r *ring[T]) all() []T { return unsafe.Slice(r.first, r.mask+1) }
