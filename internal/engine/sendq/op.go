package sendq

import (
	"context"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
)

// An Op tracks the requests of one submission until they have all ended. The queue's lock guards it.
type Op struct {
	queue    *Queue
	last     Ticket // the newest of its staged requests
	waiting  int    // how many of its requests are in the backlog
	cutShort bool   // whether the queue ended before all of them were staged
	// untilStaged makes the Op finish when its requests are staged, rather than when they end.
	untilStaged bool

	finished atomic.Uint64 // 1 once err is final
	err      error
	changed  reactor.Cond
	done     chan struct{} // made by Done; until it is closed, the pollers deliver completions by themselves
	next     *Op           // in the list of spare Ops
}

func (q *Queue) newOp() *Op {
	op := q.spareOps
	if op == nil {
		return &Op{queue: q}
	}
	q.spareOps = op.next
	op.last, op.cutShort, op.untilStaged, op.err = 0, false, false, nil
	op.finished.Store(0)
	return op
}

// recycle keeps an Op from newOp for reuse, whether or not it has finished.
func (q *Queue) recycle(op *Op) {
	for i := q.notices.Len() - 1; i >= 0 && op.finished.Load() == 0; i-- {
		if n := q.notices.At(i); n.op == op {
			n.op = nil
			q.dropIfEmpty(i)
			break
		}
	}
	op.next, q.spareOps = q.spareOps, op
}

// dropIfEmpty removes a notice that has nobody left to tell. Otherwise a wait that is canceled again and again would pile
// up notices.
func (q *Queue) dropIfEmpty(i int) {
	if q.notices.At(i).to != nil {
		return
	}
	for ; i > 0; i-- {
		*q.notices.At(i) = *q.notices.At(i - 1)
	}
	q.notices.Pop()
}

func (op *Op) finish(err error) {
	op.err = err
	op.finished.Store(1)
	op.changed.Broadcast()
	if op.done != nil {
		close(op.done)
		op.queue.set.Release()
	}
}

// Wait returns the outcome of the requests. If ctx ends first, it returns ctx's error, and the requests continue.
func (op *Op) Wait(ctx context.Context) error {
	q := op.queue
	if op.finished.Load() != 0 || q.spinner.Until(ctx, q.set, &op.finished, 1) {
		return op.err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := op.park(ctx); err != nil {
		return err
	}
	return op.err
}

// park returns nil once the Op has finished. The queue's lock is held.
func (op *Op) park(ctx context.Context) error {
	for op.finished.Load() == 0 {
		if err := op.changed.Park(ctx, op.queue.set, &op.queue.mu); err != nil {
			return err
		}
	}
	return nil
}

// Done returns a channel that is closed when all the requests have ended.
func (op *Op) Done() <-chan struct{} {
	q := op.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if op.done == nil {
		op.done = make(chan struct{})
		if op.finished.Load() != 0 {
			close(op.done)
		} else {
			q.set.Hold()
		}
	}
	return op.done
}

// Err polls once, and returns the outcome, or nil if there is none yet.
func (op *Op) Err() error {
	if op.finished.Load() == 0 {
		op.queue.set.Poll()
	}
	if op.finished.Load() == 0 {
		return nil
	}
	return op.err
}
