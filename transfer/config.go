package transfer

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Config configures an Engine. The zero value works.
type Config struct {
	_ struct{}

	// Devices are the devices to use, with all their ports, and stay the caller's. By default the engine
	// opens every usable one. It tries the peer's nth port from its own nth first, and takes at most 32.
	Devices []*uverbs.Device
	// NearestOnly keeps work off the rails that are farther from its memory, for as long as a nearer one
	// works. By default they take what the nearer ones have no room for.
	NearestOnly bool
	// Window is the most bytes in flight on one rail to one peer, from 64 KiB to 1 GiB; 2 MiB by default.
	// A long, fast path needs more. A new batch may have to wait for that much.
	Window int
	// QP holds the settings of RC queue pairs. AckTimeout is 268 ms by default, so that a silent rail
	// is given up after about two seconds. Both sides take the path's marks from the one that sends.
	QP uverbs.ConnectConfig

	// Authorize, if set, decides whether a peer may open the segment of a name, which need not exist.
	// The peer is told the error. Calls may overlap. ctx ends with the peer, whose Close waits for the call.
	Authorize func(ctx context.Context, peer *Peer, name string) error
	// MaxPeers is the most peers at once; 1,024 by default. One that has gone counts until its notifications are collected.
	MaxPeers int
	// Timeout is how long a peer may be silent on its control connection; 15 s by default, and at least a second.
	Timeout time.Duration
	// Logger is told of rails that fail and recover, and of peers that go. By default nothing is logged.
	Logger *slog.Logger

	// Tests stand in for a kernel that gets a device back, and for one with small regions.
	reopen      func(name string) (*uverbs.Device, error)
	regionShift uint8
}

const (
	maxRails             = 32
	minWindow, maxWindow = 64 << 10, 1 << 30
	defaultAckTimeout    = 4096 * time.Nanosecond << 16
)

// complete checks the config and fills in its defaults.
func (c Config) complete() (Config, error) {
	c.Window, c.MaxPeers, c.Timeout = cmp.Or(c.Window, 2<<20), cmp.Or(c.MaxPeers, 1024), cmp.Or(c.Timeout, 15*time.Second)
	c.QP.AckTimeout = cmp.Or(c.QP.AckTimeout, defaultAckTimeout)
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	errs := []error{c.QP.Check()}
	if c.Window < minWindow || c.Window > maxWindow {
		errs = append(errs, fault.OutOfRange("Window", c.Window, maxWindow, "Window is %d, but must be between %d and %d", c.Window, minWindow, maxWindow))
	}
	if c.MaxPeers < 0 {
		errs = append(errs, fault.Invalid("MaxPeers is %d, but must not be negative", c.MaxPeers))
	}
	if c.Timeout < minTimeout {
		errs = append(errs, fault.Invalid("Timeout is %v, but must be at least a second", c.Timeout))
	}
	if c.QP.AckTimeout < 0 {
		errs = append(errs, fault.Invalid("AckTimeout is %v, but must not be negative, or a dead rail would never be noticed", c.QP.AckTimeout))
	}
	return c, errors.Join(errs...)
}
