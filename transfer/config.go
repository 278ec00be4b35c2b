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

	// Devices are the devices to use, with all their ports. The engine does not close them. By default it opens every
	// usable device. It takes at most 32 ports, and tries to pair its nth port with the peer's nth first.
	Devices []*uverbs.Device
	// NearestOnly keeps a batch off the rails that are farther from its memory, for as long as a nearer rail works. By
	// default the farther rails take the work for which the nearer ones have no room. Set it on a host with several
	// GPUs and cards. Segment.Near and Segment.Prefer say what is near.
	NearestOnly bool
	// Window is the most bytes in flight on one rail to one peer, from 64 KiB to 1 GiB; 2 MiB by default. A long, fast
	// path needs more. Batches to one peer take turns, so a new batch waits only for about that much data on each rail.
	Window int
	// QP holds the settings of the queue pairs on RoCE and InfiniBand. AckTimeout is 268 ms by default, so that a
	// silent rail is given up after about two seconds. The side that submits a batch sets the traffic class and the
	// service level of its packets in both directions.
	QP uverbs.ConnectConfig

	// Authorize, if set, decides whether a peer may open the segment with the given name, which need not exist. If it
	// returns an error, the peer's Open fails with ErrRefused and the error's text. Calls may run concurrently. ctx
	// ends when the peer does, and Peer.Close waits for the call to return.
	Authorize func(ctx context.Context, peer *Peer, name string) error
	// MaxPeers is the most peers at once; 1,024 by default. A peer that has gone still counts until its notifications
	// are collected.
	MaxPeers int
	// Timeout is how long a peer may be silent on its control connection before it counts as gone: 15 s by default, and
	// at least a second. Engines ping each other, so an idle peer is not silent.
	Timeout time.Duration
	// Logger, if set, is told of failed rails, lost devices and refused peers at level Warn, of peers that go at Info,
	// and of rails that come up at Debug.
	Logger *slog.Logger

	// Tests set these to stand in for a kernel that gets a device back, and for a device with small regions.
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
