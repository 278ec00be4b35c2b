package sendq

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/work"
)

// A Pending stands for requests that a caller has submitted and not yet seen end. The caller must either see their outcome
// through Wait, or give them up with Withdraw. The zero Pending stands for no request.
type Pending struct {
	ticket Ticket // notStaged if there is an Op
	op     *Op
}

// Await returns a Pending with which to wait for a ticket. Such a Pending needs no Withdraw.
func Await(t Ticket) Pending { return Pending{ticket: t} }

// IsOver reports whether p stands for no request.
func (p Pending) IsOver() bool { return p.ticket == 0 }

func (s *submission) pending() Pending {
	if s.op != nil {
		return Pending{notStaged, s.op}
	}
	return Pending{ticket: s.last}
}

// crowd detects that so many goroutines are in Do at once that they should share doorbells.
type crowd struct {
	callers atomic.Int32
	// slowYield says that every P of the Go scheduler is busy, so that yielding would cost a whole time slice.
	slowYield atomic.Bool
}

const (
	crowdSize = 3
	// timeSlice is a little less than the 10 ms after which Go's scheduler preempts a goroutine.
	timeSlice = 8 * time.Millisecond
)

// Tick is called periodically. It clears slowYield, so that callers try yielding again.
func (c *crowd) Tick() { c.slowYield.Store(false) }

// Do is Post followed by Wait. When many goroutines call it at once, each stages its request and yields, and the first to
// run again rings the doorbell for all of them. A call then costs only one goroutine switch.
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

// Post submits a request, and may modify it. It blocks only if the request is a message and the peer has given no credit
// for it.
func (q *Queue) Post(ctx context.Context, r *work.Send, mode Mode) (Pending, error) {
	err := ctx.Err()
	q.mu.Lock()
	return q.post(ctx, r, mode, err)
}

// post is Post with mu held, and unlocks mu. err is ctx.Err(), which the caller has read before taking the lock.
func (q *Queue) post(ctx context.Context, r *work.Send, mode Mode, err error) (Pending, error) {
	var s submission
	message := IsMessage(r.Op) && mode&isControl == 0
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

// shareDoorbell yields so that other callers can stage their requests. It then rings the doorbell, unless another caller
// has posted t meanwhile. It unlocks mu.
func (q *Queue) shareDoorbell(t Ticket) {
	first, ringing := len(q.next) == 1, q.ringing
	q.mu.Unlock()
	switch {
	case ringing:
		return
	case first: // the batch's first caller measures how long a yield takes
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

// DoAll is Do for several requests. It submits all of them in order, or none, and does not modify them.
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

// Wait waits for the requests of p, and returns the zero Pending and their outcome. If ctx ends first, it returns p and
// ctx's error.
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

// Withdraw takes back those requests of p that are not staged yet. It returns the ticket of the last request that was
// staged, or 0 if none was. whole says that all of the requests were staged.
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

// Stage is Submit for a request that is not a message, but waits until the request has a slot, and returns its ticket. If
// Stage returns an error, to has been called or soon will be.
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
	if op.last == 0 { // otherwise the request was staged while submit had released the lock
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
