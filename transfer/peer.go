package transfer

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// A Peer is another engine, to which this one is connected. Either side can open the other's segments and submit
// batches, no matter which one dialed.
type Peer struct {
	engine  *Engine
	conn    net.Conn
	out     outbox
	ctx     context.Context // ends with the peer, ahead of its teardown
	cancel  context.CancelCauseFunc
	workers sync.WaitGroup
	done    chan struct{}
	// Only run uses these until done is closed. leftIdle says that the peer's goodbye reported no request in flight.
	leftIdle bool
	closeErr error

	theirTimeout      atomic.Int64  // a time.Duration
	served            atomic.Int32  // the peer's unanswered calls
	opening, revoking chan struct{} // semaphores for this side's calls of open and of revoke
	replan            chan struct{} // wakes keepPlanned
	// closingInbound keeps a release from being confirmed while another goroutine is still closing its target.
	closingInbound sync.Mutex

	failures failures

	// The engine's mu guards these.
	granted map[uint64]*Segment // what the peer has opened
	inbox   inbox

	// mu guards the rest, and the peer's links and submitted batches. Nobody polls while holding it.
	mu        sync.Mutex
	err       error
	attaching bool   // Attach has not returned the peer yet
	counts    counts // without the maps, and without what snapshot works out
	theirs    []peerPort
	calls     map[uint32]answer
	lastCall  uint32
	inbound   map[uint32]*inbound
	opened    map[uint64]*RemoteSegment

	railsWanted  bool
	slots        []*slot
	rails        []*rail
	up           []*link
	outages      int // how often the last link has gone
	lastLink     uint32
	railsChanged reactor.Cond

	scheduler
	puller
	notifier
}

// Conn returns the control connection, for its addresses or its TLS state. Do not read, write or close it.
func (p *Peer) Conn() net.Conn { return p.conn }

// String returns the peer's address on the control connection.
func (p *Peer) String() string { return fmt.Sprint(p.conn.RemoteAddr()) }

// Done returns a channel that is closed once the peer has gone or was closed, all batches for it have ended, and none
// of its requests can land any more. Wait for it before you reuse memory that a vanished peer was writing to.
func (p *Peer) Done() <-chan struct{} { return p.done }

// Err returns nil while the peer is connected, and then why it no longer is.
func (p *Peer) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

// Close disconnects the peer, fails the batches of both sides, and waits for Done. This side's writes may still land
// until the peer has heard of the close, so Cancel the batches first where that matters.
//
// Close waits for Config.Authorize to return, so that function must call it in a new goroutine.
func (p *Peer) Close() error {
	p.end(fault.Explain(fault.ErrClosed, "the peer was closed"))
	<-p.done
	return p.closeErr
}

// end begins the teardown. Only the first cause counts.
func (p *Peer) end(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil {
		return
	}
	p.err = cause
	p.out.send(kindGoodbye, &goodbyeMessage{idle: p.flights == 0, reason: cause.Error()})
	explained := p.withRails(cause)
	for _, b := range slices.Clone(p.batches) {
		if b.state != confirming { // a receipt may be on its way
			b.abort(explained)
		}
	}
	p.cancel(cause)
	p.railsChanged.Broadcast()
}

// run serves the control connection until the peer ends, and then tears the peer down.
func (p *Peer) run() {
	hangUp := func() { _ = p.conn.Close() } // the peer's error is settled by then
	context.AfterFunc(p.ctx, func() { time.AfterFunc(lingerTime, hangUp) })
	var writer sync.WaitGroup
	writer.Go(p.write)
	p.end(p.read())
	p.closeErr = p.cutInbound(p.leftIdle, nil)
	writer.Wait()
	hangUp()

	p.mu.Lock()
	for call, then := range p.calls {
		delete(p.calls, call)
		then(nil, p.err)
	}
	for p.unconfirmed.first != nil {
		p.unconfirmed.first.finish(fmt.Errorf("the data has arrived, but the notification may not have: %w", p.err))
	}
	p.countEnd()
	p.mu.Unlock()
	p.workers.Wait()
	if !errors.Is(p.err, fault.ErrClosed) {
		p.engine.config.Logger.Info("transfer peer has gone", "peer", p.String(), "error", p.err)
	}
	p.engine.forget(p)
	close(p.done)
}

// forget removes a peer that has been torn down.
func (e *Engine) forget(p *Peer) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.peers, p)
	e.departed.Add(p.snapshot())
	for _, s := range p.granted {
		delete(s.holders, p)
	}
	p.granted = nil
	p.inbox.gone = true
	if p.inbox.collected < p.inbox.received.Load() {
		e.lingering++
	}
}
