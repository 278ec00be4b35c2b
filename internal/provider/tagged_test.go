package provider

import (
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

// Each tag leads to its own request while that is pending, and then to none until the tags come round.
func TestTaggedLedgerAgreesWithAMap(t *testing.T) {
	var ledger TaggedRecvs
	ledger.Init(RecvRules{Depth: 4})
	ledger.NextTag = math.MaxUint16 - 1000
	random, pending := rand.New(rand.NewPCG(1, 2)), map[uint16]uint64{}
	var retired []uint16
	for id := range uint64(5000) {
		switch step := random.IntN(100); {
		case step == 0:
			retired = slices.AppendSeq(retired, maps.Keys(pending))
			clear(pending)
			ledger.Reset()
		case step < 55 && ledger.Fit(1) == 1:
			slot, tag := ledger.Claim()
			if _, taken := pending[tag]; taken || slices.Contains(retired, tag) {
				t.Fatalf("request %d got the tag %#x", id, tag)
			}
			slot.Record(tag, id)
			ledger.Publish(ledger.Posted + 1)
			pending[tag] = id
		case len(pending) > 0:
			tag := slices.Sorted(maps.Keys(pending))[random.IntN(len(pending))]
			if slot, found := ledger.Find(tag); !found || ledger.Retire(slot) != pending[tag] {
				t.Fatalf("the tag %#x leads to %+v, want request %d", tag, slot, pending[tag])
			}
			delete(pending, tag)
			retired = append(retired, tag)
		}
		for _, tag := range retired[max(len(retired)-20, 0):] {
			if _, found := ledger.Find(tag); found {
				t.Fatalf("the retired tag %#x leads to a request", tag)
			}
		}
		if int(ledger.Pending()) != len(pending) {
			t.Fatalf("%d are pending, want %d", ledger.Pending(), len(pending))
		}
	}
}
