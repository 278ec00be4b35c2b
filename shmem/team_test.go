package shmem_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Each member in turn makes each other call. Most of the five never hear from it directly.
func TestMismatchReachesEveryMember(t *testing.T) {
	const size = 20_000
	run(t, testbed.InProcess(t, 5), 1, 3*size, func(m member) {
		dst, src := m.alloc(size), m.alloc(size)
		team := value(m.SplitStrided(m.ctx, 4, -1, 5))
		for _, heap := range []*shmem.Heap{m.Heap, team} {
			calls := everyCollective(m.ctx, heap, dst, src)
			for i, call := range calls {
				if m.rank == i%m.size {
					expectError(calls[(i+1)%len(calls)](), uverbs.ErrInvalid, "differ in this collective call")
				} else {
					expectError(call(), uverbs.ErrInvalid, "differ in this collective call")
				}
				must(call())
			}
		}
	})
}

func TestBarrierAgainstAnotherCallFailsTheGroup(t *testing.T) {
	var split sync.WaitGroup
	split.Add(4)
	run(t, testbed.InProcess(t, 4), 1, 64, func(m member) {
		block, team := m.alloc(8), value(m.SplitStrided(m.ctx, 3, -1, 4))
		split.Done()
		split.Wait()
		if m.rank == 1 {
			_, named := errors.AsType[*group.MemberError](team.Barrier(m.ctx))
			insist(named, "the barrier names no member")
		} else {
			err := shmem.AllReduce[int64](m.ctx, team, block, shmem.Sum)
			insist(err != nil && m.ctx.Err() == nil, "the reduction gives %v", err)
		}
	})
}

func TestBadArgumentsAreNamed(t *testing.T) {
	run(t, testbed.Nodes(t, 3), 1, 4096, func(m member) {
		a, b, ctx := m.alloc(96), m.alloc(96), m.ctx
		team := value(m.SplitStrided(ctx, 0, 1, 3))
		split := func(start, stride, size int) error { _, err := m.SplitStrided(ctx, start, stride, size); return err }
		collect := func(dst, src shmem.Block) error { _, err := m.Collect(ctx, dst, src); return err }
		_, allocErr := team.Alloc(ctx, 8)
		for _, c := range []struct {
			err    error
			phrase string
		}{
			{allocErr, "the handle that New returned"},
			{team.Free(ctx, a), "the handle that New returned"},
			{team.Put(ctx, 3, a, nil), "rank 3: that is not one of the team's members"},
			{team.Broadcast(ctx, -1, a), "rank -1"},
			{m.AllGather(ctx, a, b.Slice(0, 33)), "too few for 33 bytes from each of 3"},
			{m.AllGather(ctx, a, a.Slice(1, 33)), "overlaps"},
			{m.AllGather(ctx, a, shmem.Block{}), "zero Block"},
			{collect(a, b.Slice(0, 32+m.rank)), "too few"},
			{collect(a, a.Slice(0, 1)), "overlap"},
			{m.AllToAll(ctx, a, b.Slice(0, 95)), "do not divide equally among 3"},
			{m.AllToAll(ctx, a.Slice(0, 95), b), "fewer than the 96"},
			{m.AllToAll(ctx, a, a), "overlap"},
			{shmem.ReduceScatter[int64](ctx, m.Heap, a, b.Slice(0, 88), shmem.Sum), "11 numbers"},
			{shmem.ReduceScatter[int64](ctx, m.Heap, a.Slice(0, 24), b, shmem.Sum), "fewer than the 32"},
			{shmem.ReduceScatter[int64](ctx, m.Heap, a.Slice(4, 96), b, shmem.Sum), "aligned"},
			{shmem.ReduceScatter[int64](ctx, m.Heap, b.Slice(8, 96), b, shmem.Sum), "overlaps"},
			{shmem.ReduceScatter[int64](ctx, m.Heap, a, b, 9), "reduction 9"},
			{split(0, 1, 0), "at least one"},
			{split(0, 0, 2), "stride of 0"},
			{split(1, 1, 3), "do not all lie"},
			{split(1, -1, 3), "do not all lie"},
			{split(3, 1, 1), "do not all lie"},
			{split(0, math.MinInt, 3), "do not all lie"},
			{split(0, 1, math.MaxInt), "do not all lie"},
		} {
			expectError(c.err, uverbs.ErrInvalid, c.phrase)
		}
		// Only rank 0 passes its own part.
		expectError(m.AllGather(ctx, a, a.Slice(0, 32)), uverbs.ErrInvalid, []string{"refused", "own part", "own part"}[m.rank])
		m.barrier()
	})
}

func TestLifeOfATeam(t *testing.T) {
	run(t, testbed.Nodes(t, 2), 1, 64, func(m member) {
		word := m.alloc(8)
		parent := value(m.SplitStrided(m.ctx, 0, 1, 2))
		child, alone := value(parent.SplitStrided(m.ctx, 1, -1, 2)), value(parent.SplitStrided(m.ctx, 1, 0, 1))
		if m.rank == 0 {
			insist(alone.Rank() == -1 && len(alone.Members()) == 0 && m.Translate(1, alone) == -1, "an outsider has rank %d of %v", alone.Rank(), alone.Members())
			_, waitErr := alone.WaitUntil(m.ctx, word, nil)
			_, _, splitErr := alone.Split2D(m.ctx, 1)
			for _, err := range []error{alone.Barrier(m.ctx), alone.Lane(1).Put(m.ctx, 0, word, nil), waitErr, splitErr} {
				expectError(err, uverbs.ErrInvalid, "not in the team")
			}
		}
		must(errors.Join(alone.Close(), parent.Close(), parent.Close()))
		expectError(parent.Barrier(m.ctx), uverbs.ErrClosed, "the team is closed")
		expectError(parent.Set(m.ctx, 0, word, 1), uverbs.ErrClosed, "the team is closed")
		must(child.Barrier(m.ctx))

		if m.rank == 0 {
			ctx, ended := &watched{Context: context.WithoutCancel(m.ctx), waiting: make(chan struct{})}, make(chan error, 1)
			go func() { ended <- child.Broadcast(ctx, 0, word) }()
			<-ctx.waiting
			must(m.Close())
			expectError(<-ended, uverbs.ErrClosed, "broadcast: the heap is closed")
		}
		must(m.group.Barrier(m.ctx))
	})
}

func TestTeamsWorkSideBySide(t *testing.T) {
	const most = 20_000
	run(t, testbed.InProcess(t, 6), 1, 2*scriptHeapSize(most)+64, func(m member) {
		row, column, err := m.Split2D(m.ctx, 3)
		must(err)
		x, y := m.rank%3, m.rank/3*3
		across, down := newScript(m, 1, most), newScript(m, 2, most)
		ended := make(chan any)
		go func() {
			defer func() { ended <- recover() }()
			across.descend(row, []int{y, y + 1, y + 2}, 24)
		}()
		down.descend(column, []int{x, x + 3}, 24)
		thrown := <-ended
		insist(thrown == nil, "in the row: %v", thrown)
	})
}

func TestRanksWithGaps(t *testing.T) {
	const most = 20_000
	groups := testgroup.Join(t, testbed.InProcess(t, 6), group.Config{})
	stayers := []*group.Group{groups[1], groups[2], groups[4], groups[5]}
	testgroup.Each(t, stayers, func(g *group.Group) error { return errors.Join(g.Remove(0), g.Remove(3)) })
	runIn(t, stayers, scriptHeapSize(most), func(m member) {
		insist(slices.Equal(m.Members(), []int{1, 2, 4, 5}), "the members are %v", m.Members())
		newScript(m, 1, most).run(36)
	})
}

// A reduction whose shares exceed the landing area takes several steps, and more of them if locked memory is short.
func TestReductionInManySteps(t *testing.T) {
	const count = 300_001
	for _, short := range []bool{false, true} {
		nodes := testbed.InProcess(t, 3)
		run(t, nodes, 1, 8*count+64, func(m member) {
			if short {
				// With no locked memory left on one member, all get an error, and can go on.
				block, device := m.alloc(8*count), nodes[m.rank].System.(*sim.Device)
				if m.rank == 1 {
					device.SetLockLimit(1)
					expectError(shmem.AllReduce[int64](m.ctx, m.Heap, block, shmem.Sum), uverbs.ErrMemlock, "all-reduce")
				} else {
					expectError(shmem.AllReduce[int64](m.ctx, m.Heap, block, shmem.Sum), uverbs.ErrInvalid, "refused")
				}
				must(m.Free(m.ctx, block))
				leaveLockedMemory(m, device, 100<<10)
			}
			checkReduction(m, count, shmem.Sum, func(a, b float64) float64 { return a + b })
		})
	}
}

// leaveLockedMemory raises a device's limit until it can just lock some more bytes.
func leaveLockedMemory(m member, device *sim.Device, bytes int) {
	for limit := uint64(bytes); ; limit += uint64(bytes) {
		device.SetLockLimit(limit)
		region, err := m.group.PD().Alloc(bytes, uverbs.LocalWrite)
		if !errors.Is(err, uverbs.ErrMemlock) {
			must(value(region, err).Close())
			return
		}
	}
}
