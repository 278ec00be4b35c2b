package qp

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Dial connects to a Listener at "host:port". It uses the kernel's connection manager, or meets the
// peer over TCP if the address has no RDMA. The addresses of a name are tried until one answers.
// When it returns, data has crossed the RDMA path both ways. A port without a listener gives
// syscall.ECONNREFUSED, and a listener's refusal a *RejectError.
func Dial(ctx context.Context, addr string, config Config) (*Conn, error) {
	conn, err := session.Dial(ctx, addr, config.session())
	return concludeHandshake(conn, err, &config)
}

// Handshake connects to the peer at the other end of stream, which calls it too.
// The two find a pair of RDMA ports that reach each other, whatever network the stream uses.
// It needs no connection manager, and over TLS it authenticates the peer. The stream
// stays the caller's, without deadlines, and is not needed afterwards.
func Handshake(ctx context.Context, stream net.Conn, config Config) (*Conn, error) {
	conn, err := session.Handshake(ctx, stream, config.session())
	return concludeHandshake(conn, err, &config)
}

// Loopback returns a connection whose peer is itself.
func Loopback(config Config) (*Conn, error) {
	conn, err := session.Loopback(config.session())
	if err != nil {
		return nil, fmt.Errorf("make a loopback connection: %w", err)
	}
	return newConn(conn, config.totals()), nil
}

// A Listener accepts connections. A slow or broken handshake affects no other. It holds up to
// Config.Backlog connections that are in their handshake or wait for Accept. The Dial of the latter has returned.
type Listener struct {
	listener *session.Listener
	totals   totals
	outer    *totals // of its Domain, or of the process
}

// Listen listens at "host:port". An empty host stands for every address, and port 0 for a free one.
// On an address without RDMA, it takes that TCP port to meet its dialers.
func Listen(addr string, config Config) (*Listener, error) {
	l, settings := &Listener{outer: config.totals()}, config.session()
	settings.HandshakeFailed = func(err error) {
		l.totals.failedHandshakes.Add(err)
		l.outer.failedHandshakes.Add(err)
	}
	listener, err := session.Listen(addr, settings)
	if err != nil {
		return nil, err
	}
	l.listener = listener
	return l, nil
}

// Accept returns the next connection that has finished its handshake.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	conn, err := l.listener.Accept(ctx)
	if err != nil {
		return nil, fmt.Errorf("accept on %v: %w", l.Addr(), err)
	}
	return newConn(conn, &l.totals, l.outer), nil
}

// Addr returns the address that is listened on.
func (l *Listener) Addr() netip.AddrPort { return l.listener.Addr() }

// Close stops listening, and closes the connections that wait for Accept. Those that it has returned carry on.
func (l *Listener) Close() error { return l.listener.Close() }

// A Pending is one end of a connection to a program with a handshake of its own.
//
// Such a connection carries only the caller's requests and keep-alive probes, which
// are empty writes: turn those off if the peer's queue pair denies remote writes. The
// peer's buffers are unknown, so a Send waits until it has posted one, and ends the
// connection if that is too small. Shutdown tells the peer nothing.
type Pending struct {
	mu        sync.Mutex
	conn      *session.Conn
	connected bool
	totals    *totals
}

// Prepare creates a queue pair, with its receive buffers posted.
func Prepare(config Config) (*Pending, error) {
	foreign := config.session()
	foreign.Foreign, foreign.OwnBuffers = true, true
	conn, err := session.Prepare(foreign)
	if err != nil {
		return nil, fmt.Errorf("prepare a connection: %w", err)
	}
	return &Pending{conn: conn, totals: config.totals()}, nil
}

// Endpoint returns what the peer needs to connect.
func (p *Pending) Endpoint() uverbs.Endpoint { return p.conn.Endpoint() }

// PD returns the protection domain that the connection will have.
func (p *Pending) PD() *uverbs.PD { return p.conn.Domain().PD() }

// Connect connects to the peer's endpoint. The zero fields of config are those of
// Config.QP. After an error it can be tried again.
func (p *Pending) Connect(remote uverbs.Endpoint, config uverbs.ConnectConfig) (*Conn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.connected {
		return nil, fault.Explain(uverbs.ErrState, "connect: it is connected already; call Prepare for each connection")
	}
	if err := p.conn.Connect(remote, config); err != nil {
		return nil, err
	}
	p.connected = true
	return newConn(p.conn, p.totals), nil
}

// Close releases the queue pair, unless Connect has turned it into a Conn. So it is safe to defer.
func (p *Pending) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.connected {
		return nil
	}
	return p.conn.Close()
}
