package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/uverbs"
)

// serveManaged takes the requests of the connection manager.
func (l *Listener) serveManaged() {
	for {
		request, err := l.managed.Next(l.ctx)
		if err != nil {
			l.cancel(fmt.Errorf("the listener on %v failed: %w", l.Addr(), err))
			return
		}
		admitted := l.admit(func(ctx context.Context, clock *dialerClock) (*Conn, error) {
			c, err := l.answer(ctx, clock, request)
			if err != nil {
				asksAgain := errors.Is(err, syscall.EMSGSIZE) && (!l.config.Foreign || l.config.IsOurs != nil && l.config.IsOurs(request.PeerData()))
				l.reportFailure(request.RemoteAddr(), clock.explain(err), asksAgain)
			}
			return c, err
		})
		if !admitted {
			_ = l.reject(request, context.Cause(l.ctx)) // the listener is closing, and has nobody to tell
			return
		}
	}
}

func (l *Listener) answer(ctx context.Context, clock *dialerClock, request *cm.Conn) (*Conn, error) {
	c, err := l.hear(ctx, clock, request)
	if err == nil && !l.config.Foreign {
		clock.stop()
		answer, refusal := c.judge(ctx, clock)
		frame := appendFrame(nil, frameAccept, answer)
		if refusal != nil {
			frame = reasonFrame(frameReject, refusal)
		}
		clock.start()
		err = closeOnError(c, cmp.Or(refusal, (&messageStream{ctx: ctx, conn: c}).write(frame)))
	}
	if err != nil {
		return nil, errors.Join(err, request.Close())
	}
	return c, nil
}

// hear accepts a request of the connection manager, and reads the dialer's user data.
func (l *Listener) hear(ctx context.Context, clock *dialerClock, request *cm.Conn) (c *Conn, err error) {
	var peer hello
	config := l.config
	if !config.Foreign {
		if peer, err = parseHello(request.PeerData(), config.Protocol); err != nil {
			return nil, l.reject(request, err)
		}
		config.OwnBuffers, config.Poller = config.OwnBuffers || peer.window == 0, config.pollerFor(peer)
	}
	if err := l.reserveMemory(ctx, clock, config); err != nil {
		return nil, l.reject(request, err)
	}
	if c, err = newManagedConn(config, request); err != nil {
		return nil, l.reject(request, err)
	}
	if config.Foreign {
		c.peerData = request.PeerData()
	} else {
		c.meet(peer)
	}
	err = request.Accept(handshake.WithHooks(ctx, handshake.Hooks{Answered: clock.start, Ended: c.linkEnded}), c.qp, c.params())
	switch {
	case err == nil:
		c.start(request, request.LocalAddr(), request.RemoteAddr())
		if !config.Foreign {
			c.peerData, err = (&messageStream{ctx: ctx, conn: c}).readFrame(frameGreeting)
		}
	case errors.Is(err, uverbs.ErrInvalid) && request.Err() == nil: // the device refused a setting, and the request can still be rejected
		err = l.reject(request, err)
	}
	if err != nil {
		return nil, closeOnError(c, err)
	}
	return c, nil
}

// reject rejects a request, with err as the reason. A foreign dialer expects the listener's user data first, so the reason
// follows that data.
func (l *Listener) reject(request *cm.Conn, err error) error {
	var data []byte
	if l.config.Foreign {
		data = slices.Clone(l.config.UserData)
	}
	return errors.Join(err, request.Reject(handshake.AppendRejection(data, err.Error(), cm.MaxRejectData)))
}
