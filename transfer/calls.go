package transfer

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
)

const (
	// These limit a peer's unanswered calls. An engine makes at most maxSegmentCalls of open and of revoke, maxPulls of
	// pull, and a few for each link.
	maxSegmentCalls = 64
	maxServedCalls  = 2*maxSegmentCalls + maxPulls + 4*maxRails
)

var errAtPeer = errors.New("the peer has failed")

// replyErrors has what a reply's code stands for. An unknown code counts as errAtPeer.
var replyErrors = [...]error{nil, errAtPeer, ErrNoSegment, ErrRefused, ErrNoRail}

// An answer takes the outcome of a call. It runs under the peer's mu, and in the order of the peer's frames.
type answer func(result []byte, err error)

// ask sends a call, and gives its outcome to then. If the peer ends first, then gets the error once all of the peer's
// queue pairs are closed. The caller holds mu.
func (p *Peer) ask(kind frameKind, m message, then answer) {
	if p.err != nil {
		then(nil, p.err)
		return
	}
	p.lastCall++
	p.calls[p.lastCall] = then
	p.out.sendFrame(kind, p.lastCall, encode(m))
}

// call makes a call for a link, and waits for the answer. It ends a peer that does not answer in time, since the state
// of that peer's queue pairs is then unknown.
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

// callWithin makes a call once the semaphore turns has room, and gives up when ctx ends. Unless take is nil, it gets
// the result under mu, even after callWithin has given up.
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

// admitCall counts a call from the peer as open, until reply answers it.
func (p *Peer) admitCall() error {
	open := p.served.Add(1)
	if open > maxServedCalls {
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
