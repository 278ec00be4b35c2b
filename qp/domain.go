package qp

import (
	"cmp"
	"fmt"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// DomainConfig configures a Domain. The zero value works.
type DomainConfig struct {
	_ struct{}

	// MaxMessage is the size of the largest message that the domain's connections receive, from 64 bytes to 1 GiB. The default
	// is 32 KiB.
	MaxMessage int
	// RecvBuffers is the number of receive buffers that the connections share, from 1 to 8,192. By default the domain starts
	// with 64. It then adds buffers, up to 4,096 and as far as the limit on locked memory allows, so that it has one for every
	// message that its peers may send ahead.
	//
	// If the connections' RecvDepth values add up to more than the buffers, a peer's send may wait until this side has polled.
	// Once slow readers hold half of the buffers, further messages are moved to the heap. A waiting send occupies the sender's
	// copy buffer. After 100 ms the sender's Domain replaces that buffer, so a peer that has stopped does not hold up the
	// others.
	RecvBuffers int
	// Pollers is the number of CPUs that can deliver completions at once. The default is 1, and the limit is 256. Each poller
	// has its own completion queue and copy buffers. The connections are assigned to the pollers in turn.
	Pollers int
	// Spin is how long a waiting call polls the device before it parks. With a negative value calls park at once, and with a
	// huge value they never park. At most two calls spin on one poller.
	//
	// By default a call spins for up to 50 µs, and two further rules apply. No more goroutines spin at once than a quarter of
	// the process's CPUs, or two if that is more. If the spins of one kind of call keep ending without a completion, that kind
	// of call stops spinning, and only tries again now and then.
	Spin time.Duration
}

const (
	defaultRecvBuffers = 64
	copyBuffers        = 32
)

// A Domain is a protection domain (PD), completion queues and receive buffers that many connections share. It saves memory
// on a server with many clients. Memory that is registered in a Domain works with all of its connections, so each of their
// peers can use any key of the Domain that it learns.
type Domain struct {
	domain *session.Domain
	totals *totals
}

// NewDomain creates a domain on a device. The caller remains responsible for closing the device. A server can open the
// device that has its address with uverbs.OpenFor.
func NewDomain(device *uverbs.Device, config DomainConfig) (*Domain, error) {
	domain, err := session.NewDomain(device, session.DomainConfig{
		MaxMessage: config.MaxMessage, SharedBuffers: cmp.Or(config.RecvBuffers, defaultRecvBuffers), Grows: config.RecvBuffers == 0,
		CopyBuffers: copyBuffers, Pollers: config.Pollers, Spin: config.Spin,
	})
	if err != nil {
		return nil, fmt.Errorf("create a domain: %w", err)
	}
	d := &Domain{domain, new(totals)}
	processTotals.members.Join((*domainSource)(d))
	return d, nil
}

// PD returns the protection domain, in which to register memory.
func (d *Domain) PD() *uverbs.PD { return d.domain.PD() }

// Close ends the domain's listeners, and closes its connections and its PD with all that is registered there.
func (d *Domain) Close() error {
	defer processTotals.members.Leave((*domainSource)(d))
	return d.domain.Close()
}
