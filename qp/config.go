package qp

import (
	"cmp"
	"context"
	"log/slog"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// MaxUserData is the limit on Config.UserData and on an accept hook's answer.
const MaxUserData = 64 << 10

// Config configures a connection. The zero value works.
type Config struct {
	_ struct{}

	// Domain lets connections share a PD, CQs and receive buffers. Without one, the
	// connection has its own, which close with it. Closing it also ends a Listener.
	Domain *Domain
	// Device is the device for a connection without a Domain. By default it is the
	// one on the route to the peer, or where the two meet over a stream, any that reaches it.
	Device *uverbs.Device
	// LocalAddr is the address to connect from. Its port may be 0, and counts only
	// for Dial. Listen ignores it.
	LocalAddr netip.AddrPort
	// Source selects the local GID, by type and interface too, for Handshake, Prepare
	// and Loopback. Dial and Listen refuse it, because the kernel chooses for them.
	Source uverbs.GID
	// Port is the device's port; by default the first active one. With Dial and Listen
	// the local address decides, and a connection through any other than Port fails.
	Port int
	// MeetOverTCP has Dial meet the peer over TCP, and Listen take the TCP port beside the RDMA one, on
	// any address. Without it they do so only on an address that has no RDMA, and never on a wildcard.
	MeetOverTCP bool

	// MaxMessage is the largest message that this side receives: 64 bytes to 1 GiB, and
	// 32 KiB by default. In a Domain, the Domain's counts instead. With DirectRecv it
	// holds in a Domain too, and the default is 1 GiB.
	MaxMessage int
	// RecvDepth is the most messages that the peer can send ahead of Recv: 1 to 8,192. By default it is 1 MiB
	// of them, between 8 and 64, or 8 where locked memory is short. The peer hears of those received in batches, so
	// it can count only on more than half. With DirectRecv it is how many calls of Recv can have their buffers posted; 8 by default.
	RecvDepth int
	// SendDepth is the size of the send queue: 2 to 8,192, and 64 by default. Calls wait for room in it.
	SendDepth int
	// DirectRecv has Recv post the caller's buffer, which spares a copy if it is
	// registered. A Send then waits for the peer's Recv. A Recv into registered memory ends the connection
	// if it is cancelled; any other leaves a buffer posted, which the next message must fit. A Recv that is too
	// short for its message may end the connection. So does the peer's Shutdown, if more than one Recv is waiting.
	DirectRecv bool

	// KeepAlive is how long the connection may be idle before the peer is probed;
	// 1.5 s by default, and never if negative. It is looked at every 250 ms.
	KeepAlive time.Duration
	// QP sets the queue pair's traffic class, MTU, timers and retries; Info reads them
	// back. Of the two sides' MTU and MaxReads the lower wins, and AckTimeout must not be
	// negative. By default a probe, or any other request, fails after 17 s without an answer, or 2 s on
	// Soft-RoCE. Path is by default the kernel's choice, and a Listener marks its packets as the dialer does.
	QP uverbs.ConnectConfig
	// Spin is as in DomainConfig, for a connection without a Domain.
	Spin time.Duration

	// UserData, of at most MaxUserData bytes, is given to the peer in the handshake. Prepare has none.
	UserData []byte
	// Accept is called for each connection of a Listener or of Handshake, perhaps
	// concurrently. An answer that is not nil goes to the peer in place of UserData.
	// An error rejects the connection, and its text goes to the peer. The context is
	// that of Handshake, or ends with the HandshakeTimeout and with Listener.Close,
	// which waits for the calls that are running.
	Accept func(context.Context, *Request) (answer []byte, err error)
	// HandshakeTimeout is how long a Listener waits for each step of a dialer's handshake, and for Accept; 10 s by default.
	HandshakeTimeout time.Duration
	// Backlog is how many of a Listener's connections may be in their handshake or wait for its
	// Accept: 128 by default, and at most 65,536. Further dialers wait for their turn.
	Backlog int

	// Logger, if set, is told of failed handshakes and connections at level Warn, and of the others at Debug.
	Logger *slog.Logger
}

// A Request is a connection that waits for the verdict of Config.Accept.
type Request struct {
	_ struct{}

	RemoteAddr netip.AddrPort
	UserData   []byte
	// PD is that of the connection, for memory whose Remote goes into the answer.
	PD *uverbs.PD
}

func (c *Config) session() session.Config {
	config := session.Config{
		Protocol: session.ProtocolQP, Device: c.Device, LocalAddr: c.LocalAddr, Source: c.Source, Port: c.Port, QP: c.QP,
		MaxMessage: c.MaxMessage, RecvDepth: c.RecvDepth, SendDepth: c.SendDepth, DirectRecv: c.DirectRecv,
		KeepAlive: c.KeepAlive, Spin: c.Spin, UserData: c.UserData, HandshakeTimeout: c.HandshakeTimeout, Logger: c.Logger,
		Meeting: session.MeetingIf(c.MeetOverTCP), Backlog: c.Backlog,
	}
	if c.Domain != nil {
		config.Domain = cmp.Or(c.Domain.domain, new(session.Domain))
	}
	if accept := c.Accept; accept != nil {
		config.Accept = func(ctx context.Context, conn *session.Conn) ([]byte, error) {
			return accept(ctx, &Request{RemoteAddr: conn.RemoteAddr(), UserData: conn.PeerData(), PD: conn.Domain().PD()})
		}
	}
	return config
}
