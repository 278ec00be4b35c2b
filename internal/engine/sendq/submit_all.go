package sendq

import (
	"fmt"

	"github.com/pureverbs/pureverbs/work"
)

// directRun is how many requests share a doorbell in postAll. The device works on one run while the next is written.
const directRun = 16

// Start submits requests without blocking, and op tracks their outcome. They are posted after those of all earlier calls
// of Start.
func (q *Queue) Start(op *Op, reqs []work.Send) error {
	op.queue = q
	s := submission{op: op}
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case len(reqs) == 0:
		op.finish(q.err)
		return q.err
	case q.waiting >= MaxBacklog:
		return errBacklogFull
	}
	return q.submitAll(reqs, &s, inOrder)
}

// submitAll submits all of reqs in order, or none of them. This and the following methods expect mu to be held.
func (q *Queue) submitAll(reqs []work.Send, s *submission, mode Mode) error {
	if q.state == ended {
		return q.err
	}
	messages, mayBeHeld, err := q.checkAll(reqs)
	if err != nil {
		return err
	}
	hasCredits := q.terms.Window == 0 || messages <= q.credits
	if q.isIdle() && q.uncredited.IsEmpty() && hasCredits && !mayBeHeld && q.staged-q.retired+Ticket(len(reqs)) <= q.capacity {
		if q.terms.Window > 0 {
			q.credits -= messages
		}
		q.postAll(reqs)
		q.noteStaged(s, mode)
		return nil
	}
	for i := range reqs {
		r, own := &reqs[i], mode
		if i < len(reqs)-1 {
			own |= partial | More
		}
		if IsMessage(r.Op) {
			own |= q.messageMode
		}
		if q.enqueue(r, uint32(Length(r)), s, own) == &q.uncredited {
			mode |= inOrder
		}
	}
	q.ring()
	return nil
}

// checkAll counts the messages, and reports whether any request is of a kind that may need a hold or an escape.
func (q *Queue) checkAll(reqs []work.Send) (messages int, mayBeHeld bool, err error) {
	for i := range reqs {
		r := &reqs[i]
		checked, err := q.rules.Check(r)
		if err == nil && IsMessage(r.Op) {
			messages++
			err = q.admitMessage(r.Op, uint64(checked.Len))
		}
		if err != nil {
			if len(reqs) > 1 {
				err = fmt.Errorf("request %d: %w", i, err)
			}
			return 0, false, err
		}
		if checked.Len == 0 || q.holdsAtomics && atomics.Has(r.Op) {
			mayBeHeld = true
		}
	}
	return messages, mayBeHeld, nil
}

// postAll posts valid requests that have nothing to wait for. Their data is not copied, and they stay unchanged.
func (q *Queue) postAll(reqs []work.Send) {
	var run [directRun]work.Send
	for len(reqs) > 0 {
		n := min(len(reqs), len(run))
		for i := range reqs[:n] {
			r := &run[i%directRun]
			run[i%directRun] = reqs[i]
			r.ID = uint64(q.staged)
			r.Flags |= work.Unsignaled
			q.takeSlot(r.Op, slot(r.Op)).add(r)
		}
		run[n-1].Flags &^= work.Unsignaled
		if q.state == running {
			if _, err := q.qp.PostSend(run[:n]...); err != nil {
				q.breakDown(err) // the requests will end with the connection's error
			}
		}
		reqs = reqs[n:]
	}
}
