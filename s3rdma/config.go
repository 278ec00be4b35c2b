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

	// Device is the adapter to use, which stays the caller's. By default it is the first active one that has DC.
	Device *uverbs.Device
	// Port and Source are as in uverbs.QPConfig.
	Port   int
	Source uverbs.GID
	// Path marks the packets. cuObject's server uses TrafficClass 96.
	Path uverbs.Path
	// MTU must be the same on both sides. By default it is the port's.
	MTU int
	// Key is the DC key, which both sides must share; by default cuObject's, 0xffeeddcc.
	Key uint64

	// The rest is for a Server.

	// Transfers is how many transfers run at once, each on an initiator of its own; 128 by default.
	// The clients at one address get at most half of them.
	Transfers int
	// Timeout is how long a transfer waits for its turn, and about how long
	// it waits for a client that does not answer; 2 s by default.
	Timeout time.Duration
	// BufferBytes is the budget of the pool of registered buffers. By default it is 4 MiB, and grows to 64 MiB if
	// the limit on locked memory is generous. The buffers of a stalled transfer, at most 1 MiB, do not count against it.
	BufferBytes int
	// Allow, if set, decides whether Handler may send packets to the address in a token. If not, the request is declined.
	Allow func(*http.Request, Token) bool
	// OnError, if set, learns why Handler did not move the data of a request that has a token.
	OnError func(*http.Request, error)
}

const (
	defaultKey       = 0xffeeddcc
	defaultTransfers = 128
	defaultTimeout   = 2 * time.Second
	// retries is one below the most, which Soft-RoCE, and so rdmatest, takes as for ever.
	retries = 6
)

// complete checks the config and fills in its defaults.
func (c *Config) complete() error {
	if c.Transfers < 0 || c.Timeout < 0 || c.BufferBytes < 0 {
		return fault.Invalid("Transfers is %d, Timeout %v and BufferBytes %d, but none may be negative", c.Transfers, c.Timeout, c.BufferBytes)
	}
	c.Key, c.Transfers, c.Timeout = cmp.Or(c.Key, defaultKey), cmp.Or(c.Transfers, defaultTransfers), cmp.Or(c.Timeout, defaultTimeout)
	return c.connectConfig().Check()
}

func (c *Config) connectConfig() uverbs.ConnectConfig {
	// The first try takes one share of Timeout, and another makes up for the rounding.
	return uverbs.ConnectConfig{Path: c.Path, MTU: c.MTU, AckTimeout: max(c.Timeout/(retries+2), time.Microsecond), Retries: retries}
}
