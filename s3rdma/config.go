package s3rdma

import (
	"cmp"
	"net/http"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Config configures a Server or a Client. The zero value works.
type Config struct {
	_ struct{}

	// Device is the card to use, which Close leaves open. By default it is the first active one that has the DC
	// transport.
	Device *uverbs.Device
	// Port and Source choose the device's port and its address, as in uverbs.QPConfig. A Server or a Client uses one
	// port.
	Port   int
	Source uverbs.GID
	// Path marks the packets, and on InfiniBand names the partition, which both sides must share. cuObject's server
	// uses TrafficClass 96, and the partition at index 0.
	Path uverbs.Path
	// MTU is the most bytes of payload in a packet. The token does not state it, so both sides must have the same. By
	// default it is the port's.
	MTU int
	// DCKey is the key that a client's target demands of a server. The token does not state it, so both sides must have
	// the same. By default, and for 0, it is cuObject's, 0xffeeddcc.
	DCKey uint64

	// A Client ignores the rest.

	// MaxTransfers is how many transfers run at once, each on a queue pair of its own; 128 by default. The clients at
	// one address get at most half of them, so that a dead host cannot block the others.
	MaxTransfers int
	// Timeout is how long a transfer waits for its turn or for a buffer, and roughly how long it waits for a client
	// that does not answer; 2 s by default.
	Timeout time.Duration
	// BufferBytes is the budget of the registered buffers through which the server copies. A transfer holds up to four
	// of 256 KiB. By default the budget is 4 MiB, and grows to 64 MiB if the limit on locked memory allows. The buffers
	// of a transfer that has stalled for 100 ms do not count against it.
	BufferBytes int
	// Allow, if set, decides whether Handler may send packets to the address in a request's token. If it returns false,
	// Handler declines the token. Calls may run concurrently.
	Allow func(*http.Request, Token) bool
	// OnError, if set, is told why Handler did not use RDMA for a request that has a token. Calls may run concurrently.
	OnError func(*http.Request, error)
}

const (
	defaultKey       = 0xffeeddcc
	defaultTransfers = 128
	defaultTimeout   = 2 * time.Second
	// retries is one below the largest count, which Soft-RoCE and rdmatest take to mean for ever.
	retries = 6
)

// complete checks the config and fills in its defaults.
func (c *Config) complete() error {
	if c.MaxTransfers < 0 || c.Timeout < 0 || c.BufferBytes < 0 {
		return fault.Invalid("MaxTransfers is %d, Timeout %v and BufferBytes %d, but none may be negative", c.MaxTransfers, c.Timeout, c.BufferBytes)
	}
	c.DCKey, c.MaxTransfers, c.Timeout = cmp.Or(c.DCKey, defaultKey), cmp.Or(c.MaxTransfers, defaultTransfers), cmp.Or(c.Timeout, defaultTimeout)
	return c.connectConfig().Check()
}

func (c *Config) connectConfig() uverbs.ConnectConfig {
	// The first try takes one share of Timeout, and another makes up for the rounding.
	return uverbs.ConnectConfig{Path: c.Path, MTU: c.MTU, AckTimeout: max(c.Timeout/(retries+2), time.Microsecond), Retries: retries}
}
