package transfer

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// The limits on unanswered calls. A caller keeps to maxSegmentCalls and maxPulls, and has few for its links.
const (
	maxSegmentCalls = 64
	maxServedCalls  = 2*maxSegmentCalls + maxPulls + 4*maxRails
)

var errAtPeer = errors.New("the peer has failed")

// replyErrors has what a reply's code stands for. An unknown code counts as errAtPeer.
var replyErrors = [...]error{nil, errAtPeer, ErrNoSegment, ErrRefused, ErrNoRail}

// An answer takes the outcome of a call. It runs under the peer's mu, and in the order of the peer's frames.
type answer func(result []byte, err error)

// ask sends a call. If the peer ends first, then is told once all its queue pairs are closed. mu is held.
func (p *Peer) ask(kind frameKind, m message, then answer) {
	if p.err != nil {
		then(nil, p.err)
		return
	}
	p.lastCall++
	p.calls[p.lastCall] = then
	p.out.sendFrame(kind, p.lastCall, encode(m))
}

// call is for the calls of links. A peer that does not answer in time is ended, since its queue pairs' state is unknown.
func (p *Peer) call(kind frameKind, m, result message) error {
	ctx, cancel := context.WithTimeout(p.ctx, p.engine.config.Timeout)
	defer cancel()
	outcome := make(chan error, 1)
	p.mu.Lock()
	p.ask(kind, m, func(body []byte, err error) {
		if err == nil && result != nil {
			err = decode(body, result)
		}
		outcome <- err
	})
	p.mu.Unlock()
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		p.end(fault.Explain(ErrPeerGone, "the peer is gone: it left a request unanswered for %v", p.engine.config.Timeout))
		return p.Err()
	}
}

// callWithin makes a call once turns has room, and gives up when ctx ends. take, unless it is nil, runs as an answer does.
func (p *Peer) callWithin(ctx context.Context, turns chan struct{}, kind frameKind, m message, take func(result []byte) error) error {
	select {
	case turns <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-p.ctx.Done():
		return p.Err()
	}
	outcome := make(chan error, 1)
	p.mu.Lock()
	p.ask(kind, m, func(body []byte, err error) {
		if err == nil && take != nil {
			err = take(body)
		}
		<-turns
		outcome <- err
	})
	p.mu.Unlock()
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (p *Peer) takeReply(call uint32, body []byte) error {
	var m replyMessage
	if err := decode(body, &m); err != nil {
		return err
	}
	var outcome error
	if m.code != 0 {
		cause := errAtPeer
		if int(m.code) < len(replyErrors) {
			cause = replyErrors[m.code]
		}
		outcome = fault.Explain(cause, "the peer says: %s", m.reason)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	then := p.calls[call]
	if then == nil {
		return protocolError("it answered call %d, which is not open", call)
	}
	delete(p.calls, call)
	then(m.result, outcome)
	return nil
}

// admitCall counts a call of the peer's until reply.
func (p *Peer) admitCall() error {
	if p.served.Add(1) > maxServedCalls {
		return protocolError("it has more than %d calls open", maxServedCalls)
	}
	return nil
}

// serve answers a call in a goroutine of its own.
func (p *Peer) serve(call uint32, run func() (message, error)) error {
	if err := p.admitCall(); err != nil {
		return err
	}
	p.workers.Go(func() {
		result, err := run()
		p.reply(call, result, err)
	})
	return nil
}

func (p *Peer) reply(call uint32, result message, err error) {
	var m replyMessage
	if err == nil {
		m.result = encode(result)
	} else {
		code := slices.IndexFunc(replyErrors[:], func(known error) bool { return errors.Is(err, known) })
		m.code, m.reason = cmp.Or(uint8(max(code, 0)), 1), err.Error()
	}
	p.served.Add(-1)
	p.out.sendFrame(kindReply, call, encode(&m))
}
