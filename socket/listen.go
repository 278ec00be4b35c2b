package socket

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A ListenConfig listens for streams. The zero value works.
type ListenConfig struct {
	_ struct{}

	// Device confines RDMA to one device. By default a request may come through any.
	Device *uverbs.Device

	// MeetOverTCP makes the network "rdma" take the TCP port too, for dialers that know this host by an address without RDMA.
	// A listener on such an address takes the TCP port anyway. A listener on a wildcard address takes it only if this field is
	// set.
	MeetOverTCP bool
	// Backlog is how many RDMA connections may be in their handshake or be waiting for Accept. The default is 128, and the
	// limit is 65,536. Further dialers wait for their turn.
	Backlog int

	// BufferSize, KeepAlive, Spin and QP are as in Dialer.
	BufferSize int
	KeepAlive  time.Duration
	Spin       time.Duration
	QP         uverbs.ConnectConfig

	// Logger, if set, logs fallbacks to TCP, failed RDMA handshakes and failed RDMA connections at level Warn.
	Logger *slog.Logger
}

// A Listener is the net.Listener that a ListenConfig returns.
type Listener struct {
	network string
	addr    *net.TCPAddr
	config  session.Config
	tcp     *net.TCPListener // or nil
	// rdma is the first listener for RDMA, or nil. The goroutine that serves it closes it, and sets rdmaCloseErr.
	rdma         *session.Listener
	rdmaCloseErr error
	rdmaAddrs    []string // where "auto" tries to listen for RDMA

	ctx       context.Context // ends with Close
	cancel    context.CancelFunc
	arrivals  chan arrival
	acceptors sync.WaitGroup

	meter meter // of its handshakes and fallbacks
	conns totals

	mu       sync.Mutex
	fallback error
	// expired is closed while the deadline has passed. timer is what closes it later, or nil.
	expired chan struct{}
	timer   *time.Timer
}

type arrival struct {
	conn *Conn
	err  error
}

// Listen is net.Listen with the networks of [ListenConfig.Listen]. It returns a [*Listener].
func Listen(network, addr string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, addr)
}

// Listen listens at "host:port", and returns a [*Listener]. An empty host stands for every address, and port 0 for a free
// port. The network is "rdma", "tcp", "tcp4", "tcp6" or "auto". With "auto" the listener serves RDMA and TCP on the same
// port, or only TCP if the address has no RDMA. Once Listen has returned, ctx does not affect the listener.
func (c *ListenConfig) Listen(ctx context.Context, network, addr string) (net.Listener, error) {
	l := &Listener{arrivals: make(chan arrival), expired: make(chan struct{})}
	if err := l.open(ctx, c, network, addr); err != nil {
		return nil, setupError("listen", network, err)
	}
	l.meter.join()
	l.ctx, l.cancel = context.WithCancel(context.Background())
	if l.tcp != nil {
		l.addr = l.tcp.Addr().(*net.TCPAddr)
		l.acceptors.Go(l.acceptTCP)
	}
	// Prefer the RDMA address, because with a simulated device the TCP listener is on 127.0.0.1.
	if l.rdma != nil && (l.tcp == nil || len(l.rdmaAddrs) == 1) {
		l.addr = net.TCPAddrFromAddrPort(l.rdma.Addr())
	}
	switch l.network {
	case networkRDMA:
		l.acceptors.Go(l.serveRDMA)
	case networkAuto:
		l.acceptors.Go(l.serveAuto)
	}
	return l, nil
}

func (l *Listener) open(ctx context.Context, c *ListenConfig, network, addr string) (err error) {
	if l.network, err = parseNetwork(network, streamNetworks); err != nil {
		return err
	}
	if l.config, err = streamConfig(c.Device, c.BufferSize, c.KeepAlive, c.Spin, c.QP); err != nil {
		return err
	}
	l.config.Logger, l.config.Backlog, l.config.Meeting = c.Logger, c.Backlog, session.MeetingIf(c.MeetOverTCP)
	l.config.HandshakeFailed = l.meter.failedHandshakes.Add
	l.config.Accept = func(_ context.Context, conn *session.Conn) ([]byte, error) { return nil, admitStream(conn) }
	if err := l.config.Check(); err != nil {
		return err
	}
	switch l.network {
	case networkRDMA:
		l.rdma, err = session.Listen(addr, l.config)
	case networkAuto:
		err = l.openAuto(ctx, c, addr)
	default:
		l.tcp, err = listenTCP(ctx, net.ListenConfig{KeepAlive: c.KeepAlive}, c.Device, l.network, addr)
	}
	return err
}

func (l *Listener) acceptTCP() {
	for l.ctx.Err() == nil {
		if conn, err := l.tcp.AcceptTCP(); err != nil {
			l.offer(arrival{err: err})
		} else {
			l.offer(arrival{conn: newTCPConn(conn, &l.conns)})
		}
	}
}

// serveRDMA accepts RDMA connections. Once the RDMA listener has failed, it gives that error to every later Accept.
func (l *Listener) serveRDMA() {
	for l.ctx.Err() == nil {
		l.offer(arrival{err: l.opError("accept", l.acceptUntilError(l.rdma))})
	}
	l.rdmaCloseErr = l.rdma.Close()
}

func (l *Listener) acceptUntilError(rdma *session.Listener) error {
	for {
		conn, err := rdma.Accept(l.ctx)
		if err != nil {
			return err
		}
		l.offer(arrival{conn: newRDMAConn(conn, &l.conns)})
	}
}

func (l *Listener) offer(a arrival) {
	select {
	case l.arrivals <- a:
	case <-l.ctx.Done():
		if a.conn != nil {
			_ = a.conn.Close() // nobody has seen it
		}
	}
}

// Accept waits for the next connection, and returns a [*Conn].
func (l *Listener) Accept() (net.Conn, error) {
	l.mu.Lock()
	expired := l.expired
	l.mu.Unlock()
	err := os.ErrDeadlineExceeded
	if !isClosed(expired) {
		select {
		case a := <-l.arrivals:
			if a.err == nil {
				return a.conn, nil
			}
			if l.ctx.Err() == nil {
				return nil, a.err
			}
		case <-expired:
		case <-l.ctx.Done():
		}
	}
	if l.ctx.Err() != nil {
		err = net.ErrClosed
	}
	return nil, l.opError("accept", err)
}

func isClosed(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// SetDeadline sets the time at which pending and future calls of Accept fail with os.ErrDeadlineExceeded.
// The zero time stands for none. A deadline that passes loses no connection.
func (l *Listener) SetDeadline(t time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		return l.opError("set", net.ErrClosed)
	}
	if l.timer != nil && !l.timer.Stop() {
		<-l.expired // the timer has fired, and is about to close it
	}
	l.timer = nil
	if isClosed(l.expired) {
		l.expired = make(chan struct{})
	}
	switch expired := l.expired; {
	case t.IsZero():
	case time.Until(t) <= 0:
		close(expired)
	default:
		l.timer = time.AfterFunc(time.Until(t), func() { close(expired) })
	}
	return nil
}

// Addr returns the *net.TCPAddr that is listened on.
func (l *Listener) Addr() net.Addr { return l.addr }

// Close stops listening. The connections that Accept has returned stay open.
func (l *Listener) Close() error {
	l.mu.Lock()
	again := l.ctx.Err() != nil
	l.cancel()
	l.mu.Unlock()
	if again {
		return l.opError("close", net.ErrClosed)
	}
	var err error
	if l.tcp != nil {
		err = l.tcp.Close()
	}
	l.acceptors.Wait()
	l.meter.close()
	if err := errors.Join(err, l.rdmaCloseErr); err != nil {
		return l.opError("close", err)
	}
	return nil
}

func (l *Listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.network, Addr: l.addr, Err: err}
}
