package provider

import (
	"sync/atomic"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/work"
)

// A tagTable gives each request a 16-bit tag, which the device hands back in its completion.
// Tags count up, so a completion that comes late or twice is not taken for a later request's.
//
// A tag's low bits are the index of its slot, and one whose slot is still taken is passed over.
// At most half of the slots are, so on average a request passes over fewer than one.
// The poster fills a slot and the poller vacates it, so the two need no common lock.
type tagTable struct {
	slots ring[TaggedSlot]
	_     cpu.CacheLinePad
	// NextTag is the poster's. Where completions can outlive a queue whose number is reused, its successor goes on from it.
	NextTag uint16
	_       cpu.CacheLinePad
}

// A TaggedSlot is what a completion needs of its request. A receive has only an ID.
type TaggedSlot struct {
	ID  uint64
	Len uint32
	tag uint32 // or vacant
	Op  work.Op
	_   [15]byte // a power of two is quicker to index
}

const vacant = 1 << 16

// MaxTaggedDepth is the most requests that a tagged ledger holds.
const MaxTaggedDepth = vacant / 2

func newTagTable(depth uint32) tagTable {
	t := tagTable{slots: newRing[TaggedSlot](2 * depth)}
	t.vacateAll()
	return t
}

func (t *tagTable) vacateAll() {
	for index := range t.slots.mask + 1 {
		memorder.StoreRelease(&t.slots.at(index).tag, vacant)
	}
}

// Claim returns a vacant slot and its tag, for a request for which the ledger has room.
func (t *tagTable) Claim() (*TaggedSlot, uint16) {
	for {
		tag := t.NextTag
		t.NextTag++
		if slot := t.slots.at(uint32(tag)); atomic.LoadUint32(&slot.tag) == vacant {
			return slot, tag
		}
	}
}

// Record makes the request pending, once the slot's other fields are set.
func (s *TaggedSlot) Record(tag uint16, id uint64) {
	s.ID = id
	memorder.StoreRelease(&s.tag, uint32(tag))
}

// Find returns the slot of a tag, and whether the request with that tag is pending in it. The slot holds until Retire.
func (t *tagTable) Find(tag uint16) (_ *TaggedSlot, pending bool) {
	slot := t.slots.at(uint32(tag))
	return slot, atomic.LoadUint32(&slot.tag) == uint32(tag)
}

func (s *TaggedSlot) vacate(c *counters, retired uint32) uint64 {
	id := s.ID
	memorder.StoreRelease(&s.tag, vacant)
	memorder.StoreRelease(&c.Retired, retired)
	return id
}

// TaggedSends is the ledger of a send queue on which a completion ends only its own request.
type TaggedSends struct {
	Sends
	tagTable
}

// Init prepares an empty ledger.
func (s *TaggedSends) Init(rules SendRules) {
	s.SetRules(rules)
	s.tagTable = newTagTable(rules.Depth)
}

// Retire makes room for the request in a result of Find, and returns its ID.
func (s *TaggedSends) Retire(slot *TaggedSlot) uint64 {
	return slot.vacate(&s.counters, s.Retired+1)
}

// Reset forgets every request. Their tags match nothing afterwards.
func (s *TaggedSends) Reset() {
	s.vacateAll()
	memorder.StoreRelease(&s.Retired, s.Posted)
}

// TaggedRecvs is TaggedSends for a receive queue.
type TaggedRecvs struct {
	Recvs
	tagTable
}

// Init prepares an empty ledger.
func (s *TaggedRecvs) Init(rules RecvRules) {
	s.RecvRules, s.tagTable = rules, newTagTable(rules.Depth)
}

// Retire makes room for the request in a result of Find, and returns its ID.
func (s *TaggedRecvs) Retire(slot *TaggedSlot) uint64 {
	return slot.vacate(&s.counters, s.Retired+1)
}

// Reset forgets every request. Their tags match nothing afterwards.
func (s *TaggedRecvs) Reset() {
	s.vacateAll()
	memorder.StoreRelease(&s.Retired, s.Posted)
}
