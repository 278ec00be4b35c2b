package provider

import (
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/work"
)

// OpMarker is the operation of a request that exists only to be flushed, and so
// to retire the unsignalled ones before it. Poll does not report it.
const OpMarker work.Op = 0xff

// A SendRecord is what a completion needs of its request.
type SendRecord struct {
	ID  uint64
	Seq uint32 // the number of requests up to and including this one
	Len uint32
	Op  work.Op
}

// OrderedSends is the ledger of a send queue on which a completion also ends every earlier request.
//
// A request's record is in a slot of the provider's choice, which the device's completion
// leads back to. Slots are taken modulo their number.
type OrderedSends struct {
	Sends
	records []SendRecord
	// SlotMask is one less than the number of slots, which is a power of two.
	SlotMask uint32
}

// Init prepares an empty ledger with at least so many slots.
func (s *OrderedSends) Init(rules SendRules, slots uint32) {
	s.SetRules(rules)
	s.records, s.SlotMask = make([]SendRecord, RingSize(slots)), RingSize(slots)-1
}

// Record returns the record in slot.
func (s *OrderedSends) Record(slot uint32) *SendRecord {
	return (*SendRecord)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(s.records)), uintptr(slot&s.SlotMask)*unsafe.Sizeof(SendRecord{})))
}

// AdmitMarker records a marker in slot and publishes it.
func (s *OrderedSends) AdmitMarker(slot uint32) {
	s.Unsignaled = 0
	*s.Record(slot) = SendRecord{Seq: s.Posted + 1, Op: OpMarker}
	s.Publish(s.Posted + 1)
}

// IsPending reports whether record is that of a pending request. If so, it holds until Retire.
func (s *OrderedSends) IsPending(record *SendRecord) bool {
	posted := atomic.LoadUint32(&s.Posted)
	return posted-record.Seq < posted-s.Retired
}

// Retire makes room for record's request and all before it.
func (s *OrderedSends) Retire(record *SendRecord) { memorder.StoreRelease(&s.Retired, record.Seq) }

// Reset forgets every request.
func (s *OrderedSends) Reset() {
	clear(s.records)
	s.Unsignaled, s.Posted, s.Retired = 0, 0, 0
}

// OrderedRecvs is the ledger of a receive queue whose requests complete in order.
type OrderedRecvs struct {
	Recvs
	ids  *uint64
	mask uint32
}

// Init prepares an empty ledger.
func (s *OrderedRecvs) Init(rules RecvRules) {
	size := RingSize(rules.Depth)
	s.RecvRules, s.ids, s.mask = rules, &make([]uint64, size)[0], size-1
}

// ID returns the place for the ID of the request that follows seq others.
func (s *OrderedRecvs) ID(seq uint32) *uint64 {
	return (*uint64)(unsafe.Add(unsafe.Pointer(s.ids), uintptr(seq&s.mask)*unsafe.Sizeof(*s.ids)))
}

// AnyPending tells the poller whether it may call Retire.
func (s *OrderedRecvs) AnyPending() bool { return atomic.LoadUint32(&s.Posted) != s.Retired }

// Retire makes room for the oldest request, and returns its ID.
func (s *OrderedRecvs) Retire() uint64 {
	seq := s.Retired
	id := *s.ID(seq)
	memorder.StoreRelease(&s.Retired, seq+1)
	return id
}

// Reset forgets every request.
func (s *OrderedRecvs) Reset() { s.Posted, s.Retired = 0, 0 }
