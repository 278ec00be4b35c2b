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

// Dial connects to a Listener at "host:port". It uses the kernel's RDMA connection manager, or runs the handshake over TCP
// if the address has no RDMA. If the host is a name, Dial tries its addresses until one answers. When Dial returns, data
// has crossed the RDMA path in both directions.
//
// If nothing listens on the port, the error matches syscall.ECONNREFUSED. If the listener refuses the connection, the
// error is a *RejectError.
func Dial(ctx context.Context, addr string, config Config) (*Conn, error) {
	conn, err := session.Dial(ctx, addr, config.session())
	return concludeHandshake(conn, err, &config)
}

// Handshake connects to the peer at the other end of stream. The peer must call Handshake too. The two sides find a pair
// of RDMA ports that reach each other, whatever network the stream uses. Handshake needs no connection manager, and a TLS
// stream authenticates the peer.
//
// The caller still owns the stream afterwards, and may close it. Handshake clears the stream's deadlines.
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

// A Listener accepts connections. A slow or broken handshake does not affect the others.
//
// A Listener holds up to Config.Backlog connections that are in their handshake or are waiting for Accept. The peer's Dial
// returns as soon as the handshake is over, without waiting for Accept. Up to 4,096 further dialers wait for their turn,
// and any more are rejected with that reason.
//
// The listener drops a dialer that has kept it waiting for Config.HandshakeTimeout. It drops one after only 3 s if other
// dialers are waiting and no handshake has ended meanwhile. The time that a dialer spends waiting for the listener does
// not count. The dialers that have not yet sent their user data can tie up at most a quarter of the limit on locked
// memory, or the buffers of one connection if that is more.
type Listener struct {
	listener *session.Listener
	totals   *totals
	outer    *totals // of its Domain, or of the process
}

// Listen listens at "host:port". An empty host stands for every address, and port 0 for a free port. If the address has no
// RDMA, Listen takes that TCP port and runs its handshakes there.
func Listen(addr string, config Config) (*Listener, error) {
	l, settings := &Listener{totals: new(totals), outer: config.totals()}, config.session()
	settings.HandshakeFailed = func(err error) {
		l.totals.failedHandshakes.Add(err)
		l.outer.handshakeFailed(err)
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
	return newConn(conn, l.totals, l.outer), nil
}

// Addr returns the address that is listened on.
func (l *Listener) Addr() netip.AddrPort { return l.listener.Addr() }

// Close stops listening, and closes the connections that are waiting for Accept. The connections that Accept has returned
// stay open.
func (l *Listener) Close() error { return l.listener.Close() }

// A Pending is one end of a future connection to a program that has its own way of exchanging endpoints, such as a C
// program that uses libibverbs.
//
// Such a connection carries only the caller's requests, and keep-alive probes. The probes are empty writes, so turn them
// off if the peer's queue pair denies remote writes. The library knows nothing of the peer's receive buffers. A Send
// therefore waits until the peer has posted a buffer, and ends the connection if that buffer is too small. Shutdown tells
// the peer nothing.
type Pending struct {
	mu        sync.Mutex
	conn      *session.Conn
	connected bool
	totals    *totals
}

// Prepare creates a queue pair that is not yet connected, and posts its receive buffers. It has buffers of its own even in
// a Domain.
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

// Connect connects to the peer's endpoint. The zero fields of config are taken from Config.QP. After an error, Connect can
// be called again.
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

// Close releases the queue pair. It does nothing once Connect has succeeded, so it is safe to defer.
func (p *Pending) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.connected {
		return nil
	}
	return p.conn.Close()
}
