package socket

import (
	"context"
	"errors"
	"net"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	// replySlots is the depth of a peer's send queue, which holds one reply and the engine's own requests.
	replySlots = 1 + spareSlots
	// replyBuffers is the budget of copy buffers for replies, which are registered as needed. Buffers that are stuck with a
	// peer that does not receive its replies do not count.
	replyBuffers = 32
)

func (r *Receiver) listenRDMA(addr string) error {
	config := r.config.session(r.config.BufferSize, cm.MaxRejectData)
	config.SendDepth, config.MaxSendSGE = replySlots, 1
	config.DomainFor = func(deviceName string) (*session.Domain, error) { return r.domainFor(deviceName, nil) }
	config.HandshakeFailed = r.meter.failedHandshakes.Add
	config.IsOurs = func(peerData []byte) bool {
		g, err := parsePrivateData(peerData)
		return err == nil && g.limit != noLimitSaid
	}
	listener, err := session.Listen(addr, config)
	if err != nil {
		return err
	}
	r.listener, r.addr = listener, net.TCPAddrFromAddrPort(listener.Addr())
	// If the device is known, a lack of locked memory shows now and not at the first sender.
	if host := listener.Addr().Addr(); r.config.Device != nil || listener.Managed() && !host.IsUnspecified() {
		if _, err := r.domainFor("", func() (*uverbs.Device, error) { return uverbs.OpenFor(host) }); err != nil {
			return err
		}
	}
	r.workers.Go(func() { r.acceptRDMA(listener) })
	return nil
}

func (r *Receiver) acceptRDMA(listener *session.Listener) {
	for r.awaitVacancy() {
		conn, err := listener.Accept(r.ctx)
		if err != nil {
			r.fail(err)
			return
		}
		g, err := parsePrivateData(conn.PeerData())
		p := r.newPeer(net.TCPAddrFromAddrPort(conn.RemoteAddr()), g)
		p.rdma = conn
		if g.limit != noLimitSaid {
			conn.AgreeOnSizes()
		}
		r.announce(Connected, p, nil)
		handler := &rdmaPeer{Peer: p, refused: err}
		if err != nil {
			conn.Fail(err)
		}
		conn.Handle(handler)
	}
}

// An rdmaPeer is the Handler of a Peer's connection.
type rdmaPeer struct {
	*Peer
	refused error
}

func (p *rdmaPeer) Message(conn *session.Conn, m session.Message) {
	if m.IsWrite && p.refused == nil {
		p.refused = errNotASend
		conn.Fail(p.refused)
	}
	if p.refused != nil {
		conn.Release(&m)
		return
	}
	p.receiver.deliver(p.Peer, m)
}

func (p *rdmaPeer) Ended(_ *session.Conn, err error) {
	switch {
	case p.refused != nil:
		err = p.refused
	case errors.Is(err, cm.ErrDisconnected), errors.Is(err, uverbs.ErrClosed):
		err = nil
	}
	p.receiver.announce(Left, p.Peer, err)
	go func() { _ = p.Close() }() // Close would wait for this callback, and Left has reported the error
}

func (p *Peer) replyRDMA(ctx context.Context, message []byte) error {
	return likeTCP(p.rdma.Send(ctx, work.OpSend, message, 0))
}
