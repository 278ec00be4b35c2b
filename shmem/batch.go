package shmem

import (
	"cmp"
	"context"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/work"
)

// A batch is reads or writes of a long collective that run side by side, between registered memory and the heaps of
// several members. It needs no lock against Close, which waits for the team's turn.
type batch struct {
	lane *lane
	last []sendq.Ticket // by member: the newest transfer that wait has not seen end, or 0
	err  error          // the first failure, after which the batch starts nothing more
}

func (l *lane) newBatch() *batch { return &batch{lane: l, last: make([]sendq.Ticket, len(l.paths))} }

// start begins to read a member's block into p, or to write p to it.
func (b *batch) start(ctx context.Context, op work.Op, member int, block Block, p []byte) {
	if b.err != nil || len(p) == 0 {
		return
	}
	to, remote, err := b.lane.target(b.lane.paths[member].rank, block, len(p))
	if err != nil {
		b.err = err
		return
	}
	last, err := to.conn.StartTransfer(ctx, op, remote, p)
	b.last[member], b.err = max(b.last[member], last), to.blame(err)
}

// spread begins to write p to a block of all other members but one, which may be -1.
func (b *batch) spread(ctx context.Context, block Block, p []byte, except int) {
	for member := range b.lane.team.others {
		if member != except {
			b.start(ctx, work.OpWrite, member, block, p)
		}
	}
}

// others yields the other members, starting after this one, so that they do not all address the same member at once.
func (t *team) others(yield func(member int) bool) {
	for i := 1; i < t.size() && yield((t.self+i)%t.size()); i++ {
	}
}

// wait returns the batch's first failure, once all its transfers have ended. If ctx ends first, it leaves the rest for Quiet to wait for.
func (b *batch) wait(ctx context.Context) error {
	for member, last := range b.last {
		if last == 0 {
			continue
		}
		to := &b.lane.paths[member]
		pending, err := to.conn.Queue().Wait(ctx, sendq.Await(last))
		if !pending.IsOver() {
			b.lane.track(to, last)
			err = fmt.Errorf("%w; %w", err, ErrMayComplete)
		}
		b.last[member], b.err = 0, cmp.Or(b.err, to.blame(err))
	}
	return b.err
}

// finish ends a long collective. Once it returns nil, no member reads or writes this one's blocks any more.
func (b *batch) finish(ctx context.Context) error {
	t := b.lane.team
	err := b.wait(ctx)
	if err == nil {
		err = t.mesh.Barrier(ctx)
	}
	return t.breakOn(err)
}
