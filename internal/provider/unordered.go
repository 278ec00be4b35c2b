package provider

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/work"
)

// A freeList gives each request a slot, and a tag that the device hands back in its completion.
// A tag's low bits are the slot's index. Any others are a generation, which advances with each use
// of the slot, so that a completion that comes late or twice is not taken for a later request's.
//
// The free tags wait in a queue that the ledger's counters index: the poster takes the one at
// Posted, and the poller puts one back at Retired, a lap ahead. So the two need no common lock.
type freeList struct {
	slots   ring[Slot]
	free    ring[uint32]
	tagMask uint32
}

// A Slot is what a completion needs of its request. A receive has only an ID.
type Slot struct {
	ID    uint64
	Len   uint32
	state uint32 // the tag with pendingBit, or 0
	Op    work.Op
}

const pendingBit = 1 << 31

// Tags describes the tags of an unordered ledger. The zero value gives bare indices.
type Tags struct {
	// Bits is how many bits of a tag the device hands back, up to 31. Those that the index leaves hold the generation.
	Bits uint8
	// Generation is the first one. Where completions can outlive a queue whose number is reused, its successor starts at another.
	Generation uint32
}

func newFreeList(slots uint32, tags Tags) freeList {
	f := freeList{slots: newRing[Slot](slots), free: newRing[uint32](slots)}
	f.tagMask = (1<<tags.Bits - 1 | f.slots.mask) &^ pendingBit
	for index := range f.slots.mask + 1 {
		*f.free.at(index) = (tags.Generation<<bits.Len32(f.slots.mask) | index) & f.tagMask
	}
	return f
}

// Tag returns the tag of the request that follows seq others. The ledger must have room for that request.
func (f *freeList) Tag(seq uint32) uint32 { return *f.free.at(seq) }

// Find returns the slot of the pending request with the given tag, or nil. It holds until Retire.
func (f *freeList) Find(tag uint32) *Slot {
	if slot := f.slots.at(tag); atomic.LoadUint32(&slot.state) == tag|pendingBit {
		return slot
	}
	return nil
}

func (f *freeList) retire(c *counters, slot *Slot) {
	*f.free.at(c.Retired) = (slot.state + f.slots.mask + 1) & f.tagMask
	memorder.StoreRelease(&slot.state, 0)
	memorder.StoreRelease(&c.Retired, c.Retired+1)
}

// retireAll moves each pending slot on to its next generation.
func (f *freeList) retireAll(c *counters) {
	slots := f.slots.all()
	for i := range slots {
		if slots[i].state != 0 {
			f.retire(c, &slots[i])
		}
	}
}

// UnorderedSends is the ledger of a send queue on which a completion ends only its own request.
type UnorderedSends struct {
	Sends
	freeList
}

// Init prepares an empty ledger.
func (s *UnorderedSends) Init(rules SendRules, tags Tags) {
	s.SetRules(rules)
	s.freeList = newFreeList(rules.Depth, tags)
}

// Record notes a request of so many bytes under a result of Tag.
func (s *UnorderedSends) Record(tag uint32, r *work.Send, length uint32) {
	slot := s.slots.at(tag)
	slot.ID, slot.Len, slot.Op = r.ID, length, r.Op
	memorder.StoreRelease(&slot.state, tag|pendingBit)
}

// Retire makes room for the request in a result of Find.
func (s *UnorderedSends) Retire(slot *Slot) { s.retire(&s.counters, slot) }

// Reset forgets every request. Their tags match nothing afterwards.
func (s *UnorderedSends) Reset() { s.retireAll(&s.counters) }

// UnorderedRecvs is the ledger of a receive queue whose requests complete in any order, as an SRQ's do.
// If it has several pollers, they need a lock around Find and Retire.
type UnorderedRecvs struct {
	Recvs
	freeList
}

// Init prepares an empty ledger with at least so many slots, which must be no fewer than the depth.
func (s *UnorderedRecvs) Init(rules RecvRules, slots uint32, tags Tags) {
	s.RecvRules, s.freeList = rules, newFreeList(slots, tags)
}

// Record notes a request's ID under a result of Tag.
func (s *UnorderedRecvs) Record(tag uint32, id uint64) {
	slot := s.slots.at(tag)
	slot.ID = id
	memorder.StoreRelease(&slot.state, tag|pendingBit)
}

// Retire makes room for the request in a result of Find.
func (s *UnorderedRecvs) Retire(slot *Slot) { s.retire(&s.counters, slot) }

// Reset forgets every request. Their tags match nothing afterwards.
func (s *UnorderedRecvs) Reset() { s.retireAll(&s.counters) }

// Resize changes the depth of a ledger whose tags are bare indices, and keeps
// its pending requests. Neither the poster nor a poller may run meanwhile.
func (s *UnorderedRecvs) Resize(depth uint32) {
	next := newFreeList(max(depth, s.slots.mask+1), Tags{})
	copy(next.slots.all(), s.slots.all())
	position := s.Posted
	for index, slot := range next.slots.all() {
		if slot.state == 0 {
			*next.free.at(position) = uint32(index)
			position++
		}
	}
	s.Depth, s.freeList = depth, next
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
