package transfer

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A link is one connection over a rail, and carries only this side's requests. The peer has links of its own.
//
// A link is connected, tested with one request, and then stays in the peer's up list until it fails. It is never
// repaired, but retired in three steps: the local device lets go of its requests, the peer closes its target, and only
// then is its work posted again. That way, nothing that the link carried can land after its batch has ended.
type link struct {
	peer    *Peer
	rail    *rail
	adapter *adapter
	way     session.Way
	id      uint32
	ctx     context.Context // ends when the link fails
	cancel  context.CancelCauseFunc
	retired chan struct{}

	// Connecting sets these.
	queue                     *sendQueue
	seat                      int
	route                     *uverbs.AH // on SRD
	accepted                  bool       // the peer has a target for it
	longestWrite, longestRead uint64

	// The peer's mu guards the rest.
	err     error
	stopped bool // its completions no longer count
	worked  bool // it has moved data of a batch
	holding bool
	quiet   reactor.Cond // signals that it may have no flights or no completions left

	sends   []work.Send // of the next flight
	sges    [maxBurst]work.SGE
	flights []flight // indexed by the lower half of a request's ID
	free    []int

	flying, requests, pending int
	bytes                     uint64
	window, slice             uint64
	depth                     int
	moved                     uint64 // bytes that it has moved lately while other links were busy too
	used                      bool   // it has posted since the windows were last set
}

func (l *link) unordered() bool { return l.adapter.port.transport == uverbs.SRD }

// connect returns a new link that is up. If it returns nil, the rail holds the error.
func (p *Peer) connect(c candidate) *link {
	l := &link{peer: p, adapter: p.engine.ports[c.own].adapter.Load(), way: c.way, retired: make(chan struct{})}
	l.ctx, l.cancel = context.WithCancelCause(p.ctx)
	p.mu.Lock()
	p.lastLink++
	l.id, l.rail = p.lastLink, p.railOf(c.pair)
	p.mu.Unlock()

	scratch, err := l.dial()
	p.mu.Lock()
	if err == nil {
		err = l.prove(scratch)
	}
	if err != nil {
		l.fail(err)
	} else {
		l.rail.links++
		p.up = append(p.up, l)
		p.railsChanged.Broadcast()
		p.pump()
	}
	p.mu.Unlock()
	context.AfterFunc(l.ctx, l.retire)
	if err != nil {
		<-l.retired
		return nil
	}
	p.engine.config.Logger.Debug("transfer rail is up", "peer", p.String(), "rail", l.rail.String())
	return l
}

// dial connects the link to a new target at the peer. It returns the peer's memory that the test request may use.
func (l *link) dial() (scratch work.Remote, err error) {
	p, a := l.peer, l.adapter
	if a == nil {
		return scratch, uverbs.ErrDeviceLost
	}
	if err := a.join(l); err != nil {
		return scratch, err
	}
	qp, config := l.queue.qp, p.engine.config.QP
	if !l.unordered() {
		config = l.way.Complete(l.ctx, a.device, config)
	}
	own := qp.Endpoint()
	own.MTU = tuning.Smaller(own.MTU, config.MTU)
	var answer acceptMessage
	err = p.call(kindConnect, &connectMessage{
		link: l.id, port: uint8(l.rail.theirs), to: l.way.Peer, from: own,
		pkey: l.way.PKey, trafficClass: config.Path.TrafficClass, serviceLevel: config.Path.ServiceLevel,
	}, &answer)
	if err != nil {
		return scratch, err
	}
	l.accepted = true

	theirs := answer.endpoint
	blank := work.Send{Remote: work.Remote{Len: math.MaxUint64}} // a batch has checked its bounds
	config.MTU = tuning.Smaller(own.MTU, theirs.MTU)
	if l.unordered() {
		l.route, err = a.pd.NewAH(theirs, uverbs.AHConfig{Port: a.port.number})
		if err != nil {
			return scratch, err
		}
		blank.Dest = l.route.Dest(theirs.QPN, theirs.QKey)
	} else {
		config.MaxReads = min(tuning.Smaller(config.MaxReads, theirs.MaxReads), a.attr.MaxReadsIssued)
		if err := qp.Connect(theirs, config); err != nil {
			return scratch, err
		}
		blank.Flags = work.Unsignaled
	}
	l.longestWrite, l.longestRead = uint64(qp.Limits(work.OpWrite).MaxLen), uint64(qp.Limits(work.OpRead).MaxLen)
	if maxRead := verbs.Caps(a.device).MaxRead; maxRead != nil {
		l.longestRead = min(l.longestRead, uint64(maxRead(config.MTU)))
	}
	l.sends = make([]work.Send, max(min(maxBurst, l.queue.linkDepth/4), 1))
	for i := range l.sends {
		l.sends[i] = blank
		l.sends[i].Local = l.sges[i : i+1]
	}
	return answer.scratch, nil
}

// prove tests the link with one request, and waits for that. The caller holds mu.
func (l *link) prove(scratch work.Remote) error {
	l.setShare(1)
	local := l.adapter.scratch.Slice(0, probeSize)
	t := template{id: l.nextID(), op: work.OpWrite, longest: probeSize, local: regionKey{local.Addr, local.Key}, remote: regionKey{scratch.Addr, scratch.Key}}
	if l.peer.pulls {
		t.op, t.longest = work.OpRead, min(probeSize, l.longestRead)
	}
	l.encodeRun(&t, []request{{length: t.longest}}, 0, probeSize)
	l.launch(nil, span{}, 1)
	return l.awaitIdle()
}

// awaitIdle waits until the link has no flights, or has failed. The caller holds mu.
func (l *link) awaitIdle() error {
	for l.flying > 0 && l.ctx.Err() == nil {
		_ = l.quiet.Park(l.ctx, nil, &l.peer.mu) // the cause is returned below
	}
	return context.Cause(l.ctx)
}

var errReplaced = errors.New("a better rail has taken its place")

// drain retires a working link once its flights have ended.
func (l *link) drain() {
	l.peer.mu.Lock()
	l.withdraw()
	_ = l.awaitIdle() // a failure retires it too
	l.fail(errReplaced)
	l.peer.mu.Unlock()
	<-l.retired
}

// withdraw stops the link from taking more work. The caller holds mu.
func (l *link) withdraw() {
	p := l.peer
	if i := slices.Index(p.up, l); i >= 0 {
		p.up = slices.Delete(p.up, i, i+1)
		l.rail.links--
		if len(p.up) == 0 {
			p.tryAllAgain()
		}
	}
}

// fail withdraws the link and starts its retirement. Only the first cause counts. The caller holds mu.
func (l *link) fail(cause error) {
	if l.err != nil {
		return
	}
	l.err = cause
	if l.peer.err == nil {
		l.rail.err = cause
		if slices.Contains(l.peer.up, l) {
			l.peer.countFailure(failedRail, cause)
		}
	}
	l.withdraw()
	l.cancel(cause)
}

func (l *link) retire() {
	defer close(l.retired)
	p := l.peer
	if err := l.stop(); err != nil && l.adapter.ctx.Err() == nil {
		p.engine.config.Logger.Warn("transfer cannot close a queue pair", "rail", l.rail.String(), "error", err)
	}
	fenced := true
	if l.accepted {
		if err := p.call(kindRelease, &releaseMessage{link: l.id, idle: !l.hasData()}, nil); err != nil {
			fenced = false
			p.end(fault.Explain(ErrPeerGone, "the peer is gone: it could not stop a failed rail: %v", err))
		}
	}
	if l.worked && l.err != errReplaced && p.ctx.Err() == nil {
		p.engine.config.Logger.Warn("transfer rail has failed", "peer", p.String(), "rail", l.rail.String(), "error", l.err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for index := range l.flights {
		if l.flights[index].requests > 0 {
			f := l.remove(index)
			if f.batch != nil {
				f.batch.unfenced = f.batch.unfenced || !fenced
				f.batch.redo(f.span)
			}
		}
	}
	l.holdPoller()
	p.pump()
}

// hasData reports whether a stopped link has requests of a batch whose fate is unknown.
func (l *link) hasData() bool {
	return slices.ContainsFunc(l.flights, func(f flight) bool { return f.batch != nil })
}

// stop returns once the local device has let go of the link's requests. It closes a queue pair that other links share
// only if those requests do not complete in time.
func (l *link) stop() error {
	p, q := l.peer, l.queue
	ctx, cancel := context.WithTimeout(context.Background(), p.engine.config.Timeout)
	defer cancel()
	p.mu.Lock()
	l.fail(context.Cause(l.ctx))
	for q != nil && l.unordered() && l.pending > 0 && !q.broken.Load() && ctx.Err() == nil {
		_ = l.quiet.Park(ctx, nil, &p.mu) // the loop looks at ctx
	}
	l.stopped = true
	stuck := q != nil && l.unordered() && l.pending > 0
	p.mu.Unlock()
	if q == nil {
		return nil
	}
	var errs []error
	if stuck {
		q.breakDown(fmt.Errorf("its queue pair was closed for another rail's sake: %w", l.err))
		errs = append(errs, q.close())
	}
	errs = append(errs, l.adapter.leave(l))
	if l.route != nil {
		errs = append(errs, l.route.Close())
	}
	return errors.Join(errs...)
}
