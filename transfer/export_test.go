package transfer

import (
	"errors"

	"github.com/pureverbs/pureverbs/uverbs"
)

// WithReopen has a lost device replaced by what reopen returns.
func WithReopen(c Config, reopen func(name string) (*uverbs.Device, error)) Config {
	c.reopen = reopen
	return c
}

// WithRegionsOf has segments cut into regions of 1<<shift bytes.
func WithRegionsOf(c Config, shift uint8) Config {
	c.regionShift = shift
	return c
}

// Deregister takes a segment's regions away without telling anybody, so that devices refuse its keys.
func Deregister(s *Segment) (err error) {
	for i := range s.registrations {
		err = errors.Join(err, s.registrations[i].Load().close())
	}
	return err
}

// Requests returns how many requests a batch holds after merging.
func Requests(b *Batch) int { return len(b.requests) }

// QueuePairs returns how many the first port has on SRD.
func QueuePairs(e *Engine) int {
	a := e.ports[0].adapter.Load()
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.senders) + len(a.targets)
}

// Peers returns how many peers the engine has not forgotten yet.
func Peers(e *Engine) int { return len(e.allPeers()) }
