package engine

import (
	"context"

	"github.com/pureverbs/pureverbs/uverbs"
)

// A completion is a call of a Completer that is due.
type completion struct {
	to     Completer
	id     uint64
	result Result
}

// Poll delivers the completions that are ready, unless another goroutine is doing so.
func (d *Domain) Poll() {
	if d.pollMu.TryLock() {
		d.pollOnce()
		d.pollMu.Unlock()
	}
}

// PollUntil is a waiter for a domain that has no other, until ctx ends.
func (d *Domain) PollUntil(ctx context.Context) {
	_ = d.await(ctx, newWaiter()) // which only ctx ends
}

// pollOnce delivers a batch from each CQ, and reports whether one may hold more. pollMu is held.
func (d *Domain) pollOnce() (more bool) {
	for _, room := range *d.cqs.Load() {
		// A short batch proves nothing: completions that were set aside come in one of their own.
		more = d.pollCQ(room.cq) || more
	}
	return more
}

// pollCQ delivers a batch from cq, and reports whether there was one. pollMu is held.
func (d *Domain) pollCQ(cq *uverbs.CQ) bool {
	if d.broken != nil {
		return false
	}
	n, err := cq.Poll(d.batch)
	if err != nil {
		d.breakDown(err)
	}
	for i := range n {
		wc := &d.batch[i]
		if d.recent == nil || d.recent.number != wc.QPN {
			d.recent = d.conns[wc.QPN]
		}
		switch c := d.recent; {
		case c == nil:
			if d.shared != nil && wc.Op.IsRecv() {
				d.shared.post(int(wc.ID))
			}
		case wc.Op.IsRecv():
			c.received(wc)
		default:
			c.sent(wc)
		}
		if len(d.due) > 0 {
			d.completeDue()
		}
	}
	if d.stirred {
		d.stirred = false
		d.activity.Add(1)
	}
	return n > 0
}

// pollEmpty delivers every completion that was ready when it was called. pollMu is held.
func (d *Domain) pollEmpty() {
	// Under steady traffic the CQs are never empty; after this many rounds, all that is left is newer.
	for rounds := 2*d.attr.MaxCQSize/pollBatch + 2; rounds > 0 && d.pollOnce(); {
		rounds--
	}
}

func (d *Domain) flushCQs() {
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	d.pollEmpty()
}

// Fail ends every connection for the given reason, and refuses new ones. It does not wait.
func (d *Domain) Fail(cause error) {
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	d.pollEmpty()
	d.breakDown(cause)
}

// breakDown ends every connection, because a CQ or the device is dead. pollMu is held.
func (d *Domain) breakDown(err error) {
	d.broken = err
	for _, c := range d.conns {
		c.Fail(err)
	}
}

// completeDue makes the calls that were gathered under a connection's lock. pollMu is held.
func (d *Domain) completeDue() {
	d.stirred = true
	for i := range d.due {
		due := &d.due[i]
		due.to.Complete(due.id, due.result)
		due.to = nil
	}
	d.due = d.due[:0]
}
