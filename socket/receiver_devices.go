package socket

import (
	"context"
	"errors"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine"
	"github.com/pureverbs/pureverbs/uverbs"
)

// receiverDevices holds a domain, and so shared buffers, for each device that a Receiver serves.
type receiverDevices struct {
	life    context.Context // outlasts the listener
	end     context.CancelFunc
	keepers sync.WaitGroup

	mu       sync.Mutex
	domains  map[*uverbs.Device]*engine.Domain
	closeErr error
}

// domainFor returns the domain on Config.Device, or else on the device that engine.BorrowDevice finds.
func (r *Receiver) domainFor(name string, open func() (*uverbs.Device, error)) (domain *engine.Domain, err error) {
	d := &r.devices
	d.mu.Lock()
	defer d.mu.Unlock()
	device, giveBack := r.config.Device, func() error { return nil }
	if device == nil {
		if device, giveBack, err = engine.BorrowDevice(name, open); err != nil {
			return nil, err
		}
	}
	if domain = d.domains[device]; domain != nil {
		return domain, giveBack()
	}
	domain, err = engine.NewDomain(device, engine.DomainConfig{
		MaxMessage: r.config.BufferSize, SharedBuffers: r.config.Buffers, CopyBuffers: replyBuffers, Spin: r.config.Spin,
	})
	if err != nil {
		return nil, errors.Join(err, giveBack())
	}
	if d.domains == nil {
		d.domains = map[*uverbs.Device]*engine.Domain{}
	}
	d.domains[device] = domain
	nextPolls := r.offerToNext(domain)
	d.keepers.Go(func() { r.keep(domain, nextPolls, giveBack) })
	return domain, nil
}

// offerToNext has Next poll a domain, unless it polls another.
func (r *Receiver) offerToNext(domain *engine.Domain) (taken bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.domain != nil {
		return false
	}
	r.domain = domain
	r.readable.Broadcast()
	return true
}

// keep polls a domain that Next does not. It closes the domain with the Receiver, or as
// soon as its device is lost, because the kernel cannot remove a device that is open.
func (r *Receiver) keep(domain *engine.Domain, nextPolls bool, giveBack func() error) {
	ctx, cancel := context.WithCancel(r.devices.life)
	var poller sync.WaitGroup
	if !nextPolls {
		poller.Go(func() { domain.PollUntil(ctx) })
	}
	device := domain.Device()
	for range device.Events(ctx) { // only their end matters
	}
	cancel()
	poller.Wait()

	_, lost := device.Attr()
	if lost != nil {
		warn(r.config.Logger, "a device no longer serves senders", r.addr.String(), lost)
		domain.Fail(lost)
	}
	r.mu.Lock()
	if r.domain == domain {
		r.domain = nil
		r.readable.Broadcast()
	}
	r.mu.Unlock()
	err := errors.Join(domain.Close(), giveBack())

	d := &r.devices
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.domains, device)
	if lost == nil {
		d.closeErr = errors.Join(d.closeErr, err)
	}
}

// close is called once no more domains can be made.
func (d *receiverDevices) close() error {
	d.end()
	d.keepers.Wait()
	return d.closeErr
}
