package uverbs

import (
	"context"
	"fmt"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A failure is why a queue pair is in an error state.
type failure struct {
	err error
	// vague is set if only the effects of the failure are known, so that a later failure with a cause may replace
	// it.
	vague bool
	// silent is the connection to a peer that did not answer, or nil for any other failure.
	silent *connection
}

// A connection is what a failure needs to say of a queue pair's peer.
type connection struct {
	route
	peerQPN uint32
}

var (
	failedOnRequest = &failure{err: fault.Explain(ErrState, "Fail or Drain put it in the error state"), vague: true}
	failedSilently  = &failure{vague: true, err: fault.Explain(work.StatusFlushed,
		"its requests were flushed, and none gave a cause; most likely the peer used a wrong key or range here, or the link went down")}
	failedSilentlyOrOnRepeat = &failure{vague: true, err: fmt.Errorf("%w. %s", failedSilently.err, repeatHint)}
)

const repeatHint = "If the key is right, the likely cause is a fault of Soft-RoCE, which refuses a read that is " +
	"sent again after an empty write; put at least one byte into writes that follow reads"

// Err returns the first cause of the queue pair's failure, or nil if no failure is known. The queue pair learns of
// a failure from the device's events, and from completions as they are polled. Reset, Resume and Recover clear the
// cause.
func (q *QP) Err() error {
	f := q.failure.Load()
	switch {
	case f == nil:
		return q.node.device.lostErr()
	case f.silent != nil:
		return fmt.Errorf("%s failed on its way from %s to QP %d at %s: %w",
			q.node.name, q.node.device.describeGIDs(f.silent.source), f.silent.peerQPN, f.silent.describePeer(), f.err)
	}
	return fmt.Errorf("%s failed: %w", q.node.name, f.err)
}

// noteFailure records f, unless a failure that says as much is recorded already. It reports whether f is the first
// failure.
func (q *QP) noteFailure(f *failure) bool {
	for {
		old := q.failure.Load()
		if old != nil && (!old.vague || f.vague) {
			return false
		}
		if q.failure.CompareAndSwap(old, f) {
			return old == nil
		}
	}
}

// requestFailed handles a completion with an error. It runs under the lock of the CQ that c came from.
func (q *QP) requestFailed(c *work.Completion) {
	if q.service.Target || q.service.Tolerant && !isLocalFault(c) {
		return
	}
	f := failedSilently
	if c.Status != work.StatusFlushed {
		f = &failure{err: c.Err()}
	}
	if q.node.device.caps.FailsOnRepeats {
		f = withRepeatHint(f, c)
	}
	if c.Status == work.StatusRetryExceeded {
		f.silent = q.connection.Load()
	}
	if c.Op == work.OpBind {
		// The window's key is not what we recorded. If this fails, so will Close.
		_ = q.unbindWindows()
	}
	first := q.noteFailure(f)
	finder, finds := q.queue.(provider.FailureFinder)
	_, flushes := q.queue.(provider.ReceiveFlusher)
	switch {
	case finds && finder.FoundFailure(c):
		go q.failDevice()
	case flushes && first && q.queue.Recvs().Pending() > 0:
		go q.flushReceives() // for those posted since the kernel flushed
	}
}

func isLocalFault(c *work.Completion) bool {
	return !c.Op.IsRecv() && (c.Status == work.StatusLocalLength || c.Status == work.StatusLocalOperation || c.Status == work.StatusLocalProtection)
}

// withRepeatHint adds to f a hint at the fault of Soft-RoCE that looks like a wrong key, on the requester's side or
// the responder's.
func withRepeatHint(f *failure, c *work.Completion) *failure {
	if f == failedSilently {
		return failedSilentlyOrOnRepeat
	}
	if c.Op == work.OpRead && c.Status == work.StatusRemoteAccess {
		return &failure{err: fmt.Errorf("%w. %s", f.err, repeatHint)}
	}
	return f
}

// failDevice moves the device's queue pair to the error state after the provider has found a failure, unless the
// queue pair has been reset since.
func (q *QP) failDevice() {
	// After an error here the requests stay pending, and Drain or Close returns them.
	_ = q.transition("fail", func() error {
		if q.failure.Load() == nil {
			return nil
		}
		return q.moveTo(StateError, modification{})
	})
}

// eventLead is how long a queue pair may still look healthy after the event of its failure. The rxe of Linux 7.3 sends
// its refusal to the peer in between.
const eventLead = 20 * time.Millisecond

func (q *QP) react(event *Event) {
	event.QP = q
	switch event.Type {
	case EventQPFatal, EventQPInvalidRequest, EventQPAccessError:
		cause := &failure{err: fault.Explain(ErrState, "%v", event.Type)}
		q.reactLocked(func() { q.failureReported(cause) })
	case EventQPLastReceive:
		if !q.mayHoldShared.Load() { // so the reader of all events need not wait for a Connect, which holds mu
			return
		}
		q.reactLocked(func() {
			if !q.looksRecovered() {
				q.mayHoldShared.Store(false)
			}
		})
	}
}

// reactLocked runs the reaction to an event with mu held. If the queue pair is closed or its device is lost, no reaction matters.
func (q *QP) reactLocked(reaction func()) {
	_ = q.transition("react", func() error { reaction(); return nil })
}

// looksRecovered reports whether the queue pair has been reset and is not in an error state. An event of a failure
// then most likely concerns an earlier connection.
func (q *QP) looksRecovered() bool {
	if !q.wasReset {
		return false
	}
	state, err := q.deviceState()
	return err == nil && state != StateError && state != StateSendError
}

// failureReported records the cause that an event gives, unless the event concerns an earlier connection.
func (q *QP) failureReported(cause *failure) {
	switch {
	case !q.looksRecovered():
		q.recordEvent(cause)
	case q.state >= StateReadyToReceive: // the event may be ahead of this connection's error state
		q.doubted = cause
		time.AfterFunc(eventLead, func() {
			q.reactLocked(func() {
				if q.doubted == cause {
					q.settleDoubt()
				}
			})
		})
	}
}

// settleDoubt records the doubted cause if the device has failed the queue pair by now, and otherwise forgets it.
func (q *QP) settleDoubt() {
	if q.doubted != nil && !q.looksRecovered() {
		q.recordEvent(q.doubted)
	}
	q.doubted = nil
}

func (q *QP) recordEvent(cause *failure) {
	if q.noteFailure(cause) {
		go q.flushReceives() // for those posted since the kernel flushed
	}
}

// flushReceives completes the receives that were posted in the error state, on a device that does not flush them by
// itself.
func (q *QP) flushReceives() {
	flusher, needed := q.queue.(provider.ReceiveFlusher)
	if !needed {
		return
	}
	// After an error here the receives stay pending, and Drain or Close returns them.
	_ = q.transition("flush", func() error {
		if state, err := q.deviceState(); err != nil || state != StateError {
			return err
		}
		return flusher.FlushReceives()
	})
}

// Drain moves the queue pair to [StateError], and waits until the device has given back the buffers of all its
// requests. The completions of those requests stay in the CQs, to be polled as usual. If Drain returns an error,
// call Close to get the buffers back.
func (q *QP) Drain(ctx context.Context) error {
	if err := q.Fail(); err != nil {
		return err
	}
	return q.node.do("drain", func() error {
		const longestPause = 10 * time.Millisecond
		// Flushing takes microseconds. Looking again after a pause leaves the CQs'
		// events to their waiters, who may want only solicited ones.
		for pause := time.Microsecond; ; pause = min(2*pause, longestPause) {
			if drained, err := q.drainStep(); drained || err != nil {
				return err
			}
			select {
			case <-time.After(pause):
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	})
}

// Recover makes a DCI, SRD or UD queue pair usable again after a failure. The queue pair keeps its number and its
// settings.
//
// Recover first drains the queue pair, so the pending requests and receives complete as flushed, and their
// completions stay in the CQs. A request that another goroutine posts meanwhile is flushed too, or is refused with
// [ErrState].
func (q *QP) Recover(ctx context.Context) error {
	err := q.transition("recover", func() error {
		switch {
		case q.service.Target:
			return errFixedTarget
		case !q.service.Addressed:
			return fault.Invalid("an %v queue pair needs its peer's help; call Reset and Connect on both sides", q.config.Transport)
		case q.sendAttrs.AttrMask == 0:
			return fault.Explain(ErrState, "the queue pair has never been active; call Activate")
		}
		return nil
	})
	for drained := false; err == nil && !drained; {
		if err := q.Drain(ctx); err != nil {
			return err
		}
		err = q.transition("recover", func() (err error) {
			drained, err = q.reactivate()
			return err
		})
	}
	return err
}

// reactivate resets a drained queue pair, and takes it back to StateReadyToSend. It does nothing if requests have
// been posted since the drain.
func (q *QP) reactivate() (drained bool, err error) {
	q.shutGates()
	if q.queue.Sends().Pending()+q.queue.Recvs().Pending() > 0 {
		q.openGates()
		return false, nil
	}
	// A poller may still be reporting the last failure, which must not outlast the reset.
	awaitPollers := func() {
		for _, cq := range q.cqs() {
			_ = cq.stash() // Drain has reported a dead queue
		}
	}
	if err := q.reset(awaitPollers); err != nil {
		return true, err
	}
	send := q.sendAttrs
	send.SQPSN = q.psn
	return true, q.climb(q.receiveAttr, send)
}

func (q *QP) drainStep() (drained bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.state != StateError {
		return true, nil // a reset has dropped every request
	}
	// An adapter takes a shared buffer at a message's first packet, and flushes it ahead of the event.
	holdsShared := q.mayHoldShared.Load()
	for _, cq := range [...]*CQ{q.config.SendCQ, q.config.RecvCQ} {
		if err := cq.stash(); err != nil {
			return false, fmt.Errorf("%s: %w", cq.node.name, err)
		}
	}
	q.send.lock.Lock()
	defer q.send.lock.Unlock()
	if q.send.dead != nil {
		return false, q.send.dead
	}
	sends := q.queue.Sends()
	pending := sends.Pending()
	// Unsignalled requests that succeeded are retired only by a later completion.
	if pending > 0 && pending < sends.Depth && sends.Unsignaled > 0 {
		return false, q.queue.PostMarker()
	}
	return pending == 0 && q.queue.Recvs().Pending() == 0 && !holdsShared, nil
}
