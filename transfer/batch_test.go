package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestLargeRequestsUseEveryRail(t *testing.T) {
	onEveryDevice(t, func(t *bed) {
		r := t.newRig(1<<20+13, transfer.Config{Window: 128 << 10})
		r.complete(r.readAll())
		var total uint64
		for _, rail := range railsUp(r.peer) {
			total += rail.Bytes
			if rail.Bytes == 0 {
				t.Errorf("the rail %+v moved nothing", rail)
			}
		}
		if total != uint64(r.far.Len()) {
			t.Errorf("the rails count %d bytes, want %d", total, r.far.Len())
		}
		r.complete(r.writeAll())
	})
}

// The requests cross the ends of regions, change segments and directions, and are sometimes empty or adjacent.
func TestScatteredReadsAndWrites(t *testing.T) {
	onEveryDevice(t, func(t *bed) {
		const size = 400_000
		r := t.newRig(size, transfer.WithRegionsOf(transfer.Config{Window: 64 << 10}, 15))
		locals := []*transfer.Segment{r.near, t.alloc(r.a, "", size)}
		fars := []*transfer.Segment{r.far, t.alloc(r.b, "second", size)}
		remotes := []*transfer.RemoteSegment{r.remote, t.open(r.peer, "second")}
		expect.OK(t, locals[1].Prefer(r.a.devices[1].Name()))
		b := r.peer.NewBatch()
		for seed := range uint64(3) {
			random, want := rand.New(rand.NewPCG(seed, 0)), map[*transfer.Segment][]byte{}
			for i, s := range append(locals, fars...) {
				testbed.Fill(s.Bytes(), 4*seed+uint64(i))
				want[s] = bytes.Clone(s.Bytes())
			}
			expect.OK(t, b.Reset())
			var here, there int
			var read bool
			for from, to := 0, 1; max(from, to) < size-70_000; {
				length := random.IntN([]int{3, 300, 300, 9000, 70_000}[random.IntN(5)]>>(2*seed) + 1)
				if random.IntN(4) == 0 {
					here, there, read = random.IntN(2), random.IntN(2), random.IntN(2) == 0
				}
				local, remote := locals[here].Slice(from, from+length), remotes[there].Slice(to, to+length)
				if read {
					b.Read(local, remote)
					copy(want[locals[here]][from:from+length], want[fars[there]][to:])
				} else {
					b.Write(remote, local)
					copy(want[fars[there]][to:to+length], want[locals[here]][from:])
				}
				from, to = from+length+random.IntN(2), to+length+random.IntN(2)
			}
			expect.OK(t, t.run(b))
			for s, data := range want {
				if !bytes.Equal(s.Bytes(), data) {
					t.Fatalf("seed %d: a segment has wrong bytes", seed)
				}
			}
		}
	})
}

func TestPages(t *testing.T) {
	onEveryDevice(t, func(t *bed) {
		const pages, pageSize, base = 100, 1000, 24
		r := t.newRig(base+pages*pageSize, transfer.Config{})
		random := rand.New(rand.NewPCG(1, 0))
		here, there := random.Perm(pages), random.Perm(pages)
		local, remote := r.near.Slice(0, pages*pageSize), r.remote.Slice(base, r.far.Len())
		testbed.Fill(r.near.Bytes(), 1)
		b := r.peer.NewBatch()
		b.WritePages(remote, there, local, here, pageSize)
		expect.OK(t, t.run(b))
		for i := range pages {
			if !bytes.Equal(r.far.Bytes()[base+there[i]*pageSize:][:pageSize], r.near.Bytes()[here[i]*pageSize:][:pageSize]) {
				t.Fatalf("page %d did not arrive as page %d", here[i], there[i])
			}
		}
		clear(r.near.Bytes())
		expect.OK(t, b.Reset())
		b.ReadPages(local, here, remote, there, pageSize)
		expect.OK(t, t.run(b))
		testbed.Check(t, r.near.Bytes()[:pages*pageSize], 1)

		expect.OK(t, b.Reset())
		b.WritePages(remote, []int{4, 5, 6, 7, 9}, local, []int{0, 1, 2, 8, 9}, pageSize)
		if got := transfer.Requests(b); got != 3 {
			t.Errorf("the pages make %d requests, want 3 after merging", got)
		}
	})
}

func TestMistakesAreReportedWithTheirIndex(t *testing.T) {
	r := newBed(t, ordered).newRig(100, transfer.Config{})
	fixed, err := r.a.Register("", make([]byte, 100), 0)
	expect.OK(t, err)
	_, err = r.b.Register("sealed", make([]byte, 100), 0)
	expect.OK(t, err)
	sealed, foreign := r.open(r.peer, "sealed").Slice(0, 1), r.open(r.dial(r.a, r.b), "far").Slice(0, 1)
	local, remote := r.near.Slice(0, 10), r.remote.Slice(0, 10)
	testbed.Fill(r.near.Bytes(), 1)
	for phrase, test := range map[string]struct {
		add  func(*transfer.Batch)
		want error
	}{
		"has 10 bytes, and its remote one 9": {func(b *transfer.Batch) { b.Write(r.remote.Slice(0, 9), local) }, uverbs.ErrInvalid},
		"bytes 95 to 105 lie outside":        {func(b *transfer.Batch) { b.Write(r.remote.Slice(95, 105), local) }, uverbs.ErrInvalid},
		"bytes -5 to 5 lie outside":          {func(b *transfer.Batch) { b.Write(remote, r.near.Slice(-5, 5)) }, uverbs.ErrInvalid},
		"bytes 9 to 2 lie outside":           {func(b *transfer.Batch) { b.Write(r.remote.Slice(9, 2), r.near.Slice(9, 2)) }, uverbs.ErrInvalid},
		"not from a Segment":                 {func(b *transfer.Batch) { b.Write(transfer.Remote{}, transfer.Local{}) }, uverbs.ErrInvalid},
		"of the batch's engine":              {func(b *transfer.Batch) { b.Write(remote, r.far.Slice(0, 10)) }, uverbs.ErrInvalid},
		"of the batch's peer":                {func(b *transfer.Batch) { b.Write(foreign, r.near.Slice(0, 1)) }, uverbs.ErrInvalid},
		"lacks LocalWrite":                   {func(b *transfer.Batch) { b.Read(fixed.Slice(0, 10), remote) }, uverbs.ErrInvalid},
		"lacks RemoteRead":                   {func(b *transfer.Batch) { b.Read(r.near.Slice(0, 1), sealed) }, transfer.ErrRefused},
		"lacks RemoteWrite":                  {func(b *transfer.Batch) { b.Write(sealed, r.near.Slice(0, 1)) }, transfer.ErrRefused},
		"remote page 3 of 3":                 {func(b *transfer.Batch) { b.WritePages(remote, []int{3}, local, []int{0}, 3) }, uverbs.ErrInvalid},
		"0 local pages with 1":               {func(b *transfer.Batch) { b.WritePages(remote, []int{0}, local, nil, 3) }, uverbs.ErrInvalid},
		"of 0 bytes":                         {func(b *transfer.Batch) { b.WritePages(remote, nil, local, nil, 0) }, uverbs.ErrInvalid},
		"the limit is 4096":                  {func(b *transfer.Batch) { b.Notify(make([]byte, transfer.MaxNotification+1)) }, uverbs.ErrInvalid},
		"second notification":                {func(b *transfer.Batch) { b.Notify(nil); b.Notify(nil) }, uverbs.ErrInvalid},
	} {
		b := r.peer.NewBatch()
		b.Write(remote, local)
		b.Write(r.remote.Slice(10, 20), r.near.Slice(10, 20))
		test.add(b)
		b.Write(remote, local)
		expect.Error(t, b.Submit(), test.want, "request 2", phrase)
		expect.Error(t, b.Wait(r.ctx), test.want, phrase)
	}
	if !bytes.Equal(r.far.Bytes(), make([]byte, 100)) {
		t.Error("a batch with a mistake has moved data")
	}
}

func TestABatchIsReusedAndNotDisturbed(t *testing.T) {
	inProcess(t, func(t *bed) {
		r := t.newRig(1000, patient(transfer.Config{}))
		b := r.writeAll()
		expect.Error(t, b.Wait(t.ctx), uverbs.ErrInvalid, "not been submitted")
		r.complete(b)
		clear(r.far.Bytes())

		heal := r.stall()
		expect.OK(t, b.Submit())
		expect.Error(t, b.Submit(), uverbs.ErrInvalid, "still running")
		expect.Error(t, b.Reset(), uverbs.ErrInvalid, "still running")
		b.Write(r.remote.Slice(0, 1), r.near.Slice(1, 2))
		expired, cancel := context.WithCancel(t.ctx)
		cancel()
		expect.Error(t, b.Wait(expired), context.Canceled)
		heal()
		<-b.Done() // nobody polls
		expect.OK(t, b.Wait(expired))
		testbed.Check(t, r.far.Bytes(), r.seed)
		expect.Error(t, b.Submit(), uverbs.ErrInvalid, "call Reset first")
		expect.OK(t, b.Reset())
		expect.OK(t, t.run(b))
	})
}

func TestSmallBatchOvertakesAHugeOne(t *testing.T) {
	inProcess(t, func(t *bed) {
		r := t.newRig(8<<20, patient(transfer.Config{Window: 64 << 10}))
		huge, small := r.writeAll(), r.peer.NewBatch()
		huge.Notify([]byte("huge"))
		t.alloc(r.b, "note", 1)
		small.Write(t.open(r.peer, "note").Slice(0, 1), r.near.Slice(0, 1))
		small.Notify([]byte("small"))
		heal := r.stall()
		expect.OK(t, huge.Submit())
		expect.OK(t, small.Submit())
		heal()
		if first := t.notification(r.b); string(first.Data) != "small" {
			t.Errorf("the %s batch ended first", first.Data)
		}
		expect.OK(t, huge.Wait(t.ctx))
	})
}

func TestCancelReturnsTheMemory(t *testing.T) {
	inProcess(t, func(t *bed) {
		r := t.newRig(4<<20, patient(transfer.Config{Window: 64 << 10}))
		b := r.writeAll()
		b.Notify(nil)
		heal := r.stall()
		expect.OK(t, b.Submit())
		expired, cancel := context.WithCancel(t.ctx)
		cancel()
		expect.Error(t, b.Cancel(expired), context.Canceled) // its requests are still in flight
		heal()
		expect.OK(t, b.Cancel(t.ctx))
		expect.Error(t, b.Wait(t.ctx), transfer.ErrCanceled)
		if tail := r.far.Bytes()[1<<20:]; !bytes.Equal(tail, make([]byte, len(tail))) {
			t.Error("the batch went on after Cancel")
		}
		r.complete(r.readAll())
		t.noNotification(r.b)
	})
}

func TestBothSidesSubmitFromManyGoroutines(t *testing.T) {
	onEveryDevice(t, func(t *bed) {
		const workers, size = 8, 20_000
		r := t.newRig(workers*size, transfer.Config{Window: 64 << 10})
		home := t.alloc(r.a, "home", workers*size)
		hello := r.peer.NewBatch()
		hello.Notify(nil)
		expect.OK(t, t.run(hello))
		back := t.notification(r.b).From
		homeAtB := t.open(back, "home")
		testbed.Fill(r.near.Bytes(), 1)
		var wg sync.WaitGroup
		for i := range workers {
			wg.Go(func() {
				out, in := r.peer.NewBatch(), back.NewBatch()
				out.Write(r.remote.Slice(i*size, (i+1)*size), r.near.Slice(i*size, (i+1)*size))
				in.Write(homeAtB.Slice(i*size, (i+1)*size), r.far.Slice(i*size, (i+1)*size))
				for range 3 {
					if err := errors.Join(t.run(out), t.run(in)); err != nil {
						t.Error(err)
					}
				}
			})
		}
		wg.Wait()
		testbed.Check(t, home.Bytes(), 1)
	})
}
