package sendq

import (
	"context"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// Terms are the rules for messages that the two sides have agreed on.
type Terms struct {
	// MaxMessage is the size of the peer's receive buffers.
	MaxMessage int
	// Window is how many messages the peer has room for, or 0 without flow control.
	Window int
	// Escape, if set, is called for each empty message. If the peer would mistake that message for a control message, Escape
	// returns an empty request that the queue then sends directly before it.
	Escape func(op work.Op, imm uint32) (escapeOp work.Op, escapeImm uint32, needed bool)
}

// flowControl counts credits. One credit means that the peer has room for one more message.
type flowControl struct {
	terms       Terms
	messageMode Mode
	sealed      bool
	// reserved counts the credits that Reserve has set aside. Blocking callers leave those alone. Requests in the backlog may
	// take them, because they could otherwise wait for ever.
	credits, reserved int
	// creditFreed wakes the callers that need one credit. They are woken one at a time, and each wakes the next. creditsRose
	// wakes the callers of AwaitCredits.
	creditFreed, creditsRose reactor.Cond

	// onCredits is called once there are wantedCredits. While it is set, the pollers deliver completions by themselves.
	onCredits     func()
	wantedCredits int

	stall stallClock
}

// Agree sets the terms, before any message is submitted.
func (q *Queue) Agree(terms Terms) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.terms, q.credits, q.messageMode = terms, terms.Window, counted
	if terms.Window > 0 {
		q.messageMode |= charged
	}
}

// Seal refuses all further messages.
func (q *Queue) Seal() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.sealed = true
	q.creditFreed.Broadcast()
	q.creditsRose.Broadcast()
}

// admitMessage returns an error if a message must be refused. It expects mu to be held, as do the other unexported methods
// in this file.
func (q *Queue) admitMessage(op work.Op, size uint64) error {
	if q.sealed || size > uint64(q.terms.MaxMessage) && op != work.OpWriteImm {
		return q.refuseMessage(size)
	}
	return nil
}

func (q *Queue) refuseMessage(size uint64) error {
	switch limit := q.terms.MaxMessage; {
	case q.state == ended:
		return q.err
	case q.sealed:
		return ErrSealed
	default:
		return fault.Exceeded("MaxMessage", size, limit, "a message of %d bytes is larger than the peer's receive buffers of %d; split it, or raise MaxMessage there", size, limit)
	}
}

func (q *Queue) lacksCredit() bool { return q.credits <= q.reserved && q.terms.Window > 0 }

// awaitCredit waits until there is a credit. It returns early if the backlog has uncredited requests: those would take
// every credit that arrives, so the caller's request must queue behind them.
func (q *Queue) awaitCredit(ctx context.Context, op work.Op, size uint64) error {
	for {
		if err := q.admitMessage(op, size); err != nil {
			return err
		}
		if q.state == ended {
			return q.err
		}
		if !q.lacksCredit() || !q.uncredited.IsEmpty() {
			return nil
		}
		if err := q.stallOn(ctx, &q.creditFreed); err != nil {
			return err
		}
	}
}

// stallOn waits for a change in the credits, with the stall clock running.
func (q *Queue) stallOn(ctx context.Context, changed *reactor.Cond) error {
	q.stall.begin()
	err := changed.Wait(ctx, q.set, &q.mu)
	q.stall.end()
	return err
}

func (q *Queue) offerCredit() {
	if q.credits > q.reserved {
		q.creditFreed.Signal()
	}
}

func (q *Queue) announceCredits() {
	q.offerCredit()
	q.creditsRose.Broadcast()
}

// Reserve waits for a credit, and sets it aside. The caller must then submit a request with the mode Reserved, or call
// Unreserve. Callers reserve before they take a copy buffer, so that a slow peer cannot tie up those buffers.
func (q *Queue) Reserve(ctx context.Context, op work.Op, size int) error {
	q.mu.Lock()
	err := q.awaitCredit(ctx, op, uint64(size))
	if err == nil {
		q.reserved++
	}
	q.offerCredit()
	q.mu.Unlock()
	return err
}

// Unreserve undoes Reserve.
func (q *Queue) Unreserve() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.reserved--
	q.offerCredit()
}

// AddCredits adds the credits that the peer has returned. It returns false if the peer returns more credits than were
// spent. Only the queue pair's Sink may call it.
func (q *Queue) AddCredits(count uint32) bool {
	q.mu.Lock()
	if q.terms.Window == 0 || count > uint32(q.terms.Window-q.credits) {
		q.mu.Unlock()
		return false
	}
	q.credits += int(count)
	if !q.uncredited.IsEmpty() {
		q.advance()
	}
	q.announceCredits()
	var due func()
	if q.onCredits != nil && q.credits >= q.wantedCredits {
		due = q.takeOnCredits()
	}
	q.mu.Unlock()
	if due != nil {
		due()
	}
	return true
}

// Credits returns how many messages the peer has room for, as of the last poll.
func (q *Queue) Credits() int {
	q.mu.Lock()
	credits := q.credits
	q.mu.Unlock()
	return credits
}

// AwaitCredits waits until there are count credits. The peer returns credits in batches, and may withhold just under half
// of its window. So a count above half of the window plus one may never be reached.
func (q *Queue) AwaitCredits(ctx context.Context, count int) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for {
		switch {
		case q.state == ended:
			return q.err
		case q.sealed:
			return ErrSealed
		case q.credits >= count:
			return nil
		}
		if err := q.stallOn(ctx, &q.creditsRose); err != nil {
			return err
		}
	}
}

// OnCredits arranges for due to be called once there are count credits, under the rules for a Completer. It replaces any
// earlier arrangement. If the credits are there already, it arranges nothing and returns false. After End, due is never
// called.
func (q *Queue) OnCredits(count int, due func()) (arranged bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.state == ended {
		return true
	}
	if q.credits >= count {
		return false
	}
	if q.onCredits == nil {
		q.set.Hold()
	}
	q.onCredits, q.wantedCredits = due, count
	return true
}

func (q *Queue) takeOnCredits() (due func()) {
	due, q.onCredits = q.onCredits, nil
	if due != nil {
		q.set.Release()
	}
	return due
}
