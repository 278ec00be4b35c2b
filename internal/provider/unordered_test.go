package provider

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// Each tag leads to its own request while that is pending, and to none afterwards.
func TestUnorderedLedgerAgreesWithAMap(t *testing.T) {
	var ledger UnorderedRecvs
	ledger.Init(RecvRules{Depth: 5}, 5)
	random, pending := rand.New(rand.NewPCG(1, 2)), map[uint32]uint64{}
	for id := range uint64(5000) {
		switch step := random.IntN(100); {
		case step == 0:
			ledger.Resize(uint32(len(pending) + 1 + random.IntN(40)))
		case step < 55 && ledger.Fit(1) == 1:
			tag := ledger.Tag(ledger.Posted)
			if _, taken := pending[tag]; taken {
				t.Fatalf("request %d got the tag %#x", id, tag)
			}
			ledger.Record(tag, id)
			ledger.Publish(ledger.Posted + 1)
			pending[tag] = id
		case len(pending) > 0:
			tag := slices.Sorted(maps.Keys(pending))[random.IntN(len(pending))]
			slot := ledger.Find(tag)
			if slot == nil || slot.ID != pending[tag] {
				t.Fatalf("the tag %#x leads to %+v, want request %d", tag, slot, pending[tag])
			}
			ledger.Retire(slot)
			delete(pending, tag)
			if ledger.Find(tag) != nil {
				t.Fatalf("the retired tag %#x leads to a request", tag)
			}
		}
		if int(ledger.Pending()) != len(pending) || len(pending) > int(ledger.Depth) {
			t.Fatalf("%d are pending of %d, want %d", ledger.Pending(), ledger.Depth, len(pending))
		}
	}
}
