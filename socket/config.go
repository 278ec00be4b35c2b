package socket

import (
	"cmp"
	"errors"
	"log/slog"
	"math"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// MaxUserData is the limit on Config.UserData, which libfabric sets.
const MaxUserData = 55

// Config configures a Sender or a Receiver. The zero value works.
type Config struct {
	_ struct{}

	// Device is the RDMA device to use. By default a Sender takes the one on the route
	// to its peer, and a Receiver serves all, with Buffers buffers for each.
	Device *uverbs.Device
	// LocalAddr is the address that a Sender connects from. Its port may be 0.
	LocalAddr netip.AddrPort
	// MeetOverTCP is as in Dialer for a Sender, and as in ListenConfig for a Receiver. So is Backlog for a Receiver.
	MeetOverTCP bool
	Backlog     int

	// Buffers is the number of buffers in a Sender's pool, or shared by a Receiver's
	// peers; 32 by default and at most 4,096.
	Buffers int
	// BufferSize is the size of each, and so the largest message that a Receiver takes;
	// 64 KiB by default and at least 64 bytes. Together they must be under 2 GiB.
	BufferSize int
	// SendDepth is how many keys may be between Send and Completed; 128 by default and at most 4,000.
	SendDepth int
	// MaxParts is the most parts in one Send; 4 by default. Devices allow about 30.
	MaxParts int
	// MaxReply is the largest reply that a Sender takes; 256 bytes by default and at least 64.
	MaxReply int

	// Linger is how long a Sender's Close waits for pending messages, and over TCP a Receiver's for
	// its replies; 5 s by default, and not at all if negative.
	Linger time.Duration
	// KeepAlive, Spin and QP are as in Dialer.
	KeepAlive time.Duration
	Spin      time.Duration
	QP        uverbs.ConnectConfig

	// UserData is given to the peer on connecting. To libfabric it is the data of fi_connect or fi_accept.
	UserData []byte
	// Logger, if set, is told of failed handshakes and RDMA connections at level Warn.
	Logger *slog.Logger
}

const (
	minMessageLimit = 64
	maxMessageLimit = 1 << 30
	// replyDepth is how many replies can wait for a Sender's Recv.
	replyDepth = 4
)

// complete checks the config and fills in its defaults.
func (c Config) complete() (Config, error) {
	errs := []error{session.Config{QP: c.QP, Backlog: c.Backlog}.Check()}
	for _, field := range []struct {
		name                  string
		value                 *int
		fallback, least, most int
	}{
		{"Buffers", &c.Buffers, 32, 1, 4096},
		{"BufferSize", &c.BufferSize, 64 << 10, minMessageLimit, maxMessageLimit},
		{"SendDepth", &c.SendDepth, 128, 1, 4000},
		{"MaxParts", &c.MaxParts, 4, 1, 1024},
		{"MaxReply", &c.MaxReply, 256, minMessageLimit, maxMessageLimit},
	} {
		*field.value = cmp.Or(*field.value, field.fallback)
		if *field.value < field.least || *field.value > field.most {
			errs = append(errs, fault.OutOfRange(field.name, *field.value, field.most, "%s is %d, but must be between %d and %d", field.name, *field.value, field.least, field.most))
		}
	}
	if int64(c.Buffers)*int64(c.BufferSize) > math.MaxInt32 {
		errs = append(errs, fault.Invalid("%d buffers of %d bytes are 2 GiB or more; lower Buffers or BufferSize", c.Buffers, c.BufferSize))
	}
	if len(c.UserData) > MaxUserData {
		errs = append(errs, fault.Exceeded("UserData", len(c.UserData), MaxUserData, "UserData has %d bytes, but the limit is %d; send the rest as a message", len(c.UserData), MaxUserData))
	}
	c.Linger = cmp.Or(c.Linger, 5*time.Second)
	return c, errors.Join(errs...)
}

// session returns the settings for a side that takes messages of up to limit bytes, and has room bytes of private data.
func (c *Config) session(limit, room int) session.Config {
	return session.Config{
		Protocol: session.ProtocolMessages, Meeting: session.MeetingIf(c.MeetOverTCP), Backlog: c.Backlog,
		Foreign: true, Device: c.Device, KeepAlive: c.KeepAlive, Spin: c.Spin, QP: c.QP, Logger: c.Logger,
		MaxMessage: limit, UserData: greeting{c.UserData, limit}.privateData(room),
	}
}
