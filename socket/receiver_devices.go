package socket

import (
	"context"
	"errors"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// receiverDevices holds a domain, and so shared buffers, for each device that a Receiver serves.
type receiverDevices struct {
	life    context.Context // outlasts the listener
	end     context.CancelFunc
	keepers sync.WaitGroup

	mu       sync.Mutex
	domains  map[*uverbs.Device]*session.Domain
	closeErr error
}

// domainFor returns the domain on Config.Device, or else on the device that session.BorrowDevice finds.
func (r *Receiver) domainFor(name string, open func() (*uverbs.Device, error)) (domain *session.Domain, err error) {
	d := &r.devices
	d.mu.Lock()
	defer d.mu.Unlock()
	device, giveBack := r.config.Device, func() error { return nil }
	if device == nil {
		if device, giveBack, err = session.BorrowDevice(name, open); err != nil {
			return nil, err
		}
	}
	domain = d.domains[device]
	if domain != nil {
		return domain, giveBack()
	}
	domain, err = session.NewDomain(device, session.DomainConfig{
		MaxMessage: r.config.BufferSize, SharedBuffers: r.config.Buffers, CopyBuffers: replyBuffers, Spin: r.config.Spin,
	})
	if err != nil {
		return nil, errors.Join(err, giveBack())
	}
	if d.domains == nil {
		d.domains = map[*uverbs.Device]*session.Domain{}
	}
	d.domains[device] = domain
	r.pollAllDomains()
	d.keepers.Go(func() { r.keep(domain, giveBack) })
	return domain, nil
}

// pollAllDomains makes Next poll the present set of domains. The caller holds the lock of r.devices.
func (r *Receiver) pollAllDomains() {
	var pollers []*reactor.Poller
	for _, domain := range r.devices.domains {
		pollers = append(pollers, domain.Pollers()...)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.set = reactor.NewSet(pollers...)
	r.readable.Broadcast()
}

// keep closes a domain when the Receiver is closed, or as soon as the domain's device is lost. The kernel cannot finish
// removing a device that is still open.
func (r *Receiver) keep(domain *session.Domain, giveBack func() error) {
	d, device := &r.devices, domain.Device()
	for range device.Events(d.life) { // the loop ends when the device is lost or the Receiver closed
	}
	_, lost := device.Attr()
	if lost != nil {
		warn(r.config.Logger, "a device no longer serves senders", r.addr.String(), lost)
		domain.Fail(lost)
	}
	err := errors.Join(domain.Close(), giveBack())

	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.domains, device)
	r.pollAllDomains()
	if lost == nil {
		d.closeErr = errors.Join(d.closeErr, err)
	}
}

func (d *receiverDevices) pinnedBytes() (total int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, domain := range d.domains {
		total += domain.PinnedBytes()
	}
	return total
}

// close is called once no more domains can be made.
func (d *receiverDevices) close() error {
	d.end()
	d.keepers.Wait()
	return d.closeErr
}
