package provider

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// Each tag leads to its own request while that is pending, and to none for as long as its generation does not come round.
func TestUnorderedLedgerAgreesWithAMap(t *testing.T) {
	for _, tags := range []Tags{{}, {Bits: 16, Generation: 1<<13 - 1}, {Bits: 31}} {
		var ledger UnorderedRecvs
		ledger.Init(RecvRules{Depth: 5}, 5, tags)
		random, pending := rand.New(rand.NewPCG(1, 2)), map[uint32]uint64{}
		var retired []uint32
		for id := range uint64(5000) {
			switch step := random.IntN(100); {
			case step == 0:
				retired = slices.AppendSeq(retired, maps.Keys(pending))
				clear(pending)
				ledger.Reset()
			case step == 1 && tags.Bits == 0:
				ledger.Resize(uint32(len(pending) + 1 + random.IntN(40)))
			case step < 55 && ledger.Fit(1) == 1:
				tag := ledger.Tag(ledger.Posted)
				if _, taken := pending[tag]; taken || tags.Bits != 0 && (tag>>tags.Bits != 0 || slices.Contains(retired, tag)) {
					t.Fatalf("%+v: request %d got the tag %#x", tags, id, tag)
				}
				ledger.Record(tag, id)
				ledger.Publish(ledger.Posted + 1)
				pending[tag] = id
			case len(pending) > 0:
				tag := slices.Sorted(maps.Keys(pending))[random.IntN(len(pending))]
				slot := ledger.Find(tag)
				if slot == nil || slot.ID != pending[tag] {
					t.Fatalf("%+v: the tag %#x leads to %+v, want request %d", tags, tag, slot, pending[tag])
				}
				ledger.Retire(slot)
				delete(pending, tag)
				retired = append(retired, tag)
			}
			for _, tag := range retired[max(len(retired)-20, 0):] {
				if _, again := pending[tag]; !again && ledger.Find(tag) != nil {
					t.Fatalf("%+v: the retired tag %#x leads to a request", tags, tag)
				}
			}
			if int(ledger.Pending()) != len(pending) || len(pending) > int(ledger.Depth) {
				t.Fatalf("%+v: %d are pending of %d, want %d", tags, ledger.Pending(), ledger.Depth, len(pending))
			}
		}
	}
}
