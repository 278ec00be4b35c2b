package shmem

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/work"
)

// atomic goes through the device even for this member's own words, because
// the device's atomics are not atomic against the CPU's.
func (l *lane) atomic(ctx context.Context, op work.Op, rank int, word Block, operand, compare uint64) (uint64, error) {
	l.inUse.RLock()
	defer l.inUse.RUnlock()
	if err := l.team.checkWord(word); err != nil {
		return 0, err
	}
	to, remote, err := l.target(rank, word, wordSize)
	if err != nil {
		return 0, err
	}
	old, err := to.conn.Atomic(ctx, op, remote, operand, compare)
	if err != nil {
		return 0, l.blame(to, err)
	}
	return old, nil
}

// update implements the atomics that devices lack, by repeating a compare-swap. A failed attempt returns the value for the next to expect.
func (l *lane) update(ctx context.Context, rank int, word Block, change func(old uint64) uint64) (uint64, error) {
	for guess := uint64(0); ; {
		old, err := l.atomic(ctx, work.OpCompareSwap, rank, word, change(guess), guess)
		if err != nil || old == guess {
			return old, err
		}
		guess = old
	}
}

// Add adds delta to a member's word, and returns its old value. Like the other atomics, it is
// atomic against those of every member, the owner included, but not against Put or the CPU.
func (h *Heap) Add(ctx context.Context, rank int, word Block, delta uint64) (old uint64, err error) {
	old, err = h.lane.atomic(ctx, work.OpFetchAdd, rank, word, delta, 0)
	return old, wrap(err, "atomic add", rank)
}

// Fetch returns a member's word.
func (h *Heap) Fetch(ctx context.Context, rank int, word Block) (uint64, error) {
	value, err := h.lane.atomic(ctx, work.OpFetchAdd, rank, word, 0, 0)
	return value, wrap(err, "atomic fetch", rank)
}

// CompareSwap stores swap in a member's word if that equals compare, and returns its old value.
func (h *Heap) CompareSwap(ctx context.Context, rank int, word Block, compare, swap uint64) (old uint64, err error) {
	old, err = h.lane.atomic(ctx, work.OpCompareSwap, rank, word, swap, compare)
	return old, wrap(err, "compare-swap", rank)
}

// Swap stores value in a member's word, and returns its old value. Swap, Set, And, Or and
// Xor repeat a compare-swap until it succeeds, which takes two round trips without contention.
func (h *Heap) Swap(ctx context.Context, rank int, word Block, value uint64) (old uint64, err error) {
	old, err = h.lane.update(ctx, rank, word, func(uint64) uint64 { return value })
	return old, wrap(err, "atomic swap", rank)
}

// Set stores value in a member's word.
func (h *Heap) Set(ctx context.Context, rank int, word Block, value uint64) error {
	_, err := h.Swap(ctx, rank, word, value)
	return err
}

// And clears the bits of a member's word that mask lacks, and returns its old value.
func (h *Heap) And(ctx context.Context, rank int, word Block, mask uint64) (old uint64, err error) {
	old, err = h.lane.update(ctx, rank, word, func(old uint64) uint64 { return old & mask })
	return old, wrap(err, "atomic and", rank)
}

// Or sets the bits of mask in a member's word, and returns its old value.
func (h *Heap) Or(ctx context.Context, rank int, word Block, mask uint64) (old uint64, err error) {
	old, err = h.lane.update(ctx, rank, word, func(old uint64) uint64 { return old | mask })
	return old, wrap(err, "atomic or", rank)
}

// Xor flips the bits of mask in a member's word, and returns its old value.
func (h *Heap) Xor(ctx context.Context, rank int, word Block, mask uint64) (old uint64, err error) {
	old, err = h.lane.update(ctx, rank, word, func(old uint64) uint64 { return old ^ mask })
	return old, wrap(err, "atomic xor", rank)
}

// WaitUntil waits until this member's word satisfies done, and returns that value. A remote write
// raises no event, so WaitUntil polls: without a pause for 50 µs, and then with pauses that grow to 1 ms.
// It fails if a member of the team fails, or once all the others have left the group.
func (h *Heap) WaitUntil(ctx context.Context, word Block, done func(value uint64) bool) (uint64, error) {
	const longestPause = time.Millisecond
	if err := h.team.checkWord(word); err != nil {
		return 0, fmt.Errorf("wait for a word: %w", err)
	}
	watched := &View[uint64](word)[0]
	var (
		err   error
		pace  spin.Pace
		pause time.Duration
	)
	for {
		// The word is read once more after an error, since a member may write it and then leave.
		if value := atomic.LoadUint64(watched); done(value) {
			return value, nil
		} else if err != nil {
			return value, fmt.Errorf("wait for a word: %w", err)
		}
		if pause == 0 && pace.Again(spin.Default) {
			continue
		}
		err = cmp.Or(h.team.checkWord(word), h.team.deserted(), ctx.Err())
		if err == nil {
			pause = min(max(pause*5/4, spin.Default/4), longestPause)
			time.Sleep(pause)
		}
	}
}

// deserted returns an error if a member has failed, or if all the others have left.
func (t *team) deserted() error {
	var left error
	present := slices.ContainsFunc(t.groupRanks, func(rank int) bool {
		if rank == t.groupRanks[t.self] {
			return false
		}
		left = t.mesh.Gone(rank)
		return left == nil
	})
	if err := t.mesh.Err(); err != nil || present {
		return err
	}
	return left
}
