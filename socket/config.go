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

	// Device is the RDMA device to use. By default a Sender uses the device on the route to its peer. A Receiver by default
	// serves all devices, and has a separate set of buffers for each.
	Device *uverbs.Device
	// LocalAddr is the address that a Sender connects from. Its port may be 0.
	LocalAddr netip.AddrPort
	// MeetOverTCP is Dialer.MeetOverTCP for a Sender, and ListenConfig.MeetOverTCP for a Receiver.
	MeetOverTCP bool
	// Backlog is ListenConfig.Backlog for a Receiver.
	Backlog int

	// Buffers is the number of buffers in a Sender's pool, or the number that a Receiver's peers share. The default is 32, and
	// the limit is 4,096. Over TCP, each peer adds one buffer to a Receiver.
	Buffers int
	// BufferSize is the size of each buffer, and so of the largest message that a Receiver takes. The default is 64 KiB, and
	// the minimum is 64 bytes. All the buffers together must be smaller than 2 GiB.
	BufferSize int
	// SendDepth is how many keys may have been passed to Send and not yet returned by Completed. The default is 128, and the
	// limit is 4,000.
	SendDepth int
	// MaxParts is the largest number of parts in one Send. The default is 4, and devices allow about 30.
	MaxParts int
	// MaxReply is the size of the largest reply that a Sender takes. The default is 256 bytes, and the minimum is 64.
	MaxReply int

	// Linger is how long a Sender's Close waits for pending messages, and how long a Receiver's Close waits for its replies
	// over TCP. The default is 5 s. If Linger is negative, Close does not wait.
	Linger time.Duration
	// KeepAlive, Spin and QP are as in Dialer.
	KeepAlive time.Duration
	Spin      time.Duration
	QP        uverbs.ConnectConfig

	// UserData is sent to the peer when connecting. A libfabric peer sees it as the data of fi_connect or fi_accept.
	UserData []byte
	// Logger, if set, logs failed handshakes and failed RDMA connections at level Warn.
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
