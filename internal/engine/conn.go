package engine

import (
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A link tells of the end of a connection: the connection manager's side of it, or the stream over which it was made.
type link interface {
	Done() <-chan struct{}
	Err() error
	Close() error
}

// A Conn is a reliable connection. Every error of a posted request ends it.
type Conn struct {
	domain *Domain
	config Config
	qp     *uverbs.QP
	rules  *provider.SendRules
	number uint32
	room   *cqRoom
	// reserved is the connection's part of the room.
	reserved int
	// release closes what was made for this connection alone.
	release func() error
	// leftovers is what teardown failed to give back. It is set before done is closed.
	leftovers error
	done      chan struct{}

	// These are set before the connection is handed out.
	local, remote netip.AddrPort
	peerGID       netip.Addr // unless the connection manager has connected it
	peerData      []byte
	maxPiece      int
	maxRead       func() int // or nil, if that is maxPiece

	mu   sync.Mutex
	link link
	peer hello
	// metered is set if both sides count messages against the other's window.
	metered      bool
	controlSends bool // whether control messages are sends
	sizesAgreed  bool // whether every message is known to fit its buffer
	sendQueue
	recvQueue
	pools   map[poolKey]*Pool
	handler Handler // also guarded by the domain's pollMu

	heard bool // whether the peer has answered or sent anything since the last tick
	idle  time.Duration

	started bool
	failing bool  // no more requests are posted
	cause   error // why, if that is known
	closed  bool  // by the program
	err     error // set when teardown is over and all buffers are back
}

// newConn creates a connection that is ready for the peer's messages, and not yet connected.
// placement has the port and addresses of its queue pair. deviceName counts if config has no device.
func newConn(config Config, placement uverbs.QPConfig, deviceName string) (c *Conn, err error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	inKernel(func() {
		d, release := config.Domain, func() error { return nil }
		if d == nil {
			if d, release, err = ownDomain(config, deviceName); err != nil {
				return
			}
		}
		c = &Conn{domain: d, config: config.withDefaults(d), release: release, done: make(chan struct{})}
		if err = c.build(placement); err != nil {
			c, err = nil, errors.Join(err, release())
		}
	})
	return c, err
}

func ownDomain(config Config, deviceName string) (d *Domain, release func() error, err error) {
	device, giveBack := config.Device, func() error { return nil }
	if device == nil {
		if device, giveBack, err = BorrowDevice(deviceName, nil); err != nil {
			return nil, nil, err
		}
	}
	domainConfig := DomainConfig{Spin: config.Spin, CopyBuffers: config.CopyBuffers}
	if !config.DirectRecv {
		domainConfig.MaxMessage = config.MaxMessage
	}
	if d, err = NewDomain(device, domainConfig); err != nil {
		return nil, nil, errors.Join(err, giveBack())
	}
	return d, func() error { return errors.Join(d.Close(), giveBack()) }, nil
}

func (c *Conn) build(qpConfig uverbs.QPConfig) (err error) {
	d, config := c.domain, &c.config
	qpConfig.SendDepth, qpConfig.MaxSendSGE, qpConfig.MaxInline, qpConfig.MaxRecvSGE = config.SendDepth, config.MaxSendSGE, MaxInline, 1
	switch {
	case config.DirectRecv:
		qpConfig.RecvDepth = config.RecvDepth
	case d.shared != nil && !config.OwnBuffers:
		qpConfig.SRQ = d.shared.srq
	default:
		// If only the window fits the device, the other buffers take their turn as receives complete.
		qpConfig.RecvDepth = max(config.RecvDepth, min(config.RecvDepth+controlBuffers, d.attr.MaxDepth))
	}
	c.reserved = qpConfig.SendDepth + qpConfig.RecvDepth
	c.slots = make([]slot, provider.RingSize(uint32(config.SendDepth)))
	c.maxCovers = min(maxUnsignaled, config.SendDepth/2-1)
	c.peer = hello{maxMessage: maxMaxMessage}

	// Holding mu keeps the domain from closing around a connection that it does not know yet.
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.open == nil {
		return errDomainClosed
	}
	if c.room, err = d.reserve(c.reserved); err != nil {
		return err
	}
	qpConfig.SendCQ = c.room.cq
	if c.qp, err = d.pd.NewQP(qpConfig); err == nil {
		if err = c.prepare(); err != nil {
			err = errors.Join(err, c.qp.Close(), c.freeBuffers())
		}
	}
	if err != nil {
		c.room.reserved -= c.reserved
		return err
	}
	d.open[c] = struct{}{}
	return nil
}

func (c *Conn) prepare() error {
	d := c.domain
	queue, _, _, err := verbs.Queues(c.qp)
	if err != nil {
		return err
	}
	port, err := d.Device().Port(c.qp.Config().Port)
	if err != nil {
		return err
	}
	c.number, c.rules, c.maxPiece = c.qp.Number(), &queue.Sends().SendRules, int(min(max(port.MaxMessage, 1<<20), maxPiece))
	c.limitReads()
	if err := c.prepareReceives(); err != nil {
		return err
	}
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	// An earlier queue pair of this number may have left completions for shared buffers.
	d.pollEmpty()
	if d.broken == nil {
		d.conns[c.number], d.recent = c, nil
	}
	return d.broken
}

// meet records what the peer said of itself.
func (c *Conn) meet(peer hello) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.peer, c.credits = peer, peer.window
	// Credits travel as messages, which a side without buffers posted ahead cannot be sure to get.
	c.metered = peer.window > 0 && !c.config.DirectRecv
	c.controlSends, c.sizesAgreed = peer.controlSends && c.hello().controlSends, c.metered
}

// start is called once the queue pair is connected. It takes over l, which may be nil.
func (c *Conn) start(l link, local, remote netip.AddrPort) {
	c.mu.Lock()
	c.local, c.remote, c.started = local, remote, true
	c.mu.Unlock()
	c.log(slog.LevelDebug, "RDMA connection established")
	if l != nil {
		c.follow(l)
	}
}

// follow takes over l, and ends the connection when that ends.
func (c *Conn) follow(l link) {
	c.mu.Lock()
	c.link = l
	failing := c.failing
	c.mu.Unlock()
	if failing {
		_ = l.Close() // teardown may have missed it
		return
	}
	go func() {
		select {
		case <-l.Done():
			c.Fail(nil)
		case <-c.done:
		}
	}()
}

func (c *Conn) log(level slog.Level, message string, attrs ...slog.Attr) {
	if c.config.Logger != nil {
		c.config.Logger.LogAttrs(background, level, message, append(attrs,
			slog.String("device", c.domain.Device().Name()), slog.Uint64("qpn", uint64(c.number)), slog.String("peer", c.RemoteAddr().String()))...)
	}
}

// Domain returns the domain that the connection is in.
func (c *Conn) Domain() *Domain { return c.domain }

// QP returns the queue pair, to be queried only.
func (c *Conn) QP() *uverbs.QP { return c.qp }

// Config returns the connection's settings with the defaults filled in.
func (c *Conn) Config() Config { return c.config }

// PeerData returns the peer's user data or answer, or a foreign peer's padded private data.
func (c *Conn) PeerData() []byte { return c.peerData }

// LocalAddr returns this side's address. The port is 0 without the connection manager.
func (c *Conn) LocalAddr() netip.AddrPort {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.local
}

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.remote
}

// PeerMaxMessage returns the size of the peer's receive buffers, or 1 GiB if it has not said.
func (c *Conn) PeerMaxMessage() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.peer.maxMessage
}

// PeerWindow returns how many messages the peer takes ahead, or 0 if it has not said.
func (c *Conn) PeerWindow() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.peer.window
}

// Done is closed when the connection has ended and the device has given back every buffer.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns nil until Done is closed, and then why the connection ended.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}
