package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

const (
	// waitingDialers limits the dialers that wait for a slot in the backlog. Such a dialer costs almost no memory.
	waitingDialers = 4096
	// Dialers that have not sent their user data can tie up at most 1/handshakeShare of the limit on locked memory.
	handshakeShare = 4
)

// A Listener runs each handshake in a goroutine of its own, so that a slow or
// broken peer costs only its own connection.
type Listener struct {
	config  Config
	addr    netip.AddrPort
	managed *cm.Listener // or nil
	tcp     net.Listener // or nil
	ctx     context.Context
	cancel  context.CancelCauseFunc
	ready   chan arrival
	workers sync.WaitGroup
	closing func() error

	// admitting lets one dialer at a time wait for the backlog. The backlog limits the connections that are in their handshake
	// or wait for Accept.
	admitting chan struct{}
	backlog   quota
	// lockedMemory limits the handshakes whose connections have receive buffers of their own.
	lockedMemory quota
}

type arrival struct {
	conn *Conn
	slot *grant
}

// Listen listens through the connection manager, or over TCP as config.Meeting says.
func Listen(addr string, config Config) (*Listener, error) {
	if err := cmp.Or(config.checkManaged(), config.checkHostOrdered()); err != nil {
		return nil, fmt.Errorf("listen on %q: %w", addr, err)
	}
	config.LocalAddr, config.Backlog = netip.AddrPort{}, cmp.Or(config.Backlog, DefaultBacklog)
	l := &Listener{config: config, ready: make(chan arrival, config.Backlog), admitting: make(chan struct{}, 1)}
	if err := l.open(addr); err != nil {
		return nil, err
	}
	l.backlog.free, l.lockedMemory.free = config.Backlog, config.affordableHandshakes()
	l.ctx, l.cancel = context.WithCancelCause(background)
	l.closing = sync.OnceValue(l.close)
	if l.managed != nil {
		l.workers.Go(l.serveManaged)
	}
	if l.tcp != nil {
		l.workers.Go(l.serveTCP)
	}
	l.workers.Go(l.stopWithCause)
	return l, nil
}

func (c Config) affordableHandshakes() int {
	each := uint64(cmp.Or(c.RecvDepth, LeastRecvDepth)+controlBuffers) * uint64(c.withDefaults(c.Domain).MaxMessage)
	return int(min(max(c.system().Memory().LockLimit/handshakeShare/each, 1), uint64(c.Backlog)))
}

// stopWithCause closes the listener's ports once the listener has ended. The listener also ends when its domain is closed,
// because it could then only reject.
func (l *Listener) stopWithCause() {
	var domainClosed <-chan struct{}
	if l.config.Domain != nil {
		domainClosed = l.config.Domain.stop
	}
	select {
	case <-domainClosed:
		l.cancel(errDomainClosed)
		if l.managed != nil {
			_ = l.managed.Close() // Accept has the cause, and dialers are refused either way
		}
	case <-l.ctx.Done():
	}
	if l.tcp != nil {
		_ = l.tcp.Close() // closing a listener loses no data
	}
}

// Addr returns the address that is listened on.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Managed reports whether the listener serves the connection manager.
func (l *Listener) Managed() bool { return l.managed != nil }

// Accept returns the next connection that has finished its handshake.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	if l.ctx.Err() != nil {
		return nil, context.Cause(l.ctx)
	}
	select {
	case next := <-l.ready:
		next.slot.release()
		return next.conn, nil
	case <-l.ctx.Done():
		return nil, context.Cause(l.ctx)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Close stops listening, and closes the connections that Accept has not returned.
func (l *Listener) Close() error { return l.closing() }

func (l *Listener) close() error {
	l.cancel(fault.Explain(uverbs.ErrClosed, "the listener is closed"))
	l.workers.Wait()
	var errs []error
	if l.managed != nil {
		errs = append(errs, l.managed.Close())
	}
	for {
		select {
		case next := <-l.ready:
			errs = append(errs, next.conn.Close())
		default:
			return errors.Join(errs...)
		}
	}
}

// admit waits for a slot of the backlog, and starts the handshake in it. It reports false if the listener ends first.
func (l *Listener) admit(handshake func(context.Context, *dialerClock) (*Conn, error)) bool {
	select {
	case l.admitting <- struct{}{}:
		defer func() { <-l.admitting }()
	case <-l.ctx.Done():
		return false
	}
	clock := &dialerClock{limit: l.config.handshakeTimeout()}
	clock.ctx, clock.cancel = context.WithCancelCause(l.ctx)
	var err error
	if clock.backlog, err = l.backlog.take(l.ctx, clock.evict); err != nil {
		clock.cancel(nil)
		return false
	}
	l.workers.Go(func() {
		defer clock.cancel(nil)
		c, err := handshake(clock.ctx, clock)
		clock.stop()
		clock.greeted()
		if err != nil {
			clock.backlog.release()
			return
		}
		l.ready <- arrival{c, clock.backlog}
	})
	return true
}

// reserveMemory waits until the listener can afford the buffers of a connection with config.
func (l *Listener) reserveMemory(ctx context.Context, clock *dialerClock, config Config) (err error) {
	if config.DirectRecv || config.sharesBuffers() {
		return nil
	}
	clock.memory, err = l.lockedMemory.take(ctx, clock.evict)
	return clock.explain(err)
}

// reportFailure logs and counts a failed handshake. It only logs, at level Debug, one that the dialer chose to end or will repeat.
func (l *Listener) reportFailure(peer netip.AddrPort, err error, harmless bool) {
	level := slog.LevelWarn
	if _, withdrawn := errors.AsType[*RejectError](err); withdrawn || harmless || errors.Is(err, ErrTryAgain) {
		level = slog.LevelDebug
	} else if l.config.HandshakeFailed != nil {
		l.config.HandshakeFailed(err)
	}
	l.config.logger().Log(background, level, "RDMA handshake failed", slog.String("peer", peer.String()), slog.Any("error", err))
}

// ErrTryAgain is wrapped by an accept hook that refuses a dialer only for now. The listener does not report such a refusal
// as a failure.
var ErrTryAgain = errors.New("try again")
