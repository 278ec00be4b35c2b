package session

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/hangup"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// Meeting says when Dial and Listen meet the peer over TCP, and then talk to it over RDMA.
type Meeting uint8

// The choices.
const (
	MeetWithoutRDMA Meeting = iota // on an address that the connection manager cannot serve
	MeetAlways                     // a listener serves the connection manager too, where it can
	MeetNever
)

// MeetingIf returns the Meeting that stands for the setting MeetOverTCP.
func MeetingIf(always bool) Meeting {
	if always {
		return MeetAlways
	}
	return MeetWithoutRDMA
}

// helloTime is how long a dialer waits for the listener's hello. A listener sends it as soon as it has accepted the TCP
// connection.
const helloTime = 5 * time.Second

// handshakeProbes make a dial fail within a minute if the peer's host dies, as it would with the connection manager. A
// deadline would not do, because a dialer may wait in a busy listener's backlog for any length of time.
var handshakeProbes = net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 5 * time.Second, Count: 9}

const meetingHint = `a listener on every address, such as ":7471", or on one with RDMA takes the TCP port only if MeetOverTCP is set`

// A tcpContact is a listener that has said hello over TCP.
type tcpContact struct {
	negotiation
	tcp *net.TCPConn // the negotiation's stream
}

// reachOverTCP connects, and reads the listener's hello. It writes nothing, because the port may belong to some other
// program.
func reachOverTCP(ctx context.Context, peer netip.AddrPort, config Config) (contact, error) {
	config.overTCP = true
	dialer := net.Dialer{KeepAliveConfig: handshakeProbes}
	if local := config.LocalAddr; local.IsValid() {
		if config.hasRDMA(local.Addr()) {
			local = netip.AddrPortFrom(netip.Addr{}, local.Port())
		} else {
			config.LocalAddr = netip.AddrPort{}
		}
		dialer.LocalAddr = net.TCPAddrFromAddrPort(local)
	}
	o, err := newOffer(config, netip.Addr{})
	if err != nil {
		return nil, err
	}
	stream, err := dialer.DialContext(ctx, "tcp", routing.TCPAddress(config.system(), peer.String()))
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = fault.Explain(err, "connection refused: nothing listens on that TCP port; start the server, or check the port number; %s", meetingHint)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("meet %v over TCP: %w", peer, err), o.close())
	}
	t := &tcpContact{negotiation{stream: stream, config: config, offer: o}, stream.(*net.TCPConn)}
	_ = stream.SetReadDeadline(time.Now().Add(helloTime)) // the read fails if the stream is closed
	err = interruptible(ctx, stream, t.readHello)
	if ctx.Err() == nil && errors.Is(err, os.ErrDeadlineExceeded) {
		err = fault.Explain(syscall.ETIMEDOUT, `what has that TCP port has said nothing for %v; it is stopped, or is an ordinary TCP server, as one with the network "auto" is`, helloTime)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("meet %v over TCP: %w", peer, err), t.abandon())
	}
	return t, nil
}

func (t *tcpContact) abandon() error { return errors.Join(t.stream.Close(), t.offer.close()) }

func (t *tcpContact) finish(ctx context.Context) (*Conn, error) {
	c, err := t.runAfter(ctx, func() error {
		_, err := t.stream.Write(t.hello())
		return err
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("meet %v over TCP: %w", t.stream.RemoteAddr(), err), t.stream.Close())
	}
	// From now on, a fault of the TCP network must not end the RDMA connection.
	if err := t.tcp.SetKeepAlive(false); err != nil {
		return nil, errors.Join(fmt.Errorf("meet %v over TCP: %w", t.stream.RemoteAddr(), err), c.Close(), t.stream.Close())
	}
	t.handOver(c)
	return c, nil
}

func (c *Conn) takeAddresses(stream net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.local, c.remote = tcpAddrs(stream)
}

// handOver makes the stream the connection's link if the peer keeps its end open too, and otherwise closes it.
func (n *negotiation) handOver(c *Conn) {
	if !n.theirs.keepsStream {
		_ = n.stream.Close() // all was read
		return
	}
	l := &streamLink{stream: n.stream, done: make(chan struct{})}
	l.stopWatching = hangup.Watch(n.stream, func() {
		close(l.done)
		c.linkEnded()
	})
	c.follow(l)
}

// A streamLink is a TCP connection whose handshake is finished. It carries no more data. Its end shows at once that the
// peer has closed or died, as the connection manager would show.
type streamLink struct {
	stream       net.Conn
	done         chan struct{}
	stopWatching func()
}

func (l *streamLink) Done() <-chan struct{} { return l.done }

var errStreamEnded = fmt.Errorf("%w by the peer", cm.ErrDisconnected)

func (l *streamLink) Err() error {
	select {
	case <-l.done:
		return errStreamEnded
	default:
		return nil
	}
}

func (l *streamLink) Close() error {
	l.stopWatching()
	if err := l.stream.Close(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}
