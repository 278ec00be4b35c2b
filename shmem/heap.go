// Package shmem is a symmetric heap over a group, in the manner of OpenSHMEM. Every
// member has a heap of the same size, and allocates the same blocks in it, so a [Block]
// names a range of any member's memory: to put to, get from or change atomically, without
// involving that member's program.
//
// New, Alloc, Free, Barrier, Broadcast and AllReduce are collective: all members call
// them in the same order, with the same arguments. Every method is safe for concurrent use.
//
// A member that fails makes the others' calls return a *group.MemberError. Cancelling a
// transfer of registered memory that the device has begun ends its lane, and so counts as a failure. Any other
// transfer or atomic that has begun goes on as a non-blocking one, and its error matches [ErrMayComplete].
package shmem

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Heap is one member's part of a symmetric heap, seen through one lane.
type Heap struct {
	heap *heap
	lane *lane
}

// heap is what the views through all lanes share.
type heap struct {
	rank    int
	team    *mesh.Team
	region  *uverbs.MR
	views   []*Heap
	closed  atomic.Bool
	closing func() error

	turn      chan struct{} // held during a collective; it guards the rest
	allocator allocator
	broken    error
}

// wireVersion starts everything that heaps say to each other.
const wireVersion = 1

// ErrMayComplete accompanies a context's error if only the wait for a transfer or an atomic was given up. Quiet waits for it.
var ErrMayComplete = session.ErrMayComplete

var errClosed = fault.Explain(uverbs.ErrClosed, "the heap is closed")

// New creates a heap of size bytes on each of the group's present members, and returns
// its view through lane 0. The memory is locked, and any of those members can change all of it.
func New(ctx context.Context, g *group.Group, size int) (*Heap, error) {
	h, err := newHeap(ctx, g, size)
	if err != nil {
		return nil, fmt.Errorf("create a symmetric heap of %d bytes: %w", size, err)
	}
	return h.views[0], nil
}

func newHeap(ctx context.Context, g *group.Group, size int) (*heap, error) {
	if g == nil {
		return nil, fault.Invalid("the group is nil")
	}
	m := mesh.Of(g)
	founders, err := m.Team("shmem", nil)
	if err != nil {
		return nil, err
	}
	// The size is agreed on before there is a region, so that a cancelled call can be repeated.
	terms := binary.BigEndian.AppendUint64([]byte{wireVersion}, uint64(size))
	team, offers, err := founders.Found(ctx, terms)
	if err != nil {
		return nil, err
	}
	if err := sameCall(team, offers, len(terms)); err != nil {
		team.Release()
		return nil, err
	}
	h := &heap{rank: m.Rank(), team: team, turn: make(chan struct{}, 1), allocator: newAllocator(size)}
	h.closing = sync.OnceValue(h.close)
	remotes, err := h.exchangeRegions(ctx, m.Domain().PD(), size)
	if err != nil {
		return nil, errors.Join(err, h.closing())
	}
	for number := range m.Lanes() {
		h.views = append(h.views, &Heap{heap: h, lane: newLane(h, number, remotes)})
	}
	return h, nil
}

// exchangeRegions takes part even if this member has no memory, so that the others learn of it.
func (h *heap) exchangeRegions(ctx context.Context, pd *uverbs.PD, size int) ([]work.Remote, error) {
	var mine []byte
	region, allocErr := pd.Alloc(size, uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RemoteAtomic)
	if allocErr == nil {
		h.region = region
		mine, _ = region.Remote().MarshalBinary() // which never fails
	}
	offers, err := h.team.Gather(ctx, mine)
	if err := cmp.Or(allocErr, err); err != nil {
		return nil, err
	}
	remotes := make([]work.Remote, len(offers))
	for i, rank := range h.team.Ranks() {
		if len(offers[i]) == 0 {
			return nil, &group.MemberError{Rank: rank, Err: errors.New("it could not allocate its heap; see its own error")}
		}
		if remotes[i].UnmarshalBinary(offers[i]) != nil || remotes[i].Len != uint64(size) {
			return nil, h.team.Expel(rank, mesh.Violation("it offers no region of %d bytes", size))
		}
	}
	return remotes, nil
}

// Rank returns this member's rank.
func (h *Heap) Rank() int { return h.heap.rank }

// Members returns the ranks that share the heap, in ascending order.
func (h *Heap) Members() []int { return slices.Clone(h.heap.team.Ranks()) }

// Lane returns the view of the same heap whose transfers, atomics, Fence and Quiet use
// the given lane, modulo the group's number of lanes. Lanes do not wait for each other.
func (h *Heap) Lane(number int) *Heap {
	views := h.heap.views
	return views[(number%len(views)+len(views))%len(views)]
}

// Close closes the heap, on all lanes. It ends this member's waits, lets its transfers finish,
// and withdraws its memory, which stays readable here. It is not collective: call Barrier
// first, since a transfer to a closed heap fails the group. It returns the error of a
// non-blocking transfer that no Quiet or collective has reported.
func (h *Heap) Close() error { return h.heap.closing() }

func (h *heap) close() error {
	h.closed.Store(true)
	h.team.EndWaits(errClosed) // transfers are left to finish, since cancelling one could fail the group
	h.turn <- struct{}{}
	defer func() { <-h.turn }()
	var err error
	for _, view := range h.views {
		err = cmp.Or(err, view.lane.finish())
	}
	h.team.Release()
	if h.region != nil {
		err = errors.Join(err, h.region.Close())
	}
	return err
}

// wrap names the operation and its target in an error.
func wrap(err error, op string, rank int) error {
	if err == nil {
		return nil
	}
	return atRank(err, op, rank)
}

func atRank(err error, op string, rank int) error {
	return fmt.Errorf("%s at rank %d: %w", op, rank, err)
}
