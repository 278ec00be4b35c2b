package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A batch goes through these states in order, and then back to idle. It skips the last two if it has no notification or
// has failed.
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

// Submit starts the batch, and never waits. It returns the first mistake that was made in building the batch, with the
// request's index, or else the reason why the batch cannot start. After an error nothing has moved. A batch that has
// ended can be submitted again as it is.
func (b *Batch) Submit() error {
	p := b.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if b.state != idle {
		return errRunning
	}
	b.sealed = true
	b.attribute(b.current.read)
	b.forgetRoute()
	b.err = b.obstacle()
	if b.err != nil {
		b.err = fmt.Errorf("transfer: submit a batch to %v: %w", p, b.err)
		return p.countError(b.err)
	}
	b.start()
	return nil
}

// obstacle returns why the batch cannot start.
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

// start queues the batch and posts what fits. It needs the peer's mu, as do all the unexported methods below.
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

// Wait returns the batch's outcome once it has ended. If ctx ends first, Wait returns the context's error, and the
// batch goes on and still uses its memory.
//
// After nil, the data has arrived and the notification is in the peer's queue. After the batch's own error, no device
// accesses its memory on either side any more. The exception is ErrPeerGone: writes that were in flight may land at the
// peer until it notices that the connection has ended.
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

// Cancel stops the batch, and returns nil once no device on either side can access its memory. That takes as long as
// the requests in flight do. Wait then returns ErrCanceled, unless the batch had already ended or sent its
// notification.
//
// If ctx ends first, Cancel returns the context's error, and the batch still stops. If the peer goes before it has
// confirmed that nothing more can land in its memory, Cancel returns the batch's error. The local memory is free in
// that case too.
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

// abort stops the batch from posting more, and has it fail once its flights have ended. With a nil cause it only calls
// advance.
func (b *Batch) abort(cause error) {
	if b.err == nil {
		b.err = cause
	}
	b.advance()
}

// advance moves a batch on after a change to its spans, flights or error: into a lane, to its notification, or to its
// end.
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

// redo queues again a span whose flight has failed, and of which no packet can still land.
func (b *Batch) redo(s span) {
	b.flights--
	b.todo = append(b.todo, s)
	b.leaveQueue() // its lane is that of the last span
	if b.err == nil {
		b.err = b.checkRoutes()
	}
	if b.err == nil {
		b.peer.counts.RetriedBytes += s.bytes
	}
	b.advance()
}

func (b *Batch) finish(err error) {
	p := b.peer
	b.leaveQueue()
	if b.state == notifying {
		p.timeStall()
	}
	last := len(p.batches) - 1
	p.batches[last].index, p.batches[b.index] = b.index, p.batches[last]
	p.batches = slices.Delete(p.batches, last, last+1)
	b.state, b.err = idle, nil
	if b.unfenced && !errors.Is(err, p.err) {
		err = fmt.Errorf("%w, and its requests may still land at the peer: %w", err, p.err)
	}
	switch {
	case b.then != nil: // the peer counts the write that this batch has carried out
		b.then(err)
	case err != nil:
		b.err = p.countError(fmt.Errorf("transfer: batch to %v: %w", p, err))
	default:
		b.countSuccess()
	}
	if b.done != nil {
		close(b.done)
		b.done = nil
	}
	b.ended.Broadcast()
}

// quiesce is called when a segment is closed. Of the batches that use the segment, it aborts those that have more to
// post. It adds each of them to users until its flights have ended.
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
// Unlike fifo.List it links the batches themselves, which saves a few instructions for each flight.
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
