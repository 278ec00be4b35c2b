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
	"github.com/pureverbs/pureverbs/work"
)

// A lane is one connection to each member. Lanes share no lock.
type lane struct {
	heap  *heap
	paths []path // by ascending rank
	// inUse is read-locked by a call that hands requests to the device. One whose
	// memory Close had withdrawn would fail its lane, and with it the group.
	inUse sync.RWMutex

	mu       sync.Mutex
	unquiet  []*path // those with a transfer that no Quiet has seen end
	err      error
	reported bool // whether a call has returned err

	_ cpu.CacheLinePad
}

// A path is a lane's way to one member's heap.
type path struct {
	rank   int
	conn   *session.Conn
	remote work.Remote
	// last is the ticket of the newest non-blocking transfer, or 0 if the path is quiet. The lane's lock guards it.
	last sendq.Ticket
}

func newLane(h *heap, number int, remotes []work.Remote) *lane {
	l := &lane{heap: h}
	for i, rank := range h.team.Ranks() {
		l.paths = append(l.paths, path{rank: rank, conn: h.team.Lane(rank, number), remote: remotes[i]})
	}
	return l
}

// target returns the way to a member, and the first length bytes of its block.
func (l *lane) target(rank int, b Block, length int) (*path, work.Remote, error) {
	index := rank - l.paths[0].rank // unless the ranks have gaps
	if !l.heap.holds(b) || length > b.size || uint(index) >= uint(len(l.paths)) || l.paths[index].rank != rank {
		var err error
		if index, err = l.search(rank, b, length); err != nil {
			return nil, work.Remote{}, err
		}
	}
	to := &l.paths[index]
	return to, work.Remote{Addr: to.remote.Addr + uint64(b.offset), Len: uint64(length), Key: to.remote.Key}, nil
}

func (l *lane) search(rank int, b Block, length int) (index int, err error) {
	index, isMember := slices.BinarySearchFunc(l.paths, rank, func(p path, rank int) int { return cmp.Compare(p.rank, rank) })
	err = l.heap.checkBlock(b)
	switch {
	case err != nil:
	case !isMember:
		err = fault.Invalid("that is not one of the heap's members")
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
		if err = to.conn.Transfer(ctx, op, remote, p, 0); err != nil {
			err = l.blame(to, err)
		}
	}
	l.inUse.RUnlock()
	return err
}

// blame returns what to report for the error of a blocking call. One whose wait was given up has become a non-blocking one.
func (l *lane) blame(to *path, err error) error {
	if errors.Is(err, session.ErrMayComplete) {
		l.track(to, to.conn.Queue().Status().Staged)
	}
	return l.heap.team.Blame(to.rank, err)
}

// start submits a transfer, and waits only for room and buffers.
func (l *lane) start(ctx context.Context, op work.Op, rank int, b Block, p []byte) error {
	l.inUse.RLock()
	to, remote, err := l.target(rank, b, len(p))
	if err == nil && len(p) > 0 {
		var last sendq.Ticket
		last, err = to.conn.StartTransfer(ctx, op, remote, p)
		l.track(to, last)
		if err != nil {
			err = l.heap.team.Blame(rank, err)
		}
	}
	l.inUse.RUnlock()
	return err
}

func (l *lane) track(to *path, last sendq.Ticket) {
	l.mu.Lock()
	if to.last == 0 && last > 0 {
		l.unquiet = append(l.unquiet, to)
	}
	to.last = max(to.last, last)
	l.mu.Unlock()
}

// quiet does not wait for what other goroutines start meanwhile.
func (l *lane) quiet(ctx context.Context) error {
	type mark struct {
		*path
		ticket sendq.Ticket
	}
	marks := make([]mark, 0, 16)
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, to := range l.unquiet {
		marks = append(marks, mark{to, to.last})
	}
	var cancelled error
	for i := 0; i < len(marks) && cancelled == nil; i++ {
		cancelled = l.await(ctx, marks[i].path, marks[i].ticket)
	}
	if cancelled != nil {
		return cancelled
	}
	for _, m := range marks {
		if m.last == m.ticket {
			m.last = 0
		}
	}
	l.unquiet = slices.DeleteFunc(l.unquiet, func(to *path) bool { return to.last == 0 })
	l.reported = l.err != nil
	return l.err
}

// await lets go of mu while it waits for a ticket. It keeps a failure for quiet, and returns only ctx's error.
func (l *lane) await(ctx context.Context, to *path, ticket sendq.Ticket) error {
	l.mu.Unlock()
	pending, err := to.conn.Queue().Wait(ctx, sendq.Await(ticket))
	if err != nil && pending.IsOver() {
		err = wrap(l.heap.team.Blame(to.rank, err), "non-blocking transfer", to.rank)
	}
	l.mu.Lock()
	if !pending.IsOver() {
		return err
	}
	l.err = cmp.Or(l.err, err)
	return nil
}

// finish waits for every call and transfer, once the heap is closed. It returns a failure that no call has reported.
func (l *lane) finish() error {
	l.inUse.Lock()
	defer l.inUse.Unlock()
	l.mu.Lock()
	reported := l.reported
	l.mu.Unlock()
	err := l.quiet(context.Background())
	if reported {
		return nil
	}
	return err
}
