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

// A Conn is a reliable connection. Every error of a posted request ends it.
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
	// leftovers is what teardown failed to give back. It is set before done is closed.
	leftovers error
	done      chan struct{}

	// These are set before the connection is handed out.
	peerGID  netip.Addr // unless the connection manager has connected it
	peerData []byte
	peer     hello
	terms
	pieceLimits

	credits   creditLedger
	keepAlive keepAlive

	// mu comes before the locks of the queue, the pools and the domain's fan-in. It is not held around a post to the send queue.
	mu            sync.Mutex
	local, remote netip.AddrPort
	life
	recvQueue
	direct      directQueue
	shutdown    shutdown
	sizesAgreed bool // whether every message is known to fit its buffer
	// windowShare is the memory that backs the window, until teardown.
	windowShare *windowShare
	// handshakeTraffic is what the send queue had counted when the handshake ended.
	handshakeTraffic sendq.Stats
}

// terms is what follows from the two hellos.
type terms struct {
	metered      bool // whether both sides count messages against the other's window
	controlSends bool // whether control messages are sends
}

// newConn creates a connection that is ready for the peer's messages, and not yet connected.
// placement has the port and addresses of its queue pair. deviceName counts if config has no device.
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
		// If only the window fits the device, the other buffers take their turn as receives complete.
		qpConfig.RecvDepth = max(config.RecvDepth, min(config.RecvDepth+controlBuffers, d.attr.MaxDepth))
	}
	shard := d.shardFor(config.Poller)
	c.peer, c.set, c.copies = hello{maxMessage: maxMaxMessage}, shard.set, shard.copies.NewAccount()

	// Holding mu keeps the domain from closing around a connection that it does not know yet.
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

// meet records what the peer said of itself.
func (c *Conn) meet(peer hello) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Credits travel as messages, which a side without buffers posted ahead cannot be sure to get.
	c.peer, c.metered = peer, peer.window > 0 && !c.config.DirectRecv
	c.controlSends, c.sizesAgreed = peer.controlSends && c.hello().controlSends, c.metered
	agreed := sendq.Terms{MaxMessage: peer.maxMessage, Escape: c.escape}
	if c.metered {
		agreed.Window = peer.window
	}
	c.queue.Agree(agreed)
}

// A sink is a Conn with the methods that only its poller calls.
type sink Conn

func (s *sink) Complete(completions []work.Completion) {
	c := (*Conn)(s)
	var succeeded *work.Completion // which stands for those before it too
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

// Queue returns the sending half, for requests that are not waited for at once.
func (c *Conn) Queue() *sendq.Queue { return &c.queue }

// Copies returns the connection's account of its domain's copy buffers.
func (c *Conn) Copies() *bufpool.Account { return &c.copies }

// Set returns what those who wait for the connection poll.
func (c *Conn) Set() *reactor.Set { return c.set }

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
func (c *Conn) PeerMaxMessage() int { return c.peer.maxMessage }

// PeerWindow returns how many messages the peer takes ahead, or 0 if it has not said.
func (c *Conn) PeerWindow() int { return c.peer.window }
