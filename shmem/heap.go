package shmem

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Heap is one member's handle on a symmetric heap. Each handle uses one lane, and belongs to one team, whose
// members its ranks name and its collectives involve. The team of the handle from [New] has all the members.
//
// Every method is safe for concurrent use. The collectives of one team run one at a time, and those of different teams side by side.
type Heap struct {
	team *team
	lane *lane
}

// heap is what all of a member's handles share.
type heap struct {
	domain  *session.Domain
	region  *uverbs.MR
	version byte  // of the protocol: the newest that all members speak
	oldest  int   // the rank of a member that speaks no newer one
	world   *team // of all members
	// remotes has each member's region, by its rank in the group.
	remotes   map[int]work.Remote
	traffic   []traffic // by lane
	allocator allocator // guarded by the world's turn
	closing   func() error

	mu    sync.Mutex
	teams map[*team]bool // those that are open, or nil once the heap is closed
	// stranded buffers are those of reductions that ended early. Reads may still land in them until the heap is closed.
	stranded []*bufpool.Buffer
}

// ErrMayComplete accompanies a context's error if the device goes on with a transfer or an atomic after the call has returned. Quiet waits for it.
var ErrMayComplete = session.ErrMayComplete

var errClosed = fault.Explain(uverbs.ErrClosed, "the heap is closed")

// New creates a heap of size bytes on each of the group's present members, and returns a handle that uses
// lane 0. It is a collective. The memory is locked, and any of those members can change all of it.
// The members must have the same byte order.
func New(ctx context.Context, g *group.Group, size int) (*Heap, error) {
	h, err := newHeap(ctx, g, size)
	if err != nil {
		return nil, fmt.Errorf("create a symmetric heap of %d bytes: %w", size, err)
	}
	return h.world.handles[0], nil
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
	terms := binary.BigEndian.AppendUint64([]byte{firstVersion}, uint64(size))
	everyone, offers, err := founders.Found(ctx, append(terms, newestVersion))
	if err != nil {
		return nil, err
	}
	ranks := everyone.Ranks()
	if err := compareOffers(ranks, offers, len(terms)); err != nil {
		everyone.Release()
		return nil, err
	}
	h := &heap{domain: m.Domain(), version: newestVersion, traffic: make([]traffic, m.Lanes()), allocator: newAllocator(size)}
	for i, offer := range offers {
		if len(offer) == len(terms) || offer[len(terms)] < newestVersion {
			h.version, h.oldest = firstVersion, ranks[i]
		}
	}
	h.closing = sync.OnceValue(h.close)
	if err := h.exchangeRegions(ctx, everyone, size); err != nil {
		everyone.Release()
		return nil, errors.Join(err, h.closing())
	}
	h.world = h.newTeam(everyone, ranks, ranks, slices.Index(ranks, m.Rank()))
	h.teams = map[*team]bool{h.world: true}
	return h, nil
}

// exchangeRegions allocates this member's memory, and learns where that of the others is.
// It takes part even if the allocation fails, so that the others fail too.
func (h *heap) exchangeRegions(ctx context.Context, everyone *mesh.Team, size int) error {
	var mine []byte
	region, allocErr := h.domain.PD().Alloc(size, uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RemoteAtomic)
	if allocErr == nil {
		h.region = region
		mine, _ = region.Remote().MarshalBinary() // which never fails
	}
	offers, err := everyone.Gather(ctx, mine)
	if err := cmp.Or(allocErr, err); err != nil {
		return err
	}
	h.remotes = make(map[int]work.Remote, len(offers))
	for i, rank := range everyone.Ranks() {
		if len(offers[i]) == 0 {
			return &group.MemberError{Rank: rank, Err: errors.New("it could not allocate its heap; see its own error")}
		}
		var remote work.Remote
		err := remote.UnmarshalBinary(offers[i])
		if err != nil || remote.Len != uint64(size) {
			return everyone.Expel(rank, mesh.Violation("it offers no region of %d bytes", size))
		}
		h.remotes[rank] = remote
	}
	return nil
}

// Lane returns the handle, of the same heap and team, whose transfers, atomics, Fence and Quiet use the
// given lane, modulo the group's number of lanes. Lanes do not wait for each other, so each busy goroutine can have its own.
func (h *Heap) Lane(number int) *Heap {
	handles := h.team.handles
	return handles[(number%len(handles)+len(handles))%len(handles)]
}

// Close closes the heap, with all its lanes and teams. It ends this member's waits, lets its transfers finish,
// and takes away the others' access to its memory, which this member can still read. Close is not
// a collective: call Barrier first, since a transfer to a closed heap fails the group. It returns
// the error of a non-blocking transfer that no Quiet or collective has reported.
//
// On a handle that came from a split, Close closes only that team, and returns nil. The teams that were split
// from it stay open, and the transfers that were started through it go on.
func (h *Heap) Close() error {
	t := h.team
	if t == t.heap.world {
		return t.heap.closing()
	}
	t.interrupt(errTeamClosed)
	t.release()
	return nil
}

func (h *heap) close() (err error) {
	h.mu.Lock()
	teams := slices.Collect(maps.Keys(h.teams))
	h.teams = nil
	h.mu.Unlock()
	for _, t := range teams {
		t.interrupt(errClosed)
	}
	for _, t := range teams {
		t.release()
	}
	for i := range h.traffic {
		err = cmp.Or(err, h.traffic[i].finish())
	}
	for _, buffer := range h.stranded {
		buffer.Release()
	}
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
