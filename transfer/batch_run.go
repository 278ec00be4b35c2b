package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A batch goes through these states in order and back to idle. It skips the last two without a notification, or after an error.
type batchState uint8

const (
	idle       batchState = iota
	moving                // it has data to post, or in flight
	notifying             // it waits for room at the peer
	confirming            // it waits for the peer's receipt
)

var (
	errRunning      = fault.Invalid("transfer: the batch is still running; call Wait or Cancel first")
	errNotSubmitted = fault.Invalid("transfer: the batch has not been submitted")
)

// Submit starts the batch, and never waits. It returns the first mistake in building the batch, or why the
// batch cannot start. Nothing has moved then. A batch that has ended can be submitted again as it is.
func (b *Batch) Submit() error {
	p := b.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if b.state != idle {
		return errRunning
	}
	b.sealed = true
	b.forgetRoute()
	b.err = b.obstacle()
	if b.err != nil {
		b.err = fmt.Errorf("transfer: submit a batch to %v: %w", p, b.err)
		return b.err
	}
	b.start()
	return nil
}

func (b *Batch) obstacle() error {
	switch p := b.peer; {
	case b.mistake != nil:
		return b.mistake
	case p.err != nil:
		return p.withRails(p.err)
	}
	return b.checkRoutes()
}

func (b *Batch) checkRoutes() error {
	for _, r := range b.routes {
		switch {
		case r.local.closed.Load():
			return segmentClosed(r.local.name)
		case r.remote.revoked:
			return segmentRevoked(r.remote.name)
		case b.peer.pulls && !r.read && !r.local.readable():
			return fault.Invalid("the peer's device takes no writes, so it must read the local segment %q; register that with RemoteRead", r.local.name)
		}
	}
	return nil
}

// start needs the peer's mu, as do all the unexported methods below.
func (b *Batch) start() {
	p := b.peer
	b.state, b.strikes, b.index, p.batches = moving, 0, len(p.batches), append(p.batches, b)
	b.lastOldLink, b.unfenced = p.lastLink, false
	if b.bytes > 0 {
		b.todo = append(b.todo, span{bytes: b.bytes})
	}
	b.advance()
	p.pump()
}

// Wait returns the batch's outcome once it has ended. If ctx ends first, the batch goes on.
//
// After nil, the data is where it belongs and the notification is in the peer's queue. After an error of
// the batch, no device touches its memory on either side, except that a peer which is gone may still be written to until it notices.
func (b *Batch) Wait(ctx context.Context) error {
	p := b.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	for b.state != idle {
		pollers := p.engine.pollers.Load()
		if b.state != moving {
			pollers = nil
		}
		// While completions keep coming, polling is the batch's work and not a wait.
		p.mu.Unlock()
		busy := ctx.Err() == nil && pollers.Poll()
		p.mu.Lock()
		if !busy && b.state != idle {
			if err := b.ended.Wait(ctx, pollers, &p.mu); err != nil {
				return err
			}
		}
	}
	return b.err
}

var closedChannel = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// Done returns a channel that is closed once the present run of the batch has ended. Wait then returns at once.
func (b *Batch) Done() <-chan struct{} {
	b.peer.mu.Lock()
	defer b.peer.mu.Unlock()
	if b.state == idle {
		return closedChannel
	}
	if b.done == nil {
		b.done = make(chan struct{})
	}
	return b.done
}

// Cancel stops the batch, and returns nil once no device touches its memory. That takes as long as the
// requests in flight do. Wait then returns ErrCanceled, unless the batch has ended or sent its notification
// first. If ctx ends, Cancel returns its error, and the batch still stops. If the peer goes before it has
// confirmed that nothing more can land in its memory, Cancel returns the batch's error. Local memory is free then too.
func (b *Batch) Cancel(ctx context.Context) error {
	p := b.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if b.state == moving || b.state == notifying {
		b.abort(ErrCanceled)
	}
	for b.state != idle {
		if err := b.ended.Park(ctx, nil, &p.mu); err != nil {
			return err
		}
	}
	if b.unfenced {
		return b.err
	}
	return nil
}

// abort has the batch post no more, and fail once its flights are back. A nil cause stops nothing.
func (b *Batch) abort(cause error) {
	if b.err == nil {
		b.err = cause
	}
	b.advance()
}

// advance puts a batch where it belongs after a change to its spans, flights or error.
func (b *Batch) advance() {
	p := b.peer
	if b.err != nil {
		b.todo = b.todo[:0]
		b.leaveQueue()
	}
	if len(b.todo) > 0 {
		if b.queue == nil {
			p.laneFor(b.nextRoute()).push(b)
		}
		return
	}
	if b.flights > 0 {
		return
	}
	for _, w := range b.watchers {
		w.Done()
	}
	b.watchers = nil
	if b.err != nil || !b.notifies {
		b.finish(b.err)
		return
	}
	b.state = notifying
	p.unsent.push(b)
	p.sendNotifications()
}

func (b *Batch) nextRoute() route { return b.routes[b.requests[b.todo[len(b.todo)-1].request].route] }

// redo takes back a span that did not arrive, and can no longer do so.
func (b *Batch) redo(s span) {
	b.flights--
	b.todo = append(b.todo, s)
	b.leaveQueue() // its lane is that of the last span
	if b.err == nil {
		b.err = b.checkRoutes()
	}
	b.advance()
}

func (b *Batch) finish(err error) {
	p := b.peer
	b.leaveQueue()
	last := len(p.batches) - 1
	p.batches[last].index, p.batches[b.index] = b.index, p.batches[last]
	p.batches = slices.Delete(p.batches, last, last+1)
	b.state, b.err = idle, nil
	if b.unfenced && !errors.Is(err, p.err) {
		err = fmt.Errorf("%w, and its requests may still land at the peer: %w", err, p.err)
	}
	if b.then != nil {
		b.then(err)
	}
	if err != nil {
		b.err = fmt.Errorf("transfer: batch to %v: %w", p, err)
	}
	if b.done != nil {
		close(b.done)
		b.done = nil
	}
	b.ended.Broadcast()
}

// quiesce is for a segment that was closed. It stops the batches that have a route with it and more
// to post, and has users count them until their flights are back.
func (p *Peer) quiesce(users *sync.WaitGroup, uses func(route) bool) {
	for _, b := range slices.Clone(p.batches) {
		if b.state == moving && slices.ContainsFunc(b.routes, uses) {
			users.Add(1)
			b.watchers = append(b.watchers, users)
			if len(b.todo) > 0 {
				b.abort(b.checkRoutes())
			}
		}
	}
}

// A batchQueue is first in, first out. A batch is in at most one, and can leave from any place.
type batchQueue struct{ first, last *Batch }

func (q *batchQueue) push(b *Batch) {
	b.queue, b.prev = q, q.last
	if q.last != nil {
		q.last.next = b
	} else {
		q.first = b
	}
	q.last = b
}

func (b *Batch) leaveQueue() {
	q := b.queue
	if q == nil {
		return
	}
	if b.prev != nil {
		b.prev.next = b.next
	} else {
		q.first = b.next
	}
	if b.next != nil {
		b.next.prev = b.prev
	} else {
		q.last = b.prev
	}
	b.queue, b.prev, b.next = nil, nil, nil
}
