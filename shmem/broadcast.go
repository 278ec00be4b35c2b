package shmem

import (
	"context"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/work"
)

// largestForTree is the largest block for which a broadcast saves rounds rather than bytes.
const largestForTree = 16 << 10

// Broadcast copies the root's block to the same block of every other member of the team.
//
// Up to 16 KiB it takes a logarithmic number of rounds. With more data, no member sends or receives more than the block's size.
func (h *Heap) Broadcast(ctx context.Context, root int, block Block) error {
	t := h.team
	return t.inTurn(ctx, "broadcast", func() error {
		source, err := slices.Index(t.ranks, root), t.checkBlock(block)
		if err == nil && source < 0 {
			err = fault.Invalid("the root, rank %d, is not one of the %s's members", root, t.noun())
		}
		if err != nil {
			return t.refuse(ctx, err)
		}
		var pass mesh.Pass
		if t.isShort(block.size) {
			pass = t.giveFrom(source, block)
		}
		parts, err := t.agree(ctx, callOn(callBroadcast, block, uint64(root)), pass, nil)
		switch {
		case err != nil || t.size() == 1:
			return err
		case t.isShort(block.size):
			if t.self != source {
				copy(block.Bytes(), parts[source])
			}
			return nil
		case block.size <= largestForTree || t.heap.version == firstVersion:
			return t.breakOn(h.lane.broadcastDownTree(ctx, source, block))
		}
		return h.lane.broadcastInShares(ctx, source, block)
	})
}

// giveFrom is the pass in which one member gives a block to all.
func (t *team) giveFrom(source int, block Block) mesh.Pass {
	pass := mesh.Pass{Size: func(from, _ int) int {
		if from == source {
			return block.size
		}
		return 0
	}}
	if t.self == source {
		pass.ToAll = block.Bytes()
	}
	return pass
}

// broadcastDownTree doubles the number of members that have the block in each round. An empty message follows each write.
func (l *lane) broadcastDownTree(ctx context.Context, source int, block Block) error {
	t, n := l.team, l.team.size()
	position := (t.self - source + n) % n
	writes := l.newBatch()
	for holders := 1; holders < n; holders *= 2 {
		switch {
		case position >= holders && position < 2*holders:
			if _, err := t.mesh.Receive(ctx, t.groupRanks[(position-holders+source)%n]); err != nil {
				return err
			}
		case position < holders && position+holders < n:
			child := (position + holders + source) % n
			writes.start(ctx, work.OpWrite, child, block, block.Bytes())
			if err := writes.wait(ctx); err != nil {
				return err
			}
			t.mesh.Promise(t.groupRanks[child], nil)
		}
	}
	return nil
}

// broadcastInShares has each receiver read one share of the block from the source, and write it to the other receivers.
func (l *lane) broadcastInShares(ctx context.Context, source int, block Block) error {
	t, n := l.team, l.team.size()
	transfers := l.newBatch()
	if t.self != source {
		share := block.share((t.self-source-1+n)%n, n-1, 1)
		transfers.start(ctx, work.OpRead, source, share, share.Bytes())
		if err := transfers.wait(ctx); err != nil {
			return t.breakOn(err)
		}
		transfers.spread(ctx, share, share.Bytes(), source)
	}
	return transfers.finish(ctx)
}
