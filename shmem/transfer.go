package shmem

import (
	"context"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// Put copies src to the start of a member's block, and returns when it is there. src
// may be any memory. It is copied on the way, unless it is in the heap or in another region of the group's PD.
func (h *Heap) Put(ctx context.Context, rank int, dst Block, src []byte) error {
	return wrap(h.lane.transfer(ctx, work.OpWrite, rank, dst, src), "put", rank)
}

// Get fills dst from the start of a member's block.
func (h *Heap) Get(ctx context.Context, rank int, src Block, dst []byte) error {
	return wrap(h.lane.transfer(ctx, work.OpRead, rank, src, dst), "get", rank)
}

// StartPut begins a Put, and waits only until the send queue has a slot for it. The caller
// must not change src until Quiet has returned, even after an error.
func (h *Heap) StartPut(ctx context.Context, rank int, dst Block, src []byte) error {
	return wrap(h.lane.start(ctx, work.OpWrite, rank, dst, src), "start a put", rank)
}

// StartGet begins a Get, and waits only until the send queue has a slot for it. The caller
// must not touch dst until Quiet has returned, even after an error.
func (h *Heap) StartGet(ctx context.Context, rank int, src Block, dst []byte) error {
	return wrap(h.lane.start(ctx, work.OpRead, rank, src, dst), "start a get", rank)
}

// Quiet waits for the transfers that were started on this lane before the call, by any team. It returns
// the first error of any such transfer to a member of h's team. If it returns ctx's error, they are still under way.
func (h *Heap) Quiet(ctx context.Context) error {
	if err := h.lane.quiet(ctx); err != nil {
		return fmt.Errorf("quiet: %w", err)
	}
	return nil
}

// Fence orders all that was started on this lane before the call ahead of all that is started after it.
// It waits as Quiet does, and returns the same errors. Only waiting orders puts on a fabric with
// adaptive routing, where a later put can overtake an earlier one.
func (h *Heap) Fence(ctx context.Context) error {
	if err := h.lane.quiet(ctx); err != nil {
		return fmt.Errorf("fence: %w", err)
	}
	return nil
}

// A Signal says how PutSignal changes its word.
type Signal uint8

// The signals.
const (
	SignalSet Signal = iota
	SignalAdd
)

// PutSignal is Put followed by an atomic Set or Add of value on the member's word. A member
// that sees the word change, for example with WaitUntil, also sees the data.
func (h *Heap) PutSignal(ctx context.Context, rank int, dst Block, src []byte, word Block, signal Signal, value uint64) error {
	err := h.team.checkWord(word)
	if err == nil && signal > SignalAdd {
		err = fault.Invalid("signal %d is neither SignalSet nor SignalAdd", signal)
	}
	if err == nil {
		// Only the put's completion keeps the signal from overtaking it under adaptive routing.
		err = h.lane.transfer(ctx, work.OpWrite, rank, dst, src)
	}
	if err == nil && signal == SignalAdd {
		_, err = h.lane.atomic(ctx, work.OpFetchAdd, rank, word, value, 0)
	} else if err == nil {
		_, err = h.lane.update(ctx, rank, word, func(uint64) uint64 { return value })
	}
	return wrap(err, "put with signal", rank)
}
