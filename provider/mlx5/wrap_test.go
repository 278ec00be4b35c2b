//go:build linux && (amd64 || arm64)

package mlx5

import (
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// skipTo puts a new queue pair where it would be after so many one-block requests.
func (q *testQP) skipTo(count uint32) {
	q.sendRing.head, q.fetched, q.sends.Posted, q.sends.Retired = count, count, count, count
	for slot := range q.sends.SlotMask + 1 {
		q.sends.Record(slot).Seq = count
	}
	be.PutUint32(q.words[4:], count&0xffff)
}

// Each kind of request takes each place around the wrap of the device's 16 bits, and of our 32.
func TestEveryKindOfSendCrossesTheCounterWrap(t *testing.T) {
	short := work.Send{Op: work.OpWrite, Remote: remote, Local: local}
	quiet := short
	quiet.Flags = work.Unsignaled
	for name, batch := range map[string][]work.Send{
		"one":         {short},
		"batch":       {short, short, short},
		"unsignalled": {quiet, quiet, short},
		"inline":      {{Inline: make([]byte, 200)}},
		"windows":     {short, {Op: work.OpBind, Remote: remote}, {Op: work.OpInvalidate}},
	} {
		for _, wrap := range []uint32{1 << 16, 0} {
			for before := range uint32(8) {
				r := newRig(t)
				q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(4))
				q.skipTo(wrap - before)
				for id := uint64(0); q.fetched-wrap+before < 16; {
					var want, got []uint64
					for i := range batch {
						if id, batch[i].ID = id+1, id; batch[i].Flags == 0 {
							want = append(want, batch[i].ID)
						}
					}
					q.post(batch...)
					if be.Uint32(q.words[4:]) > 0xffff {
						t.Fatalf("%s: the record is %x", name, q.words[4:])
					}
					fetched := len(q.fetch())
					for _, c := range q.cq.pollAll() {
						got = append(got, c.ID)
					}
					if fetched != len(batch) || !slices.Equal(got, want) || q.sends.Pending() != 0 {
						t.Fatalf("%s, up to block %#x: %d WQEs completed as %v, want %v", name, q.fetched, fetched, got, want)
					}
				}
			}
		}
	}
}

// The largest ring spans half the counter, so a full one is as far from empty as can be told.
func TestLargestSendRingFillsAcrossTheCounterWrap(t *testing.T) {
	r := newRig(t)
	spec := qpSpec(maxRingEntries)
	spec.Send.MaxInline, spec.Send.Ops = 0, provider.Ops(work.OpSend)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: maxRingEntries}), spec)
	q.skipTo(1<<16 - 100)
	batch := make([]work.Send, maxRingEntries)
	for i := range batch {
		batch[i] = work.Send{ID: uint64(i), Local: local}
	}
	q.post(batch...)
	q.fetch()
	if got := q.cq.pollAll(); !slices.EqualFunc(got, batch, func(c work.Completion, s work.Send) bool { return c.ID == s.ID }) {
		t.Errorf("%d completions do not match the %d requests", len(got), len(batch))
	}
}

func TestDirectCrossesTheCounterWrap(t *testing.T) {
	r := newRig(t)
	spec := qpSpec(2)
	spec.RecvCQ = r.newCQ(provider.CQSpec{Size: 1}).CQ
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 1}), spec)
	q.skipTo(1<<16 - 3)
	d, err := q.TakeOver()
	r.check(err)
	for block := d.Head; block < 1<<16+8; {
		blocks, err := d.Write(block, &work.Send{Inline: make([]byte, 100)})
		r.check(err)
		half := q.page[0x800+*d.NextHalf:]
		d.Ring(block)
		var c work.Completion
		if wqe := q.fetch()[0]; !d.Poll(&c) || c.ID != uint64(uint16(block)) || !slices.Equal(half[:len(wqe)], wqe) {
			t.Fatalf("block %#x: polled %+v, and the register has %x", block, c, half[:len(wqe)])
		}
		block += blocks
	}
}
