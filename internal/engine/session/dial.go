package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// Dial connects through the connection manager, or over TCP as config.Meeting says. Unless
// the peer is foreign, data has crossed the RDMA path in both directions when it returns.
func Dial(ctx context.Context, addr string, config Config) (*Conn, error) {
	config.Accept = nil
	c, err := dial(ctx, addr, config)
	if errors.Is(err, errNeedsOwnBuffers) {
		config.OwnBuffers = true
		c, err = dial(ctx, addr, config)
	}
	if err != nil {
		return nil, fmt.Errorf("dial %q over RDMA: %w", addr, err)
	}
	return c, nil
}

// FindDevice returns the name of the device that Dial would use. It makes a trial connection, which the listener's Accept
// never returns.
func FindDevice(ctx context.Context, addr string, config Config) (string, error) {
	config.onlyLooking = true
	c, err := Dial(ctx, addr, config)
	if err != nil {
		return "", err
	}
	return c.domain.Device().Name(), c.Close()
}

var (
	// A dialer learns only from the listener's hello that it needs buffers of its own. A queue pair cannot leave its shared
	// receive queue, so the dialer connects again.
	errNeedsOwnBuffers = errors.New("the listener takes no credits, so the dialer starts over with buffers of its own")
	errOnlyLooking     = errors.New("the dialer has found which of its devices reaches the listener, and starts over on that one")
)

func dial(ctx context.Context, addr string, config Config) (*Conn, error) {
	if err := config.checkManaged(); err != nil {
		return nil, err
	}
	target, err := routing.LookUp(ctx, addr)
	if err != nil {
		return nil, err
	}
	if target.Port == 0 {
		return nil, fault.Invalid("nothing listens on port 0; pass the port that Listener.Addr reports")
	}
	listener, err := reach(ctx, target, config)
	if lacksRDMA(err) {
		return nil, cmp.Or(config.checkHostOrdered(), err)
	}
	if err != nil {
		return nil, err
	}
	return listener.finish(ctx)
}

// A managedContact is a listener that has accepted through the connection manager.
type managedContact struct {
	conn *Conn
	link *cm.Conn
}

// reachManaged connects through the connection manager. It calls doubt if the request has had no answer yet, and left by a
// route that may not lead to the peer.
func reachManaged(ctx context.Context, peer netip.AddrPort, config Config, doubt func()) (contact, error) {
	l, err := cm.Resolve(ctx, peer.String(), cm.Config{Device: config.device(), LocalAddr: config.LocalAddr})
	if err != nil {
		return nil, err
	}
	c, err := newManagedConn(config, l)
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	// The check is delayed, because most listeners answer before it is needed.
	check := time.AfterFunc(staggerTime, func() {
		usual, reach := routing.KernelChoice(config.system(), l.RemoteAddr().Addr())
		elsewhere := usual.Addr != routing.Plain(l.LocalAddr().Addr()) && usual.Addr != routing.Plain(l.RemoteAddr().Addr())
		if elsewhere || reach == kernel.DefaultRoute {
			doubt()
		}
	})
	defer check.Stop()
	m := managedContact{c, l}
	if err := l.Connect(handshake.WithHooks(ctx, handshake.Hooks{Ended: c.linkEnded}), c.qp, c.params()); err != nil {
		return nil, errors.Join(withReason(err), m.abandon())
	}
	return m, nil
}

// withReason turns a rejection from a pureverbs listener into a *RejectError.
func withReason(err error) error {
	if rejected, is := errors.AsType[*cm.RejectError](err); is {
		if reason, ours := handshake.ParseRejection(rejected.Data); ours {
			return &RejectError{Reason: reason}
		}
	}
	return err
}

func (m managedContact) abandon() error { return errors.Join(m.conn.Close(), m.link.Close()) }

func (m managedContact) finish(ctx context.Context) (*Conn, error) {
	if err := m.conn.greet(ctx, m.link); err != nil {
		return nil, errors.Join(err, m.abandon())
	}
	return m.conn, nil
}

func newManagedConn(config Config, l *cm.Conn) (_ *Conn, err error) {
	if config.Port != 0 && config.Port != l.Port() {
		return nil, fault.Invalid("Port is %d, but %v is an address of port %d of %s; use one of that port", config.Port, l.LocalAddr().Addr(), l.Port(), l.DeviceName())
	}
	name := l.DeviceName()
	if config, err = config.on(name); err != nil {
		return nil, err
	}
	return newConn(config, uverbs.QPConfig{Port: l.Port()}, name)
}

// params returns what goes into the connection manager's request or reply.
func (c *Conn) params() cm.Params {
	params := cm.Params{UserData: c.config.UserData, QP: c.config.QP}
	if !c.config.Foreign {
		params.UserData = c.hello().bytes()
	}
	return params
}

// greet runs the dialer's part of the handshake, after the connection manager has connected the queue pairs.
func (c *Conn) greet(ctx context.Context, l *cm.Conn) error {
	if c.config.Foreign {
		c.peerData = l.PeerData()
		c.start(l, l.LocalAddr(), l.RemoteAddr())
		return nil
	}
	peer, err := parseHello(l.PeerData(), c.config.Protocol)
	if err != nil {
		return err
	}
	c.meet(peer)
	c.start(l, l.LocalAddr(), l.RemoteAddr())
	stream := &messageStream{ctx: ctx, conn: c}
	if peer.window == 0 && c.config.sharesBuffers() {
		_ = stream.write(reasonFrame(frameReject, errNeedsOwnBuffers)) // this frame only keeps a warning out of the peer's log
		return errNeedsOwnBuffers
	}
	if c.config.onlyLooking {
		return stream.write(reasonFrame(frameReject, errOnlyLooking))
	}
	if err := stream.write(appendFrame(nil, frameGreeting, c.config.UserData)); err != nil {
		return err
	}
	c.peerData, err = stream.readFrame(frameAccept)
	return err
}

// A messageStream carries the frames of a handshake as messages. No message holds parts of two frames.
type messageStream struct {
	ctx    context.Context
	conn   *Conn
	piece  [handshakePiece]byte
	unread []byte
}

const handshakePiece = 4096

func (s *messageStream) write(frame []byte) error {
	for most := min(handshakePiece, s.conn.PeerMaxMessage()); len(frame) > 0; {
		n := min(most, len(frame))
		if err := s.conn.Send(s.ctx, work.OpSend, frame[:n], 0); err != nil {
			return fmt.Errorf("send the handshake: %w", err)
		}
		frame = frame[n:]
	}
	s.conn.discountSent()
	return nil
}

func (s *messageStream) Read(p []byte) (int, error) {
	if len(s.unread) == 0 {
		result := s.conn.Recv(s.ctx, s.piece[:])
		if errors.Is(result.Err, io.ErrShortBuffer) || result.Err == nil && result.Len == 0 {
			return 0, protocolError("it sent a handshake message of %d bytes", result.Len)
		}
		if result.Err != nil {
			return 0, fmt.Errorf("receive the handshake: %w", result.Err)
		}
		s.conn.discountReceived(result.Len)
		s.unread = s.piece[:result.Len]
	}
	n := copy(p, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

func (s *messageStream) readFrame(want frameKind) ([]byte, error) {
	body, err := readFrame(s, want)
	if err == nil && len(s.unread) > 0 {
		return nil, protocolError("it sent %d bytes beyond its handshake", len(s.unread))
	}
	return body, err
}

// describeAddr leaves out the port of a connection that has none.
func describeAddr(addr netip.AddrPort) string {
	if addr.Port() == 0 {
		return addr.Addr().String()
	}
	return addr.String()
}
