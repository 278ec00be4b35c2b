package shmem

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/work"
)

// ErrFull means that no free range of the heap is large enough.
var ErrFull = errors.New("the symmetric heap is full")

// A call is a collective and its arguments, which the members compare before they act.
// So one member's mistake is an error for all, and not a hang or a heap that differs.
type call struct {
	kind     byte
	block    Block
	argument uint64
}

const (
	callAlloc = 1 + iota
	callFree
	callBroadcast
	callReduce

	callSize = 26
	// shortData is the most that travels with the call itself, which spares a second step.
	shortData = 1024
)

func (c call) bytes() []byte {
	b := []byte{wireVersion, c.kind}
	for _, field := range [...]uint64{uint64(c.block.offset), uint64(c.block.size), c.argument} {
		b = binary.BigEndian.AppendUint64(b, field)
	}
	return b
}

// sameCall returns an error unless all the offers start with the same size bytes.
func sameCall(team *mesh.Team, offers [][]byte, size int) error {
	ranks := team.Ranks()
	for i, offer := range offers {
		if len(offer) > 0 && offer[0] != wireVersion {
			return fault.Explain(session.ErrProtocol, "rank %d speaks version %d of the heap's protocol, and this member version %d; upgrade the older", ranks[i], offer[0], wireVersion)
		}
	}
	for i, offer := range offers {
		if len(offer) < size || len(offers[0]) < size || !bytes.Equal(offer[:size], offers[0][:size]) {
			return fault.Invalid("ranks %d and %d differ in this collective call or its arguments; all must make the same", ranks[0], ranks[i])
		}
	}
	return nil
}

// inTurn runs a collective, once this member's non-blocking transfers on all lanes have completed.
func (h *heap) inTurn(ctx context.Context, name string, run func() error) error {
	err := h.takeTurn(ctx)
	if err == nil {
		defer func() { <-h.turn }()
		err = h.quietAll(ctx)
	}
	if err == nil {
		err = run()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

func (h *heap) takeTurn(ctx context.Context) error {
	select {
	case h.turn <- struct{}{}: // which costs far less than the select below
		return nil
	default:
	}
	select {
	case h.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (h *heap) quietAll(ctx context.Context) error {
	if h.closed.Load() {
		return errClosed
	}
	err := h.broken
	for i := 0; i < len(h.views) && err == nil; i++ {
		if err = h.views[i].lane.quiet(ctx); err != nil {
			err = cmp.Or(h.team.Err(), err)
		}
	}
	return err
}

// agree returns each member's data once all have made the same call. If ctx ends first, the same call can be repeated.
func (h *heap) agree(ctx context.Context, c call, data []byte) ([][]byte, error) {
	offers, err := h.team.Gather(ctx, append(c.bytes(), data...))
	if err == nil {
		err = sameCall(h.team, offers, callSize)
	}
	if err != nil {
		return nil, err
	}
	for i := range offers {
		offers[i] = offers[i][callSize:]
	}
	return offers, nil
}

// agreeOn is agree for a call on a block. It takes part even if the block is bad, so that the others fail too.
func (h *heap) agreeOn(ctx context.Context, c call, data []byte) ([][]byte, error) {
	blockErr := h.checkBlock(c.block)
	if blockErr != nil {
		c.block, data = Block{}, nil
	}
	offers, err := h.agree(ctx, c, data)
	return offers, cmp.Or(blockErr, err)
}

// midway notes that a collective was given up after the others began to count on this member.
func (h *heap) midway(err error) error {
	if err != nil {
		h.broken = fault.Explain(cmp.Or(h.team.Err(), fault.ErrInvalid), "an earlier collective was given up half way (%v); close the heap and make another", err)
	}
	return err
}

// Alloc allocates a zeroed block on every member. It starts on a multiple of 64 bytes.
func (h *Heap) Alloc(ctx context.Context, size int) (block Block, err error) {
	err = h.heap.inTurn(ctx, fmt.Sprintf("allocate %d bytes", size), func() error {
		if _, err := h.heap.agree(ctx, call{kind: callAlloc, argument: uint64(size)}, nil); err != nil {
			return err
		}
		offset, serial, err := h.heap.allocator.alloc(size)
		if err == nil {
			block = Block{heap: h.heap, offset: offset, size: size, allocation: &allocation{serial: serial}}
		}
		return err
	})
	return block, err
}

// Free frees a block that Alloc returned, once every member has called it.
func (h *Heap) Free(ctx context.Context, block Block) error {
	return h.heap.inTurn(ctx, "free a block", func() error {
		var serial uint64
		if block.allocation != nil {
			serial = block.allocation.serial
		}
		if _, err := h.heap.agreeOn(ctx, call{kind: callFree, block: block, argument: serial}, nil); err != nil {
			return err
		}
		freed, err := h.heap.allocator.free(block.offset, serial)
		if err != nil {
			return err
		}
		block.allocation.freed.Store(true)
		// Zeroing at Alloc could wipe out the first put of a member that is quicker.
		clear(h.heap.region.Bytes()[freed.start:freed.end])
		return nil
	})
}

// Barrier returns once every member has called it, and all the transfers that they started
// before, on any lane, have completed. If ctx ends first, the next call goes on with the same barrier.
func (h *Heap) Barrier(ctx context.Context) error {
	return h.heap.inTurn(ctx, "barrier", func() error { return h.heap.team.Barrier(ctx) })
}

// Broadcast copies the root's block to the same block of every other member.
func (h *Heap) Broadcast(ctx context.Context, root int, block Block) error {
	s := h.heap
	return s.inTurn(ctx, "broadcast", func() error {
		var data []byte
		if s.rank == root && block.size <= shortData {
			data = block.Bytes()
		}
		offers, err := s.agreeOn(ctx, call{kind: callBroadcast, block: block, argument: uint64(root)}, data)
		rootIndex := slices.Index(s.team.Ranks(), root)
		switch {
		case err != nil:
			return err
		case rootIndex < 0:
			return fault.Invalid("the root, rank %d, is not one of the heap's members", root)
		case block.size > shortData:
			return s.midway(h.lane.relayDownTree(ctx, rootIndex, block))
		case len(offers[rootIndex]) != block.size:
			return s.team.Expel(root, mesh.Violation("it broadcast %d bytes for a block of %d", len(offers[rootIndex]), block.size))
		case s.rank != root:
			copy(block.Bytes(), offers[rootIndex])
		}
		return nil
	})
}

// relayDownTree doubles the number of members that have the block in each step.
func (l *lane) relayDownTree(ctx context.Context, rootIndex int, block Block) error {
	h := l.heap
	ranks := h.team.Ranks()
	n := len(ranks)
	position := (slices.Index(ranks, h.rank) - rootIndex + n) % n
	for holders := 1; holders < n; holders *= 2 {
		switch {
		case position >= holders && position < 2*holders:
			if _, err := h.team.Receive(ctx, ranks[(position-holders+rootIndex)%n]); err != nil {
				return err
			}
		case position < holders && position+holders < n:
			child := ranks[(position+holders+rootIndex)%n]
			if err := l.transfer(ctx, work.OpWrite, child, block, block.Bytes()); err != nil {
				return err
			}
			h.team.Promise(child, nil)
		}
	}
	return nil
}
