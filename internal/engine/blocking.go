package engine

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"
	"unsafe"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	// crowd is the number of concurrent callers from which a doorbell is worth sharing.
	crowd = 3
	// slowYield is most of a time slice of Go's scheduler.
	slowYield = 8 * time.Millisecond
)

// crowded reports whether a caller should yield for others to join its batch.
func (c *Conn) crowded() bool { return c.callers.Load() >= crowd && !c.starved.Load() }

// yield unlocks mu, and lets the others that are ready to run have their turn.
// The first of a batch finds out whether those are too busy to give it back.
func (c *Conn) yield() {
	first := len(c.next) == 1
	c.mu.Unlock()
	if !first {
		runtime.Gosched()
		return
	}
	began := time.Now()
	if runtime.Gosched(); time.Since(began) > slowYield {
		c.starved.Store(true)
	}
}

// A ticket is the number of requests up to and including a caller's last. Requests end in
// order, so one load tells a caller that it is done, and only one that must wait needs a waiter.
type ticket = uint64

// Do is Submit that waits for the completion.
func (c *Conn) Do(ctx context.Context, reqs ...work.Send) error {
	switch len(reqs) {
	case 0:
		return c.Err()
	case 1:
		own := reqs[0]
		return c.doOne(ctx, &own, false)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	c.callers.Add(1)
	c.mu.Lock()
	var s submission
	if err := c.submit(ctx, &s, reqs); err != nil {
		return c.giveUp(c.abandon(&s, err), false)
	}
	c.ring()
	c.mu.Unlock()
	return c.finishSend(ctx, s.end)
}

// doOne is Do for a request that it may change. If prepaid, it uses up or returns the caller's credit.
func (c *Conn) doOne(ctx context.Context, r *work.Send, prepaid bool) error {
	t, err := c.begin(ctx, r, prepaid)
	if err != nil {
		return err
	}
	return c.finishSend(ctx, t)
}

// begin is the first half of doOne. Unless it fails, finishSend must follow.
//
// A caller without company is spared the copy into a batch. It posts under mu, so
// that it can take the request back if the queue pair refuses it as malformed.
func (c *Conn) begin(ctx context.Context, r *work.Send, prepaid bool) (ticket, error) {
	c.callers.Add(1)
	err := ctx.Err()
	c.mu.Lock()
	if err != nil {
		return 0, c.giveUp(err, prepaid)
	}
	if isMessage(r.Op) || c.failing || !c.hasRoom() {
		if err := c.admitOne(ctx, r, prepaid); err != nil {
			return 0, c.giveUp(err, prepaid)
		}
		if c.needsEscape(r) || c.carriesCredits(r) {
			return c.joinBatch(r)
		}
	}
	if c.crowded() || c.ringing || len(c.next) > 0 || c.mustHold(r) {
		return c.joinBatch(r)
	}
	r.ID, r.Flags = c.staged, r.Flags&^work.Unsignaled
	if _, err := c.qp.PostSend(unsafe.Slice(r, 1)...); err != nil {
		return 0, c.refused(r.Op, err)
	}
	t := c.takeSlot(r.Op)
	c.wakeSender()
	c.mu.Unlock()
	return t, nil
}

func (c *Conn) admitOne(ctx context.Context, r *work.Send, prepaid bool) error {
	message := isMessage(r.Op)
	if message && r.Op != work.OpWriteImm {
		if err := c.checkMessageSize(length(r)); err != nil {
			return err
		}
	}
	return c.admit(ctx, message, prepaid)
}

// refused is giveUp for an admitted request. Only a malformed one leaves the connection alive.
func (c *Conn) refused(op work.Op, err error) error {
	if !errors.Is(err, uverbs.ErrInvalid) && !errors.Is(err, uverbs.ErrUnsupported) {
		c.failLocked(err)
		err = c.awaitEnd()
	}
	return c.giveUp(err, isMessage(op))
}

// giveUp ends a call that has posted nothing, and unlocks mu.
func (c *Conn) giveUp(err error, hasCredit bool) error {
	if hasCredit {
		c.refund()
	}
	c.wakeSender()
	c.mu.Unlock()
	c.callers.Add(-1)
	return err
}

// joinBatch stages a request and unlocks mu. In a crowd it lets the others that are ready to run
// have their turn, and whoever comes back first rings for all. So a call costs one switch of goroutines.
func (c *Conn) joinBatch(r *work.Send) (ticket, error) {
	checked, err := c.rules.Check(r)
	if err != nil {
		return 0, c.giveUp(err, isMessage(r.Op))
	}
	c.stageRequest(r, slot{}, c.isQuick(r, int(checked.Len)))
	t := c.staged
	c.wakeSender()
	if !c.ringing && c.crowded() {
		if c.yield(); c.hasSucceeded(t) {
			return t, nil
		}
		c.mu.Lock()
	}
	c.ringFor(t)
	return t, nil
}

// ringFor rings unless somebody has done so for t, and unlocks mu.
func (c *Conn) ringFor(t ticket) {
	if t > c.staged-uint64(len(c.next)) {
		c.ring()
	}
	c.mu.Unlock()
}

// Write is Transfer for OpWrite, with a short path for inline data, where the rate of calls counts most.
// That repeats what begin and joinBatch would do for such a request, and leaves anything doubtful to them.
func (c *Conn) Write(ctx context.Context, remote work.Remote, p []byte) error {
	if len(p) == 0 || uint64(len(p)) > min(MaxInline, remote.Len) {
		return c.Transfer(ctx, work.OpWrite, remote, p, 0)
	}
	c.callers.Add(1)
	err := ctx.Err()
	c.mu.Lock()
	crowded := c.crowded()
	if err != nil || c.failing || c.ringing || !c.hasRoom() || !crowded && len(c.next) > 0 {
		c.mu.Unlock()
		c.callers.Add(-1)
		return c.Transfer(ctx, work.OpWrite, remote, p, 0)
	}
	if !crowded {
		if _, err := c.qp.PostSend(work.Send{ID: c.staged, Op: work.OpWrite, Inline: p, Remote: remote}); err != nil {
			return c.refused(work.OpWrite, err)
		}
		t := c.takeSlot(work.OpWrite)
		c.mu.Unlock()
		return c.finishSend(ctx, t)
	}

	c.cover(true)
	r := c.extendBatch()
	r.ID, r.Op, r.Flags, r.Imm, r.Remote = c.staged, work.OpWrite, 0, 0, remote
	r.Local = r.Local[:0]
	t := c.takeSlot(work.OpWrite)
	if len(p) <= cap(r.Inline) {
		r.Inline = r.Inline[:len(p)]
		copy(r.Inline, p)
	} else {
		r.Inline = append(r.Inline[:0], p...)
	}
	if c.yield(); c.hasSucceeded(t) {
		c.callers.Add(-1)
		return nil
	}
	c.mu.Lock()
	c.ringFor(t)
	return c.finishSend(ctx, t)
}

func (c *Conn) hasSucceeded(t ticket) bool { return c.succeeded.Load() >= t }

// finishSend waits for the end of a call's requests.
func (c *Conn) finishSend(ctx context.Context, t ticket) (err error) {
	if d := c.domain; !c.hasSucceeded(t) && d.pollMu.TryLock() {
		d.pollCQ(c.room.cq)
		d.pollMu.Unlock()
	}
	if !c.hasSucceeded(t) {
		err = c.awaitSend(ctx, t)
	}
	c.callers.Add(-1)
	return err
}

func (c *Conn) awaitSend(ctx context.Context, t ticket) error {
	c.mu.Lock()
	if c.retired >= t {
		defer c.mu.Unlock()
		if c.hasSucceeded(t) {
			return nil
		}
		return c.err
	}
	w := waiterFrom(&c.domain.waiters)
	c.slot(t-1).waiter, c.watched = w, max(c.watched, t)
	c.mu.Unlock()
	c.finish(ctx, w)
	err := w.result.Err
	c.domain.waiters.Put(w)
	return err
}

// finish waits for a posted request. If ctx ends first, it ends the connection to get the buffers back.
func (c *Conn) finish(ctx context.Context, w *waiter) {
	cancelled := c.domain.await(ctx, w)
	if cancelled == nil {
		return
	}
	if c.domain.flushCQs(); !w.fired() {
		c.Fail(interrupted(cancelled))
		<-c.done
	}
	if w.result.Err != nil {
		w.result.Err = fmt.Errorf("%w while the device had the buffer, which ended the connection", cancelled)
	}
}
