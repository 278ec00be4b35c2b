package session

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Protocol identifies the package that uses a connection. A handshake between different protocols fails.
type Protocol uint8

// The protocols. Their numbers are on the wire.
const (
	ProtocolQP Protocol = 1 + iota
	ProtocolStream
	ProtocolGroup
	ProtocolMessages // package socket's messages, which send a hello only when they meet over TCP
)

// Config configures a connection. The zero value, with a Protocol, works.
type Config struct {
	Protocol Protocol
	// Foreign is for a peer that does not use this engine. The connection then has no handshake, flow control or control
	// messages, and UserData is sent as the connection manager's private data.
	Foreign bool

	// Domain, if set, is shared with other connections. Otherwise the connection gets a domain of its own, on Device or on the
	// device that reaches the peer.
	Domain    *Domain
	Device    *uverbs.Device
	LocalAddr netip.AddrPort
	// Source selects the local GID of a connection that is made without the connection manager.
	Source uverbs.GID
	// Port selects the device's port for such a connection. With the connection manager, a connection through any other port
	// is refused.
	Port int

	// Meeting says when Dial and Listen meet over TCP.
	Meeting Meeting
	// PeerGID, if valid, is the only GID of the peer's that a negotiation accepts.
	PeerGID netip.Addr
	// Narrow, if set, restricts the devices of a negotiation. It is told how well each device reaches the peer, and returns
	// those that may be used.
	Narrow func(peerData []byte, devices map[string]Rating) (allowed []string, err error)

	// DomainFor, if set, supplies the Domain once a device has been chosen.
	DomainFor func(deviceName string) (*Domain, error)

	SendDepth  int
	MaxSendSGE int
	// MaxMessage is the size of a receive buffer. A Domain with shared buffers overrides it.
	MaxMessage int
	// RecvDepth is the window: the number of messages that the peer may send ahead. Credits are returned half a window at a
	// time. With DirectRecv, RecvDepth is the number of receives that can be posted at once.
	RecvDepth int
	// DirectRecv posts no buffers in advance. SubmitRecv and Recv post the caller's buffer instead.
	DirectRecv bool
	// OwnBuffers gives the connection receive buffers of its own, even in a Domain with shared ones. It is for a peer without
	// flow control, which could otherwise fill all the shared buffers while the program is not receiving.
	OwnBuffers bool

	// QP tunes the queue pair. For MTU and MaxReads, the connection uses the lower of the two sides' values.
	QP uverbs.ConnectConfig

	// Poller selects which of the Domain's pollers serves the connection, from 1 to MaxPoller. By default connections are
	// assigned to the pollers in turn. A dialer sends its value in the hello, and it overrides the listener's.
	Poller int

	KeepAlive   time.Duration // idle time before a probe; none if negative
	Spin        time.Duration // for a Domain of the connection's own
	CopyBuffers int           // also for a Domain of the connection's own

	UserData []byte
	// Accept is called with the connection, whose PeerData is set, before the peer learns the outcome of the handshake. If it
	// returns a nil answer, UserData is sent. If it returns an error, the connection is rejected with that reason.
	Accept           func(context.Context, *Conn) (answer []byte, err error)
	HandshakeTimeout time.Duration // of a Listener
	// Backlog bounds a Listener's connections that are in their handshake or wait for Accept.
	Backlog int
	// IsOurs, if set, tells from a foreign dialer's private data whether it is a program on this library.
	IsOurs func(peerData []byte) bool

	Logger *slog.Logger
	// HandshakeFailed, if set, is called by a Listener for each handshake that fails, unless the dialer is expected to come again.
	HandshakeFailed func(error)

	overTCP     bool // Dial or Listen has met the peer over TCP
	pathKnown   bool // QP already has the path that the kernel chose
	onlyLooking bool // for FindDevice
	windowSized bool // sizeWindow has run
}

// The defaults and limits of a Config.
const (
	DefaultSendDepth = 64
	// LeastRecvDepth is the default window when there is too little lockable memory for a wider one.
	LeastRecvDepth    = 8
	DefaultMaxMessage = 32 << 10
	DefaultBacklog    = 128
	DefaultKeepAlive  = 1500 * time.Millisecond

	MaxUserData = 64 << 10
	// MaxInline is the most that a request may carry in work.Send.Inline.
	MaxInline = 88
	// MaxPoller is the largest Poller that a hello can carry.
	MaxPoller = 31

	defaultHandshakeTimeout = 10 * time.Second
	// maxDepth keeps counts of messages within the 16 bits of a control message.
	maxDepth      = 1 << 13
	maxBacklog    = 1 << 16
	minMaxMessage = 64
	maxMaxMessage = 1 << 30
)

// Check returns an error if a field is out of range.
func (c Config) Check() error {
	if c.Domain != nil && c.Domain.pd == nil {
		return fault.Invalid("the Domain does not come from NewDomain")
	}
	var errs []error
	if len(c.UserData) > MaxUserData {
		errs = append(errs, fault.Exceeded("UserData", len(c.UserData), MaxUserData, "UserData has %d bytes, but the limit is %d; send the rest as messages", len(c.UserData), MaxUserData))
	}
	if c.Domain != nil && c.Device != nil && c.Device != c.Domain.Device() {
		errs = append(errs, fault.Invalid("Device is not the Domain's device; set only one of them"))
	}
	if local := c.localIP(); local.IsValid() && c.Source.Addr.IsValid() && local.WithZone("").Unmap() != c.Source.Addr {
		errs = append(errs, fault.Invalid("LocalAddr is %v and Source %v; set only one of them", local, c.Source.Addr))
	}
	if c.QP.AckTimeout < 0 {
		errs = append(errs, fault.Invalid("AckTimeout is %v, but must not be negative, or a dead peer would never be noticed", c.QP.AckTimeout))
	}
	if c.HandshakeTimeout < 0 {
		errs = append(errs, fault.Invalid("HandshakeTimeout is %v, but must not be negative", c.HandshakeTimeout))
	}
	return errors.Join(append(errs,
		tuning.Check(c.QP),
		checkRange("Port", c.Port, 1, math.MaxUint8),
		checkRange("Backlog", c.Backlog, 1, maxBacklog),
		checkRange("SendDepth", c.SendDepth, 2, maxDepth),
		checkRange("RecvDepth", c.RecvDepth, 1, maxDepth),
		checkRange("MaxMessage", c.MaxMessage, minMaxMessage, maxMaxMessage))...)
}

// checkManaged is Check for a connection through the connection manager.
func (c Config) checkManaged() error {
	if c.Source != (uverbs.GID{}) && !c.pathKnown {
		return fault.Invalid("Source is set, but the connection manager chooses the GID; choose by LocalAddr or the listener's address, or use Handshake")
	}
	if err := c.Check(); err != nil || c.device() == nil {
		return err
	}
	return checkOrdered(c.device())
}

// localIP returns the IP address of LocalAddr, or the zero Addr if LocalAddr allows any.
func (c Config) localIP() netip.Addr {
	if local := c.LocalAddr.Addr(); !local.IsUnspecified() {
		return local
	}
	return netip.Addr{}
}

func checkRange(field string, value, least, most int) error {
	if value != 0 && (value < least || value > most) {
		return fault.OutOfRange(field, value, most, "%s is %d, but must be between %d and %d", field, value, least, most)
	}
	return nil
}

func (c Config) device() *uverbs.Device {
	if c.Domain != nil {
		return c.Domain.Device()
	}
	return c.Device
}

func (c Config) system() kernel.System {
	if c.device() == nil {
		return kernel.Host()
	}
	system, _ := verbs.Kernel(c.device())
	return system
}

// meetsWithoutRDMA reports whether peers meet over TCP on an address that has no RDMA. Simulated devices never do, because
// their addresses do not exist on the host.
func (c Config) meetsWithoutRDMA() bool {
	return c.Meeting == MeetWithoutRDMA && c.system() == kernel.Host()
}

// hasRDMA reports whether addr is an address of an RDMA port.
func (c Config) hasRDMA(addr netip.Addr) bool {
	_, found := routing.DeviceWith(c.system(), addr)
	return found
}

// on returns the config for a connection on the named device.
func (c Config) on(deviceName string) (_ Config, err error) {
	if c.DomainFor != nil {
		c.Domain, err = c.DomainFor(deviceName)
	}
	return c, err
}

func (c Config) handshakeTimeout() time.Duration {
	return cmp.Or(c.HandshakeTimeout, defaultHandshakeTimeout)
}

// pollerFor returns the Poller of a listener's connection. The dialer's choice counts only if the listener has set Poller
// too.
func (c Config) pollerFor(dialer hello) int {
	if c.Poller == 0 {
		return 0
	}
	return cmp.Or(dialer.poller, c.Poller)
}

// sharesBuffers reports whether a connection would receive into buffers that others need too.
func (c Config) sharesBuffers() bool {
	return !c.DirectRecv && !c.OwnBuffers && (c.DomainFor != nil || c.Domain != nil && c.Domain.shared != nil)
}

func (c Config) logger() *slog.Logger { return cmp.Or(c.Logger, silent) }

var silent = slog.New(slog.DiscardHandler)

// withDefaults fills in the defaults for a connection in d. d is nil if the connection will have a domain of its own.
func (c Config) withDefaults(d *Domain) Config {
	c.SendDepth, c.RecvDepth = cmp.Or(c.SendDepth, DefaultSendDepth), cmp.Or(c.RecvDepth, LeastRecvDepth)
	c.KeepAlive = cmp.Or(c.KeepAlive, DefaultKeepAlive)
	switch {
	case c.DirectRecv:
		c.MaxMessage = cmp.Or(c.MaxMessage, maxMaxMessage)
	case d == nil:
		c.MaxMessage = cmp.Or(c.MaxMessage, DefaultMaxMessage)
	case d.shared != nil:
		c.MaxMessage = d.shared.size
	default:
		c.MaxMessage = cmp.Or(c.MaxMessage, d.maxMessage)
	}
	return c
}
