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

	// Domain lets connections share a PD, completion queues and receive buffers. A connection without a Domain has its own,
	// which are closed with it. Closing a Domain also ends the Listeners that use it.
	Domain *Domain
	// Device is the device for a connection without a Domain. By default Dial uses the device on the route to the peer. If the
	// two sides meet over TCP or through Handshake, they use any pair of devices that reach each other.
	Device *uverbs.Device
	// LocalAddr is the address to connect from. Dial uses the address and the port, which may be 0. Handshake, Prepare and
	// Loopback use only the address. Listen ignores LocalAddr.
	LocalAddr netip.AddrPort
	// Source selects the local GID (the address of an RDMA port) for Handshake, Prepare and Loopback. It can select by type
	// and by interface too. Dial and Listen refuse a Source, because the kernel chooses the GID for them.
	Source uverbs.GID
	// Port is the device's physical port. By default it is the first active one. With Dial and Listen the local address
	// determines the port, and the connection fails if that is not Port.
	Port int
	// MeetOverTCP makes Dial run its handshake over TCP, and makes Listen take the TCP port as well as the RDMA port. The data
	// still goes over RDMA. Without this setting, the two sides meet over TCP only on an address that has no RDMA, and a
	// Listener on a wildcard address never does.
	MeetOverTCP bool

	// MaxMessage is the size of the largest message that this side receives, from 64 bytes to 1 GiB. The default is 32 KiB. A
	// connection in a Domain uses the Domain's MaxMessage instead. With DirectRecv, this field applies even in a Domain, and
	// its default is 1 GiB.
	MaxMessage int
	// RecvDepth is how many messages the peer may send before this side receives them, from 1 to 8,192. The default is as many
	// as fill 1 MiB, but between 8 and 64, and it is 8 if locked memory is short. This side reports received messages in
	// batches, so the peer can rely only on being just over half of RecvDepth ahead.
	//
	// With DirectRecv, RecvDepth is how many calls of Recv can have their buffers posted at once, and the default is 8.
	RecvDepth int
	// SendDepth is the size of the send queue, from 2 to 8,192. The default is 64. Calls wait while the queue is full.
	SendDepth int
	// DirectRecv makes Recv hand the caller's buffer to the device, which saves a copy if that buffer is registered. The
	// peer's Send then waits until this side calls Recv. DirectRecv has these costs:
	//
	//   - Canceling a Recv into registered memory ends the connection.
	//   - Canceling any other Recv leaves a buffer posted. The next message must fit the size of that call, or 32 KiB if
	//     that is more.
	//   - A Recv whose buffer is too short for the message may end the connection.
	//   - The peer's Shutdown ends the connection if more than one Recv is waiting.
	//   - In a Domain, the connection does not use the shared receive buffers, on either side. A dialer learns that the
	//     listener uses DirectRecv only during the handshake, and then reconnects with buffers of its own.
	DirectRecv bool

	// KeepAlive is how long the connection may be idle before the library probes the peer. The default is 1.5 s, and a
	// negative value turns probes off. The library checks every 250 ms.
	KeepAlive time.Duration
	// QP sets the queue pair's traffic class, MTU, timers and retries. Info returns the values in force. For MTU and MaxReads,
	// the connection uses the lower of the two sides' values. AckTimeout must not be negative. By default a request or a probe
	// fails after 17 s without an answer, or after 2 s on Soft-RoCE. By default the kernel chooses the Path, and a Listener
	// marks its packets as the dialer does.
	//
	// Leave RNRRetries unlimited if the peer has a Domain or uses DirectRecv. Such a peer may have no receive buffer ready,
	// even during the handshake.
	QP uverbs.ConnectConfig
	// Spin is DomainConfig.Spin for a connection without a Domain.
	Spin time.Duration

	// UserData is sent to the peer in the handshake, and may have up to MaxUserData bytes. Prepare has no handshake, and
	// ignores it.
	UserData []byte
	// Accept, if set, decides on each connection of a Listener or of Handshake. Calls may be concurrent. If the answer is not
	// nil, the peer gets it instead of UserData. An error rejects the connection, and the peer gets the error's text.
	//
	// With Handshake, the context is the one that was passed to Handshake. With a Listener, the context ends after
	// HandshakeTimeout, or when Listener.Close is called. Close waits for the calls that are running.
	Accept func(context.Context, *Request) (answer []byte, err error)
	// HandshakeTimeout is how long a Listener waits for each step of a dialer's handshake, and for the Accept hook. The
	// default is 10 s.
	HandshakeTimeout time.Duration
	// Backlog is how many of a Listener's connections may be in their handshake or be waiting for Listener.Accept. The default
	// is 128, and the limit is 65,536. Further dialers wait for their turn.
	Backlog int

	// Logger, if set, logs failed handshakes and connections at level Warn, and other connection events at level Debug.
	Logger *slog.Logger
}

// A Request describes a connection on which Config.Accept is to decide.
type Request struct {
	_ struct{}

	RemoteAddr netip.AddrPort
	UserData   []byte
	// PD is the connection's protection domain. The hook can register memory in it, and put that memory's Remote into the
	// answer.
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
