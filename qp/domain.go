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

	// MaxMessage is the largest message that its connections receive: 64 bytes to 1 GiB, and 32 KiB by default.
	MaxMessage int
	// RecvBuffers is the number of buffers in the shared receive queue: 1 to 8,192. By default there are 64 at
	// first, and more are added to back each connection's RecvDepth, as far as the limit on locked memory allows.
	// If the windows add up to more, and slow readers hold half of the buffers, further messages wait on the heap.
	RecvBuffers int
	// Pollers is the number of CPUs that can deliver completions at once: 1 by default, and at most 256.
	// Each has its own CQ and copy buffers, and the connections are dealt to them in turn.
	Pollers int
	// Spin is how long a waiting call polls before it parks. By default that is up to 50 µs, but only while it
	// pays and the process has CPUs to spare. A negative value parks at once, and a huge one polls for ever.
	Spin time.Duration
}

const (
	defaultRecvBuffers = 64
	copyBuffers        = 32
)

// A Domain is a PD, CQs and a shared receive queue for many connections. Memory
// registered in it serves them all, and each of their peers can use any key of it that it learns.
type Domain struct {
	domain *session.Domain
	totals totals
}

// NewDomain creates a domain on a device, which stays the caller's. uverbs.OpenFor,
// given a server's own address, opens the device that has it.
func NewDomain(device *uverbs.Device, config DomainConfig) (*Domain, error) {
	domain, err := session.NewDomain(device, session.DomainConfig{
		MaxMessage: config.MaxMessage, SharedBuffers: cmp.Or(config.RecvBuffers, defaultRecvBuffers), Grows: config.RecvBuffers == 0,
		CopyBuffers: copyBuffers, Pollers: config.Pollers, Spin: config.Spin,
	})
	if err != nil {
		return nil, fmt.Errorf("create a domain: %w", err)
	}
	d := &Domain{domain: domain}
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
