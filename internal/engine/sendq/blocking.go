package sendq

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/work"
)

// A Pending stands for requests whose caller has yet to see them end, in Wait, or to give them up, with Withdraw. The zero Pending stands for none.
type Pending struct {
	ticket Ticket // notStaged if there is an Op
	op     *Op
}

// Await returns the Pending for a wait on a ticket, which needs no Withdraw.
func Await(t Ticket) Pending { return Pending{ticket: t} }

// IsOver reports whether p stands for no request.
func (p Pending) IsOver() bool { return p.ticket == 0 }

func (s *submission) pending() Pending {
	if s.op != nil {
		return Pending{notStaged, s.op}
	}
	return Pending{ticket: s.last}
}

// crowd tells whether callers are so many that they should share doorbells.
type crowd struct {
	callers atomic.Int32
	// slowYield says that every P is busy, so that a yield takes a time slice.
	slowYield atomic.Bool
}

const (
	crowdSize = 3
	// timeSlice is most of one of Go's scheduler.
	timeSlice = 8 * time.Millisecond
)

// Tick is called now and then, and has a crowd try yielding again.
func (c *crowd) Tick() { c.slowYield.Store(false) }

// Do is Post and then Wait. In a crowd it lets the others that are ready to run have their
// turn, and whoever comes back first rings for all. So a call costs one switch of goroutines.
func (q *Queue) Do(ctx context.Context, r *work.Send, mode Mode) (p Pending, err error) {
	if q.callers.Add(1) >= crowdSize && !q.slowYield.Load() {
		mode |= shared
	}
	err = ctx.Err()
	q.mu.Lock()
	if err == nil && mode&^Copied == 0 && q.tryPost(r, mode) {
		p.ticket = q.staged
		q.mu.Unlock()
		q.poller.Poll()
	} else {
		p, err = q.post(ctx, r, mode, err)
	}
	if err == nil && !q.HasSucceeded(p.ticket) {
		p, err = q.Wait(ctx, p)
	} else {
		p = Pending{}
	}
	q.callers.Add(-1)
	return p, err
}

// Post hands over a request, which it may change. It waits only if that is a message for which the peer has no room.
func (q *Queue) Post(ctx context.Context, r *work.Send, mode Mode) (Pending, error) {
	err := ctx.Err()
	q.mu.Lock()
	return q.post(ctx, r, mode, err)
}

// post is given ctx's error, which was read outside the lock. It unlocks mu.
func (q *Queue) post(ctx context.Context, r *work.Send, mode Mode, err error) (Pending, error) {
	var s submission
	message := IsMessage(r.Op) && mode&Control == 0
	if mode&Reserved != 0 {
		q.reserved--
	} else if message && err == nil && q.lacksCredit() {
		err = q.awaitCredit(ctx, r.Op, Length(r))
	}
	switch {
	case err != nil:
	case mode&shared == 0 && q.tryPost(r, mode):
		s.last = q.staged
	default:
		err = q.submit(r, &s, mode|awaited)
	}
	if message {
		q.offerCredit()
	}
	if mode&shared != 0 && err == nil && s.op == nil {
		q.shareDoorbell(s.last)
		return Pending{ticket: s.last}, nil
	}
	q.mu.Unlock()
	return s.pending(), err
}

// shareDoorbell yields, and rings unless somebody has done so for t. It unlocks mu.
func (q *Queue) shareDoorbell(t Ticket) {
	first, ringing := len(q.next) == 1, q.ringing
	q.mu.Unlock()
	switch {
	case ringing:
		return
	case first: // it finds out whether the others are too busy to give the turn back
		began := time.Now()
		runtime.Gosched()
		if time.Since(began) > timeSlice {
			q.slowYield.Store(true)
		}
	default:
		runtime.Gosched()
	}
	if !q.HasSucceeded(t) {
		q.mu.Lock()
		if t > q.staged-Ticket(len(q.next)) {
			q.ring()
		}
		q.mu.Unlock()
	}
}

// DoAll is Do for several requests, which it takes in their order or not at all, and leaves unchanged.
func (q *Queue) DoAll(ctx context.Context, reqs []work.Send) (Pending, error) {
	if err := ctx.Err(); err != nil {
		return Pending{}, err
	}
	var s submission
	q.mu.Lock()
	err := q.submitAll(reqs, &s, awaited)
	q.mu.Unlock()
	if err != nil {
		return Pending{}, err
	}
	q.poller.Poll()
	return q.Wait(ctx, s.pending())
}

// Wait returns the outcome of p. If ctx ends first it returns p, with ctx's error.
func (q *Queue) Wait(ctx context.Context, p Pending) (Pending, error) {
	if q.HasSucceeded(p.ticket) {
		return Pending{}, nil
	}
	counter, target := &q.progress, uint64(p.ticket)
	if p.op != nil {
		counter, target = &p.op.finished, 1
	}
	q.spinner.Until(ctx, q.set, counter, target)
	if q.HasSucceeded(p.ticket) {
		return Pending{}, nil
	}
	return q.park(ctx, p)
}

func (q *Queue) park(ctx context.Context, p Pending) (Pending, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	op := p.op
	if op == nil {
		if known, err := q.outcome(p.ticket); known {
			return Pending{}, err
		}
		op = q.newOp()
		q.addNotice(notice{ticket: p.ticket, op: op})
	}
	cancelled := op.park(ctx)
	if cancelled == nil || p.op == nil {
		q.recycle(op)
	}
	if cancelled != nil {
		return p, cancelled
	}
	return Pending{}, op.err
}

// Withdraw takes back those requests of p that are not staged. It returns the ticket of the last
// of the others, or 0 if there is none, and whether those are all of them.
func (q *Queue) Withdraw(p Pending) (last Ticket, whole bool) {
	if p.op == nil {
		return p.ticket, true
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	last, whole = p.op.last, p.op.waiting == 0 && !p.op.cutShort
	q.withdraw(p.op)
	q.recycle(p.op)
	return last, whole
}

// Stage is Submit for a request that is no message, and waits until that has a ticket. After an error, to has been called or is about to be.
func (q *Queue) Stage(ctx context.Context, r *work.Send, to Completer, mode Mode) (Ticket, error) {
	q.mu.Lock()
	if !q.tryPost(r, mode) {
		return q.stageWhenRoom(ctx, r, to, mode)
	}
	t := q.staged
	if to != nil {
		*q.notices.Extend() = notice{ticket: t, to: to}
	}
	q.mu.Unlock()
	return t, nil
}

// stageWhenRoom unlocks mu.
func (q *Queue) stageWhenRoom(ctx context.Context, r *work.Send, to Completer, mode Mode) (Ticket, error) {
	s := submission{to: to, untilStaged: true}
	if !q.hasRoom() {
		q.mu.Unlock()
		q.set.Poll()
		q.mu.Lock()
	}
	err := q.submit(r, &s, mode|awaited)
	if err == nil && s.op != nil {
		return q.awaitTicket(ctx, &s)
	}
	q.mu.Unlock()
	if err != nil && to != nil {
		to.Complete(0, err)
	}
	return s.last, err
}

// awaitTicket unlocks mu.
func (q *Queue) awaitTicket(ctx context.Context, s *submission) (Ticket, error) {
	op := s.op
	if op.last == 0 { // it may have been staged while the doorbell was rung
		q.mu.Unlock()
		q.spinner.Until(ctx, q.set, &op.finished, 1)
		q.mu.Lock()
	}
	defer q.mu.Unlock()
	var cancelled error
	if op.last == 0 {
		cancelled = op.park(ctx)
	}
	last, err := op.last, op.err
	if cancelled != nil && op.waiting > 0 {
		q.withdraw(op)
		q.tell(notice{to: s.to}, cancelled)
	}
	q.recycle(op)
	if cancelled != nil {
		return 0, cancelled
	}
	return last, err
}
