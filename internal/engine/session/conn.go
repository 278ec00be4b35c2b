package session

import (
	"errors"
	"log/slog"
	"net/netip"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Conn is a reliable connection. Any failure of a posted request ends the connection.
type Conn struct {
	queue  sendq.Queue
	copies bufpool.Account

	domain     *Domain
	config     Config
	qp         *uverbs.QP
	attachment *reactor.Attachment
	set        *reactor.Set
	// release closes what was made for this connection alone.
	release func() error
	// leftovers is the error from resources that teardown failed to free. It is set before done is closed.
	leftovers error
	done      chan struct{}

	// These are set before the connection is handed out.
	peerGID  netip.Addr // not set if the connection manager made the connection
	peerData []byte
	peer     hello
	terms
	pieceLimits

	credits   creditLedger
	keepAlive keepAlive

	// mu is taken before the locks of the send queue, the pools and the domain's fanIn. It is not held while posting to the
	// send queue.
	mu            sync.Mutex
	local, remote netip.AddrPort
	life
	recvQueue
	direct      directQueue
	shutdown    shutdown
	sizesAgreed bool // whether every message is known to fit its buffer
	// windowShare is the memory that is reserved for the window. Teardown releases it.
	windowShare *windowShare
	// handshakeTraffic is what the send queue had counted when the handshake ended.
	handshakeTraffic sendq.Stats
}

// terms are the settings that follow from both sides' hellos.
type terms struct {
	metered      bool // whether the connection has flow control
	controlSends bool // whether control messages are sends rather than writes
}

// newConn creates a connection whose receive buffers are posted, but which is not yet connected. placement gives the port
// and source address of its queue pair. deviceName is used only if config has no device.
func newConn(config Config, placement uverbs.QPConfig, deviceName string) (c *Conn, err error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	config.inKernel(func() {
		d, release := config.Domain, func() error { return nil }
		if d == nil {
			d, release, err = ownDomain(config, deviceName)
		}
		if err != nil {
			return
		}
		share := config.sizeWindow()
		c = &Conn{domain: d, config: config.withDefaults(d), release: release, done: make(chan struct{}), windowShare: share}
		err = c.build(placement)
		if err != nil {
			share.release()
			c, err = nil, errors.Join(err, release())
		}
	})
	return c, err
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
		// If the device's queue holds only the window, the control buffers are posted as receives complete.
		qpConfig.RecvDepth = max(config.RecvDepth, min(config.RecvDepth+controlBuffers, d.attr.MaxDepth))
	}
	shard := d.shardFor(config.Poller)
	c.peer, c.set, c.copies = hello{maxMessage: maxMaxMessage}, shard.set, shard.copies.NewAccount()

	// Holding the domain's lock keeps the domain from closing before this connection is in its list.
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.refusal != nil {
		return d.refusal
	}
	if c.attachment, err = shard.poller.Reserve(qpConfig.SendDepth + qpConfig.RecvDepth); err != nil {
		return err
	}
	qpConfig.SendCQ = c.attachment.CQ()
	if c.qp, err = d.pd.NewQP(qpConfig); err != nil {
		c.attachment.Detach(nil)
		return err
	}
	if err := c.prepare(); err != nil {
		err = errors.Join(err, c.qp.Close(), c.freeBuffers())
		c.attachment.Detach(nil)
		return err
	}
	d.open[c] = struct{}{}
	return nil
}

func (c *Conn) prepare() error {
	if err := c.queue.Init(c.qp, c.config.SendDepth, c.set, c.Fail); err != nil {
		return err
	}
	c.queue.Agree(sendq.Terms{MaxMessage: maxMaxMessage})
	if err := c.findPieceLimits(); err != nil {
		return err
	}
	if err := c.prepareReceives(); err != nil {
		return err
	}
	return c.attachment.Attach(c.qp.Number(), (*sink)(c))
}

// meet applies the peer's hello.
func (c *Conn) meet(peer hello) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Credits travel as messages, so flow control needs both sides to have buffers posted in advance.
	c.peer, c.metered = peer, peer.window > 0 && !c.config.DirectRecv
	c.controlSends, c.sizesAgreed = peer.controlSends && c.hello().controlSends, c.metered
	agreed := sendq.Terms{MaxMessage: peer.maxMessage, Escape: c.escape}
	if c.metered {
		agreed.Window = peer.window
	}
	c.queue.Agree(agreed)
}

// A sink is a Conn in its role of reactor.Sink. The separate type keeps those methods out of Conn's API.
type sink Conn

func (s *sink) Complete(completions []work.Completion) {
	c := (*Conn)(s)
	var succeeded *work.Completion // the newest success, which implies the earlier ones
	for i := range completions {
		switch wc := &completions[i]; {
		case wc.Op.IsRecv():
			c.received(wc)
		case wc.Status == work.StatusSuccess:
			succeeded = wc
		default:
			c.sendFailed(wc)
		}
	}
	if succeeded != nil {
		c.queue.Succeeded(succeeded.ID)
	}
}

func (s *sink) Fail(cause error) { (*Conn)(s).Fail(cause) }

func (c *Conn) log(level slog.Level, message string, attrs ...slog.Attr) {
	if c.config.Logger != nil {
		c.config.Logger.LogAttrs(background, level, message, append(attrs,
			slog.String("device", c.domain.Device().Name()), slog.Uint64("qpn", uint64(c.qp.Number())), slog.String("peer", c.RemoteAddr().String()))...)
	}
}

// Queue returns the sending half, for callers that submit requests without waiting for them.
func (c *Conn) Queue() *sendq.Queue { return &c.queue }

// Copies returns the connection's account of its domain's copy buffers.
func (c *Conn) Copies() *bufpool.Account { return &c.copies }

// Set returns the pollers that a goroutine must poll while it waits for the connection.
func (c *Conn) Set() *reactor.Set { return c.set }

// Domain returns the domain that the connection is in.
func (c *Conn) Domain() *Domain { return c.domain }

// QP returns the queue pair. Callers may only query it.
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
func (c *Conn) PeerMaxMessage() int { return c.peer.maxMessage }

// PeerWindow returns how many messages the peer takes ahead, or 0 if it has not said.
func (c *Conn) PeerWindow() int { return c.peer.window }
