//go:build kernel

package bench

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/work"
)

// newGroups returns the two members of a group with default settings.
func newGroups(t testing.TB, node *testbed.Node) []*group.Group {
	return testgroup.Join(t, []*testbed.Node{node, node}, group.Config{})
}

func newHeaps(t testing.TB, node *testbed.Node) []*shmem.Heap {
	heaps := make([]*shmem.Heap, 2)
	testgroup.Each(t, newGroups(t, node), func(g *group.Group) (err error) {
		heaps[g.Rank()], err = shmem.New(t.Context(), g, mib)
		return err
	})
	return heaps
}

// newHeapSide has member 0 put to member 1 or get from it. Registered data lies in member 0's part of the same block.
func newHeapSide(t testing.TB, node *testbed.Node, p *plan) side {
	heaps, blocks, ctx := newHeaps(t, node), make([]shmem.Block, 2), t.Context()
	testgroup.Each(t, heaps, func(h *shmem.Heap) (err error) {
		blocks[h.Rank()], err = h.Alloc(ctx, p.memorySize())
		return err
	})
	heap, batch, local, target := heaps[0], p.batch(), slots(p, blocks[0].Bytes()), slots(p, blocks[1].Bytes())
	if p.plain || p.first().inline {
		local = plainSlots(p)
	}
	var remotes []shmem.Block
	for i := range p.slots {
		remotes = append(remotes, blocks[0].Slice(i*p.slotSize, (i+1)*p.slotSize))
	}

	transfer, from, to := (*shmem.Heap).Put, local, target
	switch {
	case p.first().op == work.OpRead:
		transfer, from, to = (*shmem.Heap).Get, target, local
	case batch > 1:
		transfer = (*shmem.Heap).StartPut
	}
	return &callSide{count: p.slots, check: expectCopies(from, to), run: func() error {
		for i := range remotes {
			err := transfer(heap, ctx, 1, remotes[i], local[i])
			if err == nil && batch > 1 && (i+1)%batch == 0 {
				err = heap.Quiet(ctx)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}}
}

type member interface{ Barrier(context.Context) error }

// newBarrierSide counts the work of both members.
func newBarrierSide[M member](t testing.TB, p *plan, members []M) side {
	var (
		ctx     = t.Context()
		entered [2]atomic.Int64
		tasks   []func() error
	)
	for rank, m := range members {
		tasks = append(tasks, func() error {
			for range p.slots {
				number := entered[rank].Add(1)
				if err := m.Barrier(ctx); err != nil {
					return err
				}
				if entered[1-rank].Load() < number {
					return errors.New("a member left a barrier that the other had not entered")
				}
			}
			return nil
		})
	}
	return &callSide{run: together(t, tasks...), count: p.slots, check: func(t testing.TB, laps int) {
		if got, want := entered[0].Load(), int64(laps*p.slots); got != want {
			t.Errorf("there were %d barriers, want %d", got, want)
		}
	}}
}
