package shmem_test

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Every wait of every short collective is canceled, in whichever round or pass it comes.
func TestShortCollectivesResume(t *testing.T) {
	const most = 1000
	var canceled atomic.Int64
	run(t, testbed.InProcess(t, 5), 1, scriptHeapSize(most), func(m member) {
		s := newScript(m, 1, most)
		s.do = func(call func(context.Context) error) {
			err := call(newImpatient(m.ctx))
			for ; errors.Is(err, context.Canceled) && m.ctx.Err() == nil; err = call(newImpatient(m.ctx)) {
				canceled.Add(1)
				runtime.Gosched()
			}
			must(err)
		}
		s.run(48)
	})
	if canceled.Load() == 0 {
		t.Error("no call was canceled")
	}
}

func TestCanceledCallMustBeRepeated(t *testing.T) {
	tried := make(chan struct{})
	run(t, testbed.Nodes(t, 3), 1, 1<<16, func(m member) {
		dst, src := m.alloc(3*4096), m.alloc(4096)
		testbed.Fill(src.Bytes(), uint64(m.rank))
		if m.rank == 0 {
			defer close(tried)
			expectError(m.AllGather(newImpatient(m.ctx), dst, src), context.Canceled, "all-gather: wait for member 2")
			_, splitErr := m.SplitStrided(m.ctx, 0, 1, 1)
			for _, err := range []error{m.Barrier(m.ctx), splitErr, m.AllGather(m.ctx, dst, src.Slice(0, 8))} {
				expectError(err, uverbs.ErrInvalid, "repeat that call")
			}
			tried <- struct{}{}
			tried <- struct{}{}
		} else {
			<-tried
		}
		must(m.AllGather(m.ctx, dst, src))
		testbed.Check(t, dst.Bytes()[2*4096:], 2)
	})
}

// everyCollective returns a short and a long call of each collective that moves data, and the splits.
func everyCollective(ctx context.Context, h *shmem.Heap, dst, src shmem.Block) (calls []func() error) {
	n := len(h.Members())
	for _, each := range []int{8, src.Len() / n &^ 7} {
		all, one := src.Slice(0, n*each), src.Slice(0, each)
		calls = append(calls,
			func() error { return h.Broadcast(ctx, 0, all) },
			func() error { return h.AllGather(ctx, dst, one) },
			func() error { _, err := h.Collect(ctx, dst, one); return err },
			func() error { return h.AllToAll(ctx, dst, all) },
			func() error { return shmem.AllReduce[int64](ctx, h, all, shmem.Sum) },
			func() error { return shmem.ReduceScatter[int64](ctx, h, dst, all, shmem.Sum) },
		)
	}
	return append(calls,
		func() error { _, err := h.SplitStrided(ctx, 0, 1, 1); return err },
		func() error { _, _, err := h.Split2D(ctx, 2); return err },
	)
}

func expectLoss(err error, rank int) {
	lost, is := errors.AsType[*group.MemberError](err)
	insist(is && lost.Rank == rank, "got %v, want the loss of rank %d", err, rank)
}

// Of six members, only three hear from the one that leaves. The others must learn of it from them.
func TestEveryMemberLearnsWhoHasLeft(t *testing.T) {
	const size, leaver = 24_000, 4
	run(t, testbed.InProcess(t, 6), 1, 2*size, func(m member) {
		dst, src := m.alloc(size), m.alloc(size)
		stayers := value(m.SplitStrided(m.ctx, 0, 1, leaver))
		if m.rank == leaver {
			must(m.group.Close())
			return
		}
		for _, call := range everyCollective(m.ctx, m.Heap, dst, src) {
			err := call()
			expectLoss(err, leaver)
			expectError(err, group.ErrLeft, "")
		}
		if stayers.Rank() >= 0 {
			for _, call := range everyCollective(m.ctx, stayers, dst, src) {
				must(call())
			}
		}
	})
}

func TestTeamOutlivesAMemberOutsideIt(t *testing.T) {
	t.Parallel() // it waits for the retries to run out
	const size, dead = 24_000, 3
	nodes, unplugged := testbed.InProcess(t, 4), make(chan struct{})
	run(t, nodes, 1, 2*size, func(m member) {
		dst, src := m.alloc(size), m.alloc(size)
		survivors := value(m.SplitStrided(m.ctx, 2, -1, 3))
		if m.rank == dead {
			value(m.WaitUntil(m.ctx, dst.Word(0), func(arrived uint64) bool { return arrived == dead }))
			nodes[dead].System.(*sim.Device).Unplug()
			close(unplugged)
			return
		}
		_, _ = m.Add(m.ctx, dead, dst.Word(0), 1) // the answer may go with the member
		<-unplugged
		startErr := m.StartPut(m.ctx, dead, dst, src.Bytes())
		expectLoss(cmp.Or(m.Quiet(m.ctx), startErr), dead)
		for _, call := range everyCollective(m.ctx, m.Heap, dst, src) {
			expectLoss(call(), dead)
		}
		must(survivors.Quiet(m.ctx))
		for _, call := range everyCollective(m.ctx, survivors, dst, src) {
			must(call())
		}
	})
}

// The puppet agrees to a long reduction, and then does no more.
func TestLongCollectiveEndsHalfWay(t *testing.T) {
	for _, cause := range []string{"cancel", "violation"} {
		t.Run(cause, func(t *testing.T) {
			g, p := newPuppet(t)
			ctx, cancel := context.WithCancel(p.ctx)
			defer cancel()
			ended := make(chan error, 2)
			go func() {
				defer close(ended)
				heap, block := p.host(g)
				ended <- shmem.AllReduce[uint8](ctx, heap, block, shmem.Sum)
				ended <- errors.Join(heap.Barrier(p.ctx), heap.Close())
			}()
			p.joinInVersion2(t)
			_, err := p.team.Relay(p.ctx, expect.Unhex("02 04 00 8020 808004"), mesh.Pass{}, nil)
			expect.OK(t, err)
			_, err = p.team.Receive(p.ctx, 0) // the token of the closing barrier
			expect.OK(t, err)
			if cause == "cancel" {
				cancel()
				expect.Error(t, <-ended, context.Canceled, "all-reduce")
				expect.Error(t, <-ended, uverbs.ErrInvalid, "given up half way", "close the heap")
				return
			}
			p.team.Send(0, []byte("no token"))
			expect.Text(t, <-ended, "all-reduce", "member 1")
			expect.Text(t, <-ended, "given up half way", "member 1")
		})
	}
}

// The puppet agrees to a long reduction and dies, so the member's reads find nobody.
func TestMemberDiesAmidTransfers(t *testing.T) {
	t.Parallel()
	for name, patient := range map[string]bool{"waiting": true, "canceling": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g, p := newPuppet(t)
			var (
				heap    *shmem.Heap
				block   shmem.Block
				hosting sync.WaitGroup
			)
			hosting.Go(func() { heap, block = p.host(g) })
			p.joinInVersion2(t)
			hosting.Wait()
			p.team.Send(0, expect.Unhex("08 02 04 00 8020 808004"))
			p.team.Sound(0)
			p.device.Unplug()
			defer func() { expect.OK(t, g.Remove(1)) }() // or closing the group would report the mail that it never took
			if patient {
				expectLoss(shmem.AllReduce[uint8](p.ctx, heap, block, shmem.Sum), 1)
				expect.OK(t, heap.Close())
				return
			}
			err := shmem.AllReduce[uint8](newImpatient(p.ctx), heap, block, shmem.Sum)
			expect.Error(t, err, context.Canceled)
			expect.Error(t, err, shmem.ErrMayComplete)
			expectLoss(heap.Close(), 1)
		})
	}
}
