package shmem

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A team is some of a heap's members, in an order, with collectives of their own. The code
// names a member by its index in that order, and callers by its entry in ranks.
type team struct {
	heap *heap
	// unusable is the error of every call, once the team is closed, or if this member is not in it.
	unusable atomic.Pointer[error]

	mesh       *mesh.Team // nil if this member is not in the team
	groupRanks []int      // ascending, or descending
	ranks      []int      // the same as groupRanks for the whole heap, and otherwise 0, 1, 2 and so on
	self       int        // this member's index, or -1
	handles    []*Heap    // by lane

	turn   chan struct{} // held during a collective; it guards broken
	broken error         // why the team can run no more collectives
}

var (
	errTeamClosed = fault.Explain(uverbs.ErrClosed, "the team is closed")
	errOutsider   = fault.Invalid("this member is not in the team; use a team only where its Rank is not -1")
)

func (h *heap) newTeam(members *mesh.Team, groupRanks, ranks []int, self int) *team {
	t := &team{heap: h, mesh: members, groupRanks: groupRanks, ranks: ranks, self: self, turn: make(chan struct{}, 1)}
	for number := range h.traffic {
		t.handles = append(t.handles, &Heap{team: t, lane: newLane(t, number)})
	}
	return t
}

func (t *team) size() int { return len(t.ranks) }

func (t *team) isReversed() bool { return t.groupRanks[0] > t.groupRanks[t.size()-1] }

// noun is what errors call the team.
func (t *team) noun() string {
	if t == t.heap.world {
		return "heap"
	}
	return "team"
}

// interrupt has the team's present waits and future calls fail. It leaves transfers to finish, since canceling one could fail the group.
func (t *team) interrupt(why error) {
	isFirst := t.unusable.CompareAndSwap(nil, &why)
	if isFirst {
		t.mesh.EndWaits(why)
	}
}

// release waits for an interrupted team's collective to end, and then frees what the team holds.
func (t *team) release() {
	if t.mesh == nil {
		return
	}
	t.turn <- struct{}{}
	t.mesh.Release()
	<-t.turn
	t.heap.mu.Lock()
	defer t.heap.mu.Unlock()
	delete(t.heap.teams, t)
}

// Rank returns this member's rank. For the whole heap that is its rank in the group. A team that came from
// a split numbers its members from 0, and Rank returns -1 if this member is not among them.
func (h *Heap) Rank() int {
	if h.team.self < 0 {
		return -1
	}
	return h.team.ranks[h.team.self]
}

// Members returns the ranks of the team in ascending order, or none if this member is not in it.
func (h *Heap) Members() []int { return slices.Clone(h.team.ranks) }

// Translate returns the rank that a member of h's team has in the team of another handle on the same
// heap, or -1 unless it is in both.
func (h *Heap) Translate(rank int, to *Heap) int {
	index := slices.Index(h.team.ranks, rank)
	if index < 0 || to == nil || to.team.heap != h.team.heap {
		return -1
	}
	index = slices.Index(to.team.groupRanks, h.team.groupRanks[index])
	if index < 0 {
		return -1
	}
	return to.team.ranks[index]
}

// SplitStrided makes a team of size members, whose rank i is the member at index start+i*stride of h.Members().
// stride may be negative, and for a team of one it may be 0. SplitStrided is a collective of all of h's members.
//
// The result is a handle on the same heap and lane, whose collectives involve only the new team, and whose calls all
// take ranks in that team. A member that is not in the team gets a handle with a Rank of -1, on which transfers and
// collectives fail. Close frees a team, and so does closing the heap.
//
// When a member fails or makes a different call, the error names it by its rank in the whole heap. [Heap.Translate] gives its rank in the team.
func (h *Heap) SplitStrided(ctx context.Context, start, stride, size int) (team *Heap, err error) {
	t := h.team
	err = t.inTurnIfSpoken(ctx, "split off a team", func() error {
		if err := t.checkStride(start, stride, size); err != nil {
			return t.refuse(ctx, err)
		}
		teams, err := h.split(ctx, call{callSplitStrided, [...]uint64{uint64(start), uint64(stride), uint64(size)}}, t.strided(start, stride, size))
		if err == nil {
			team = teams[0]
		}
		return err
	})
	return team, err
}

func (t *team) checkStride(start, stride, size int) error {
	n := t.size()
	switch {
	case size < 1:
		return fault.Invalid("the size is %d, but a team needs at least one member", size)
	case size > 1 && stride == 0:
		return fault.Invalid("a stride of 0 names the same member %d times", size)
	case start < 0 || start >= n || size > 1 && (stride > (n-1-start)/(size-1) || stride < -start/(size-1)):
		return fault.Invalid("%d members from index %d with stride %d do not all lie among the %s's %d", size, start, stride, t.noun(), n)
	}
	return nil
}

// strided returns the group's ranks of some members.
func (t *team) strided(start, stride, size int) []int {
	groupRanks := make([]int, size)
	for i := range groupRanks {
		groupRanks[i] = t.groupRanks[start+i*stride]
	}
	return groupRanks
}

// Split2D arranges h's members in a grid, row by row in the order of h.Members(), and returns the teams of this member's row and
// column. Its rank in the row is its x coordinate, and its rank in the column its y coordinate. The last row may have
// fewer than width members. Split2D is a collective of all of h's members, and the teams are like those of [Heap.SplitStrided].
func (h *Heap) Split2D(ctx context.Context, width int) (row, column *Heap, err error) {
	t := h.team
	err = t.inTurnIfSpoken(ctx, "split into rows and columns", func() error {
		if width < 1 {
			return t.refuse(ctx, fault.Invalid("the width is %d, but must be at least 1", width))
		}
		n, c := t.size(), call{callSplit2D, [3]uint64{uint64(width)}}
		width := min(width, n)
		x := t.self % width
		teams, err := h.split(ctx, c, t.strided(t.self-x, 1, min(width, n-(t.self-x))), t.strided(x, width, (n-x+width-1)/width))
		if err == nil {
			row, column = teams[0], teams[1]
		}
		return err
	})
	return row, column, err
}

// split makes a team for each list of the group's ranks, and returns their handles on h's lane.
func (h *Heap) split(ctx context.Context, c call, subsets ...[]int) ([]*Heap, error) {
	parent, shared := h.team, h.team.heap
	me := parent.groupRanks[parent.self]
	for i, subset := range subsets {
		if !slices.Contains(subset, me) {
			subsets[i] = nil
		}
	}
	founded, err := parent.mesh.Split(ctx, c.version2(), subsets...)
	if err != nil {
		return nil, err
	}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	handles := make([]*Heap, len(subsets))
	for i, subset := range subsets {
		ranks := make([]int, len(subset))
		for rank := range ranks {
			ranks[rank] = rank
		}
		t := shared.newTeam(founded[i], subset, ranks, slices.Index(subset, me))
		handles[i] = t.handles[slices.Index(parent.handles, h)]
		switch {
		case subset == nil:
			t.unusable.Store(&errOutsider)
		case shared.teams == nil:
			t.mesh.Release()
			err = errClosed
		default:
			shared.teams[t] = true
		}
	}
	return handles, err
}
