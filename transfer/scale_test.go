//go:build !race

package transfer_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
)

func TestAMillionRequests(t *testing.T) {
	t.Parallel()
	const count = 1 << 20
	r := newBed(t, ordered).newRig(count, transfer.Config{})
	testbed.Fill(r.near.Bytes(), 1)
	b := r.peer.NewBatch()
	for i := count; i > 0; i-- {
		b.Write(r.remote.Slice(i-1, i), r.near.Slice(i-1, i))
	}
	expect.OK(t, r.run(b))
	testbed.Check(t, r.far.Bytes(), 1)
}

func TestAReusedBatchAllocatesNothing(t *testing.T) {
	r := newBed(t, ordered).newRig(1<<20, transfer.Config{})
	b := r.peer.NewBatch()
	allocations := testing.AllocsPerRun(20, func() {
		expect.OK(t, b.Reset())
		for at := 0; at < 1<<20; at += 1024 {
			b.Write(r.remote.Slice(at, at+512), r.near.Slice(at, at+512))
		}
		b.Notify(nil)
		expect.OK(t, r.run(b))
		r.notification(r.b)
	})
	if allocations != 0 {
		t.Errorf("a batch allocates %v times", allocations)
	}
}
