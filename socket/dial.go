package socket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/internal/tally"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Dialer dials streams. The zero value works.
type Dialer struct {
	_ struct{}

	// Device is the RDMA device to use. By default it is the one on the route to the peer.
	Device *uverbs.Device
	// LocalAddr is the address to connect from. Its port may be 0.
	LocalAddr netip.AddrPort
	// MeetOverTCP makes the network "rdma" run its handshake over TCP on any address, and not only on an address without RDMA.
	// The data still goes over RDMA.
	MeetOverTCP bool
	// Timeout limits a whole dial. By default only the context does.
	Timeout time.Duration
	// FallbackDelay is how long the network "auto" waits for RDMA before it tries TCP. The default is 2 s. The dial never
	// waits for more than half of the time until its deadline.
	FallbackDelay time.Duration

	// BufferSize is how many bytes an RDMA peer can write ahead of Read, from 16 KiB to 64 MiB. The default is 512 KiB, or a
	// 64th of the limit on locked memory if that is less. A stream locks between 1.3 and 1.7 times BufferSize.
	BufferSize int
	// KeepAlive is how long the connection may be idle before the peer is probed. The default is 1.5 s over RDMA, and that of
	// package net over TCP. A negative value turns probes off.
	KeepAlive time.Duration
	// Spin is how long a waiting call polls the device before it parks. The default is up to 50 µs. With a negative value,
	// calls park at once.
	Spin time.Duration
	// QP sets the traffic class, MTU, timers and retries of an RDMA connection, as in package qp's Config.
	QP uverbs.ConnectConfig

	// Logger, if set, logs fallbacks to TCP and failed RDMA connections at level Warn.
	Logger *slog.Logger
}

const defaultFallbackDelay = 2 * time.Second

// Dial is net.Dial with the networks of [Dialer.DialContext]. It returns a [*Conn].
func Dial(network, addr string) (net.Conn, error) { return new(Dialer).Dial(network, addr) }

// Dial is DialContext without a context.
func (d *Dialer) Dial(network, addr string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, addr)
}

// DialContext connects to "host:port", and returns a [*Conn]. Once it has returned, ctx does not affect the connection.
// The network is one of these:
//
//   - "rdma" uses RDMA. On an address without RDMA, the two sides meet over TCP and then use RDMA.
//   - "auto" uses RDMA if that works on the address, and otherwise TCP.
//   - "tcp", "tcp4" and "tcp6" are those of package net.
//
// Package net/http always asks for "tcp", so give it a function that passes the network that you want.
func (d *Dialer) DialContext(ctx context.Context, network, addr string) (net.Conn, error) {
	if d.Timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, d.Timeout)
		defer cancel()
	}
	conn, err := d.dial(ctx, network, addr)
	if err != nil {
		failedDials.Add(err)
		return nil, setupError("dial", network, err)
	}
	return conn, nil
}

func (d *Dialer) dial(ctx context.Context, network, addr string) (*Conn, error) {
	network, err := parseNetwork(network, streamNetworks)
	if err != nil {
		return nil, err
	}
	config, err := streamConfig(d.Device, d.BufferSize, d.KeepAlive, d.Spin, d.QP)
	config.LocalAddr, config.Logger, config.Meeting = d.LocalAddr, d.Logger, session.MeetingIf(d.MeetOverTCP)
	switch {
	case err != nil:
		return nil, err
	case network == networkRDMA:
		return dialStream(ctx, addr, config)
	case network != networkAuto:
		return d.dialTCP(ctx, network, addr)
	}
	conn, why := d.tryRDMA(ctx, addr, config)
	if why == nil || ctx.Err() != nil {
		return conn, why
	}
	if conn, err = d.dialTCP(ctx, network, addr); err != nil {
		return nil, fmt.Errorf("%w; before that, %w", err, why)
	}
	conn.fallback = why
	conn.meter.fallbacks.Add(why)
	if why != errLoopback {
		conn.fallback = explainFallback(why)
		warn(d.Logger, "falling back to TCP", addr, why)
	}
	return conn, nil
}

func (d *Dialer) dialTCP(ctx context.Context, network, addr string) (*Conn, error) {
	conn, err := dialTCP(ctx, net.Dialer{KeepAlive: d.KeepAlive}, d.Device, d.LocalAddr, network, addr)
	if err != nil {
		return nil, err
	}
	return newTCPConn(conn), nil
}

var errLoopback = fault.Explain(errors.Join(uverbs.ErrNoDevice, tally.NewError("loopback", "loopback address")),
	"RDMA has no loopback interface; for RDMA within one host, dial the address of a device")

// tryRDMA dials with a time limit, because the kernel takes a minute to give up on a peer that has no device.
func (d *Dialer) tryRDMA(ctx context.Context, addr string, config session.Config) (*Conn, error) {
	delay := cmp.Or(max(d.FallbackDelay, 0), defaultFallbackDelay)
	if end, limited := ctx.Deadline(); limited {
		delay = min(delay, time.Until(end)/2)
	}
	attempt, cancel := context.WithTimeout(ctx, delay)
	defer cancel()
	// RDMA maps a loopback or wildcard address to a device's address, where another service may have the port.
	if target, err := routing.LookUp(attempt, addr); err == nil && (target.Addrs[0].IsLoopback() || target.Addrs[0].IsUnspecified()) {
		return nil, errLoopback
	}
	config.Meeting = session.MeetNever
	conn, err := dialStream(attempt, addr, config)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		err = fmt.Errorf("no answer over RDMA in %v, as from a peer without a device: %w", delay.Round(time.Millisecond), err)
	}
	return conn, err
}

func dialStream(ctx context.Context, addr string, config session.Config) (*Conn, error) {
	conn, err := session.Dial(ctx, addr, config)
	if err != nil {
		return nil, err
	}
	if err := admitStream(conn); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return newRDMAConn(conn), nil
}

func warn(logger *slog.Logger, message, addr string, err error) {
	if logger != nil {
		logger.Warn(message, slog.String("addr", addr), slog.Any("error", err))
	}
}
