package shmem

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
)

// ErrFull means that no free range of the heap is large enough.
var ErrFull = errors.New("the symmetric heap is full")

// inTurn runs a collective, after the team's previous one has ended and this member's non-blocking transfers on all lanes have completed.
func (t *team) inTurn(ctx context.Context, name string, run func() error) error {
	err := t.takeTurn(ctx)
	if err == nil {
		defer func() { <-t.turn }()
		err = t.quietAll(ctx)
	}
	if err == nil {
		err = run()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// inTurnIfSpoken is inTurn for a collective that version 1 of the protocol lacks.
func (t *team) inTurnIfSpoken(ctx context.Context, name string, run func() error) error {
	if h := t.heap; h.version == firstVersion {
		return fault.Unsupported("%s: rank %d was built with an older release of pureverbs, which lacks this call; upgrade it", name, h.oldest)
	}
	return t.inTurn(ctx, name, run)
}

func (t *team) takeTurn(ctx context.Context) error {
	select {
	case t.turn <- struct{}{}: // which costs far less than the select below
		return nil
	default:
	}
	select {
	case t.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t *team) quietAll(ctx context.Context) error {
	if why := t.unusable.Load(); why != nil {
		return *why
	}
	if t.broken != nil {
		return t.broken
	}
	for _, handle := range t.handles {
		if err := handle.lane.quiet(ctx); err != nil {
			return cmp.Or(t.mesh.Err(), err)
		}
	}
	return nil
}

// breakOn passes on the outcome of a long collective's transfers. They cannot be resumed, so an error ends the team's collectives.
func (t *team) breakOn(err error) error {
	if err != nil {
		t.broken = fault.Explain(cmp.Or(t.mesh.Err(), fault.ErrInvalid), "an earlier collective was given up half way (%v); close the %s and make another", err, t.noun())
	}
	return err
}

func (t *team) checkIsWorld() error {
	if t != t.heap.world {
		return fault.Invalid("all members of a heap allocate and free its blocks together; use the handle that New returned, and not a team's")
	}
	return nil
}

// Alloc allocates a zeroed block on every member. The block starts on a multiple of 64 bytes.
// Only the whole heap can allocate, but every team can use its blocks.
func (h *Heap) Alloc(ctx context.Context, size int) (block Block, err error) {
	t := h.team
	err = t.inTurn(ctx, fmt.Sprintf("allocate %d bytes", size), func() error {
		if err := t.checkIsWorld(); err != nil {
			return t.refuse(ctx, err)
		}
		if _, err := t.agree(ctx, callOn(callAlloc, Block{}, uint64(size)), mesh.Pass{}, nil); err != nil {
			return err
		}
		offset, serial, err := t.heap.allocator.alloc(size)
		if err == nil {
			block = Block{heap: t.heap, offset: offset, size: size, allocation: &allocation{serial: serial}}
		}
		return err
	})
	return block, err
}

// Free frees a block that Alloc returned, once every member of the heap has called it.
func (h *Heap) Free(ctx context.Context, block Block) error {
	t := h.team
	return t.inTurn(ctx, "free a block", func() error {
		if err := cmp.Or(t.checkIsWorld(), t.checkBlock(block)); err != nil {
			return t.refuse(ctx, err)
		}
		serial := block.allocation.serial
		if _, err := t.agree(ctx, callOn(callFree, block, serial), mesh.Pass{}, nil); err != nil {
			return err
		}
		freed, err := t.heap.allocator.free(block.offset, serial)
		if err != nil {
			return err
		}
		block.allocation.freed.Store(true)
		// Zeroing at Alloc could wipe out the first put of a member that is quicker.
		clear(t.heap.region.Bytes()[freed.start:freed.end])
		return nil
	})
}

// Barrier returns once every member of the team has called it, and all the transfers that they started
// before, on any lane, have completed. If ctx ends first, the next call goes on with the same barrier.
func (h *Heap) Barrier(ctx context.Context) error {
	t := h.team
	return t.inTurn(ctx, "barrier", func() error { return t.mesh.Barrier(ctx) })
}
