package shmem

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/work"
)

// A lane is a team's view of one connection to each member.
type lane struct {
	*traffic
	team      *team
	paths     []path // by ascending rank
	firstRank int
}

// traffic tracks the transfers of one lane, for all teams. Different lanes share no lock.
type traffic struct {
	// inUse is read-locked by a call that hands requests to the device, and keeps Close from deregistering
	// the heap meanwhile. A request for deregistered memory would fail its lane, and with it the group.
	inUse sync.RWMutex

	mu       sync.Mutex
	unquiet  []*path   // those with a transfer whose end no Quiet has seen
	failures []failure // at most one for each member, in the order of their discovery

	_ cpu.CacheLinePad
}

// A failure is the first error of a non-blocking transfer to one member.
type failure struct {
	groupRank int
	err       error
	reported  bool // whether a call has returned err
}

// A path is a lane's connection to one member, with the address and key of that member's heap.
type path struct {
	rank   int // in the team
	conn   *session.Conn
	remote work.Remote
	// last is the ticket of the newest non-blocking transfer, or 0 if the path is quiet. traffic.mu guards it.
	last sendq.Ticket

	team      *mesh.Team
	groupRank int
}

// blame returns the failure of a member, if that is what caused err, and otherwise err.
func (p *path) blame(err error) error { return p.team.Blame(p.groupRank, err) }

func newLane(t *team, number int) *lane {
	l := &lane{traffic: &t.heap.traffic[number], team: t}
	for i, groupRank := range t.groupRanks {
		l.firstRank = t.ranks[0]
		l.paths = append(l.paths, path{
			rank: t.ranks[i], conn: t.mesh.Lane(groupRank, number), remote: t.heap.remotes[groupRank], team: t.mesh, groupRank: groupRank,
		})
	}
	return l
}

// target returns the path to a member, and the remote range of the first length bytes of its block.
func (l *lane) target(rank int, b Block, length int) (*path, work.Remote, error) {
	index := rank - l.firstRank // unless the ranks have gaps
	if !l.team.holds(b) || length > b.size || uint(index) >= uint(len(l.paths)) || l.paths[index].rank != rank {
		var err error
		index, err = l.search(rank, b, length)
		if err != nil {
			return nil, work.Remote{}, err
		}
	}
	to := &l.paths[index]
	return to, work.Remote{Addr: to.remote.Addr + uint64(b.offset), Len: uint64(length), Key: to.remote.Key}, nil
}

// search is the slow path of target, which also explains what is wrong with a call.
func (l *lane) search(rank int, b Block, length int) (index int, err error) {
	index, isMember := slices.BinarySearchFunc(l.paths, rank, func(p path, rank int) int { return cmp.Compare(p.rank, rank) })
	err = l.team.checkBlock(b)
	switch {
	case err != nil:
	case !isMember:
		err = fault.Invalid("that is not one of the %s's members", l.team.noun())
	case length > b.size:
		err = fault.Invalid("%d bytes do not fit the block of %d", length, b.size)
	}
	return index, err
}

// transfer is a blocking put or get.
func (l *lane) transfer(ctx context.Context, op work.Op, rank int, b Block, p []byte) error {
	l.inUse.RLock()
	to, remote, err := l.target(rank, b, len(p))
	if err == nil {
		err = to.conn.Transfer(ctx, op, remote, p, 0)
		if err != nil {
			err = l.blame(to, err)
		}
	}
	l.inUse.RUnlock()
	return err
}

// blame returns what to report for the error of a blocking call. If the request goes on after a canceled call, blame has Quiet wait for it.
func (l *lane) blame(to *path, err error) error {
	if errors.Is(err, session.ErrMayComplete) {
		l.track(to, to.conn.Queue().Status().Staged)
	}
	return to.blame(err)
}

// start submits a non-blocking put or get. It waits only for slots in the send queue, and for buffers if p must be copied.
func (l *lane) start(ctx context.Context, op work.Op, rank int, b Block, p []byte) error {
	l.inUse.RLock()
	to, remote, err := l.target(rank, b, len(p))
	if err == nil && len(p) > 0 {
		var last sendq.Ticket
		last, err = to.conn.StartTransfer(ctx, op, remote, p)
		l.track(to, last)
		if err != nil {
			err = to.blame(err)
		}
	}
	l.inUse.RUnlock()
	return err
}

// track has the next Quiet wait for a ticket.
func (t *traffic) track(to *path, last sendq.Ticket) {
	t.mu.Lock()
	if to.last == 0 && last > 0 {
		t.unquiet = append(t.unquiet, to)
	}
	to.last = max(to.last, last)
	t.mu.Unlock()
}

// quiet waits for the non-blocking transfers so far, but not for those that other goroutines
// start meanwhile. It reports only failures of transfers to the team's members, so that a team outlives the others.
func (l *lane) quiet(ctx context.Context) (err error) {
	l.mu.Lock()
	if len(l.unquiet) > 0 {
		err = l.drain(ctx)
	}
	for i := 0; i < len(l.failures) && err == nil; i++ {
		if f := &l.failures[i]; slices.Contains(l.team.groupRanks, f.groupRank) {
			err, f.reported = f.err, true
		}
	}
	l.mu.Unlock()
	return err
}

// drain is the wait of quiet, and returns only ctx's error. mu is held.
func (t *traffic) drain(ctx context.Context) error {
	type mark struct {
		*path
		ticket sendq.Ticket
	}
	marks := make([]mark, 0, 16)
	for _, to := range t.unquiet {
		marks = append(marks, mark{to, to.last})
	}
	var canceled error
	for i := 0; i < len(marks) && canceled == nil; i++ {
		canceled = t.await(ctx, marks[i].path, marks[i].ticket)
	}
	if canceled != nil {
		return canceled
	}
	for _, m := range marks {
		if m.last == m.ticket {
			m.last = 0
		}
	}
	t.unquiet = slices.DeleteFunc(t.unquiet, func(to *path) bool { return to.last == 0 })
	return nil
}

// await unlocks mu while it waits for a ticket. It records a failure, and returns only ctx's error.
func (t *traffic) await(ctx context.Context, to *path, ticket sendq.Ticket) error {
	t.mu.Unlock()
	pending, err := to.conn.Queue().Wait(ctx, sendq.Await(ticket))
	if err != nil && pending.IsOver() {
		err = wrap(to.blame(err), "non-blocking transfer", to.groupRank)
	}
	t.mu.Lock()
	if !pending.IsOver() {
		return err
	}
	if err != nil && !slices.ContainsFunc(t.failures, func(f failure) bool { return f.groupRank == to.groupRank }) {
		t.failures = append(t.failures, failure{groupRank: to.groupRank, err: err})
	}
	return nil
}

// finish waits for every call and transfer, once the heap is closed. It returns the lane's first failure, unless a call has reported that.
func (t *traffic) finish() error {
	t.inUse.Lock()
	defer t.inUse.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	err := t.drain(context.Background())
	if len(t.failures) > 0 && !t.failures[0].reported {
		return t.failures[0].err
	}
	return err
}
