// Package pingpong speaks the protocol of rdma-core's ibv_rc_pingpong,
// ibv_uc_pingpong, ibv_ud_pingpong and ibv_srq_pingpong: addresses are swapped
// over TCP, and then the two sides take turns to send.
package pingpong

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
)

// Config holds the settings of one side. Errors name them by their flags.
type Config struct {
	// Open opens the device for a peer, whose address may be unknown.
	Open     func(peer netip.Addr) (*uverbs.Device, error)
	Device   string // the name that Open goes by, which may be that of an interface
	Port     int    // 0 for the first active one
	GIDIndex int    // negative to choose by the route

	Transport    uverbs.Transport
	SRQ          bool
	QueuePairs   int
	MTU          int
	ServiceLevel uint8
	RecvDepth    int

	Size       int
	Iterations int
	Events     bool
	Check      bool
	Timeout    time.Duration

	Output, Progress io.Writer
}

const (
	maxSize         = 1 << 30
	maxServiceLevel = 15
)

// Validate finds the mistakes that show without a device.
func (c *Config) Validate() error {
	for _, limit := range []struct {
		flag            string
		value, min, max int
	}{
		{"-s", c.Size, 1, maxSize},
		{"-n", c.Iterations, 1, math.MaxInt32},
		{"-q", c.QueuePairs, 1, srqRecords - 1},
		{"-r", c.RecvDepth, c.QueuePairs, 1 << 22},
		{"-i", c.Port, 0, math.MaxUint8},
		{"-l", int(c.ServiceLevel), 0, maxServiceLevel},
	} {
		if limit.value < limit.min || limit.value > limit.max {
			return fmt.Errorf("%s is %d, but must be from %d to %d", limit.flag, limit.value, limit.min, limit.max)
		}
	}
	switch {
	case !slices.Contains([]int{256, 512, 1024, 2048, 4096}, c.MTU):
		return fmt.Errorf("-m is %d, but must be 256, 512, 1024, 2048 or 4096", c.MTU)
	case c.SRQ && c.Transport != uverbs.RC:
		return errors.New("--srq works only with --transport rc")
	case c.Timeout < time.Millisecond:
		return fmt.Errorf("--timeout is %v, but must be at least 1ms", c.Timeout)
	}
	return nil
}

// Try sets up and tears down the local side, so that a server reports a bad
// setting before it waits for a client.
func (c *Config) Try() error {
	s, err := newSide(c, netip.Addr{}, false)
	if err != nil {
		return err
	}
	return s.close()
}
