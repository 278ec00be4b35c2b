package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
)

// serveTCP accepts each TCP connection and says hello at once, so that a dialer can tell a busy listener from a program
// that will never say hello.
func (l *Listener) serveTCP() {
	waiting := make(chan struct{}, waitingDialers)
	for {
		stream, err := l.tcp.Accept()
		if l.ctx.Err() != nil {
			if err == nil {
				_ = stream.Close() // the program has not seen this stream
			}
			return
		}
		if err != nil { // usually the process is out of descriptors, which is temporary
			l.config.logger().Warn("RDMA listener cannot accept over TCP", slog.Any("error", err))
			select {
			case <-time.After(reactor.TickInterval):
			case <-l.ctx.Done():
			}
			continue
		}
		n := &negotiation{stream: stream, config: l.config}
		n.config.overTCP, n.config.LocalAddr = true, netip.AddrPort{}
		select {
		case waiting <- struct{}{}:
			l.workers.Go(func() {
				defer func() { <-waiting }()
				l.queueStream(n)
			})
		default:
			refusal := fmt.Errorf("the listener's backlog of %d requests is full; try again later", waitingDialers)
			_, _ = stream.Write(append(n.config.streamHello().bytes(), reasonFrame(frameReject, refusal)...))
			l.workers.Go(func() { l.dropStream(n, refusal) })
		}
	}
}

// queueStream admits a dialer to the backlog only after its hello, so that a port scanner never takes a slot.
func (l *Listener) queueStream(n *negotiation) {
	ctx, cancel := context.WithTimeout(l.ctx, l.config.handshakeTimeout())
	defer cancel()
	err := interruptible(ctx, n.stream, func() error { return exchange(n.stream, n.hello(), n.readHello) })
	if err != nil {
		l.dropStream(n, err)
		return
	}
	admitted := l.admit(func(ctx context.Context, clock *dialerClock) (*Conn, error) {
		c, err := l.negotiate(ctx, clock, n)
		if err != nil {
			l.dropStream(n, clock.explain(err))
			return nil, err
		}
		n.handOver(c)
		return c, nil
	})
	if !admitted {
		l.dropStream(n, l.refuseStream(n, context.Cause(l.ctx)))
	}
}

func (l *Listener) negotiate(ctx context.Context, clock *dialerClock, n *negotiation) (*Conn, error) {
	n.clock, n.config.OwnBuffers = clock, n.config.OwnBuffers || n.theirs.window == 0
	n.config.Poller = n.config.pollerFor(n.theirs)
	err := l.reserveMemory(ctx, clock, n.config)
	if err == nil {
		n.offer, err = newOffer(n.config, netip.Addr{})
	}
	if err != nil {
		return nil, l.refuseStream(n, err)
	}
	return n.runAfter(ctx, func() error { return nil })
}

func (l *Listener) refuseStream(n *negotiation, reason error) error {
	_, _ = n.stream.Write(reasonFrame(frameReject, reason)) // a dialer that has gone needs no reason
	return reason
}

// dropStream closes the stream of a failed handshake. It first reads until the dialer closes, because unread data would
// reset the stream, and the dialer could lose the reason.
func (l *Listener) dropStream(n *negotiation, err error) {
	n.windowShare.release()
	_ = n.stream.SetDeadline(time.Now().Add(lingerTime))
	_, _ = io.Copy(io.Discard, n.stream)
	_ = n.stream.Close() // err matters more
	_, remote := tcpAddrs(n.stream)
	// A dialer closes without a hello if another of its attempts has won, which is no failure.
	l.reportFailure(remote, err, n.theirs == hello{} && errors.Is(err, io.ErrUnexpectedEOF))
}
