package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// Serve accepts control connections from l, which may be a TLS listener, until the caller closes l or the engine. It
// then returns an error that matches net.ErrClosed or uverbs.ErrClosed. Like http.Serve, it closes l.
//
// Closing l leaves the peers connected. A program gets the Peer of an accepted connection from a Notification, or in
// Config.Authorize.
func (e *Engine) Serve(l net.Listener) error {
	defer l.Close()
	defer context.AfterFunc(e.ctx, func() { _ = l.Close() })() // Accept reports it
	for {
		conn, err := l.Accept()
		var transient interface{ Temporary() bool }
		switch {
		case err == nil:
			if _, err := e.newPeer(conn, false); err != nil {
				e.countFailure(failedHandshake, err)
				e.config.Logger.Warn("transfer turns a peer away", "peer", conn.RemoteAddr(), "error", err)
			}
		case e.ctx.Err() != nil:
			return errEngineClosed
		case errors.As(err, &transient) && transient.Temporary(): // as when the process is out of descriptors for now
			e.config.Logger.Warn("transfer cannot accept a peer", "error", err)
			time.Sleep(firstPause)
		default:
			return fmt.Errorf("transfer: serve: %w", err)
		}
	}
}

// Dial connects to an engine that serves the TCP address, which need not be on an RDMA network. It returns once one
// rail has carried traffic. The other rails join as they pass the same test.
func (e *Engine) Dial(ctx context.Context, address string) (*Peer, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		e.countFailure(failedHandshake, err)
		return nil, fmt.Errorf("transfer: %w", err)
	}
	return e.Attach(ctx, conn)
}

// Attach is like Dial, over a connection that the caller has made, such as one with TLS. The other side calls Serve or
// Attach. The connection needs working deadlines. The engine takes it over, and closes it even if Attach fails.
func (e *Engine) Attach(ctx context.Context, conn net.Conn) (*Peer, error) {
	p, err := e.newPeer(conn, true)
	if err == nil {
		err = p.awaitRail(ctx)
		if err == nil {
			return p, nil
		}
		p.end(err)
		<-p.done
	}
	e.countFailure(failedHandshake, err)
	return nil, fmt.Errorf("transfer: connect to %v: %w", conn.RemoteAddr(), err)
}

func (p *Peer) awaitRail(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wantRails()
	for len(p.up) == 0 {
		switch {
		case p.err != nil:
			return p.withRails(p.err)
		case p.stranded():
			return p.withRails(ErrNoRail)
		}
		if err := p.railsChanged.Park(ctx, nil, &p.mu); err != nil {
			return p.withRails(err)
		}
	}
	p.attaching = false
	return nil
}

// newPeer starts a peer on conn. It closes conn if it fails.
func (e *Engine) newPeer(conn net.Conn, attaching bool) (*Peer, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	var refusal error
	if most := e.config.MaxPeers; len(e.peers)+e.lingering >= most {
		refusal = fault.ExceededAs(ErrRefused, "MaxPeers", most+1, most, "the engine has its MaxPeers of %d, counting those whose notifications it has not collected", most)
	}
	if e.ctx.Err() != nil {
		refusal = errEngineClosed
	}
	if refusal != nil {
		e.turnAway(conn, refusal)
		return nil, refusal
	}
	p := &Peer{
		engine: e, conn: conn, attaching: attaching, done: make(chan struct{}), replan: make(chan struct{}, 1),
		opening: make(chan struct{}, maxSegmentCalls), revoking: make(chan struct{}, maxSegmentCalls),
		calls: map[uint32]answer{}, inbound: map[uint32]*inbound{}, opened: map[uint64]*RemoteSegment{}, granted: map[uint64]*Segment{},
	}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	p.out.filled, p.out.frames = make(chan struct{}, 1), preamble()
	p.out.send(kindPorts, e.describePorts())
	e.peers[p] = struct{}{}
	go p.run()
	return p, nil
}

// turnAway sends the reason to a refused connection and closes it. If too many are being refused at once, it only
// closes it. The caller holds mu.
func (e *Engine) turnAway(conn net.Conn, reason error) {
	const mostAtOnce = 64
	if e.turningAway >= mostAtOnce {
		_ = conn.Close() // the caller reports reason, which matters more
		return
	}
	e.turningAway++
	go func() {
		body := encode(&goodbyeMessage{idle: true, reason: reason.Error()})
		// Closing with unread data would reset the connection, and could take the reason with it. Errors have nobody to go to.
		_ = conn.SetDeadline(time.Now().Add(lingerTime))
		_, _ = conn.Write(append(appendHeader(preamble(), kindGoodbye, 0, len(body)), body...))
		_, _ = io.Copy(io.Discard, conn)
		_ = conn.Close()
		e.mu.Lock()
		defer e.mu.Unlock()
		e.turningAway--
	}()
}
