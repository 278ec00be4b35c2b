package transfer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A port is this host's end of its rails. It outlives its device, which it opens again after a loss.
type port struct {
	engine    *Engine
	index     int
	number    int
	info      uverbs.DeviceInfo
	system    kernel.System
	transport uverbs.Transport
	writes    bool

	adapter atomic.Pointer[adapter] // nil while the device is lost
	offer   atomic.Pointer[portOffer]
}

// A portOffer is a port's addresses, or why it has none.
type portOffer struct {
	*session.Port
	advert []byte
	err    error
}

// recheckInterval is how often a port that is down or lost is checked, since there may be no event when it returns.
const recheckInterval = 500 * time.Millisecond

// newPort takes over a borrowed device, and gives it back if it fails.
func (e *Engine) newPort(device *uverbs.Device, giveBack func() error, number int) (*port, error) {
	p := &port{engine: e, index: len(e.ports), number: number, info: device.Info(), transport: uverbs.RC}
	p.system, _ = verbs.Kernel(device)
	if !device.Features().Ordered {
		p.transport = uverbs.SRD
	}
	if _, err := device.Attr(); err != nil {
		return nil, errors.Join(err, giveBack())
	}
	if !device.Supports(p.transport, work.OpRead) {
		return nil, errors.Join(fault.Unsupported("%s can neither read nor write a peer's memory, as on the oldest EFA instances; "+
			"use a device or an instance type with RDMA reads", device.Name()), giveBack())
	}
	p.writes = device.Supports(p.transport, work.OpWrite)
	a, err := p.newAdapter(device, giveBack)
	if err != nil {
		return nil, err
	}
	p.adapter.Store(a)
	p.offer.Store(a.survey())
	return p, nil
}

func (p *port) String() string { return portName(p.info.Name, p.number) }

func portName(device string, number int) string {
	if number == 1 {
		return device
	}
	return fmt.Sprintf("%s port %d", device, number)
}

// watch follows the port's state for as long as the engine runs.
func (p *port) watch() {
	for a := p.adapter.Load(); a != nil; a = p.reopen() {
		for a.ctx.Err() == nil {
			p.awaitChange(a)
		}
		if p.engine.ctx.Err() != nil {
			return
		}
		p.lose(a)
	}
}

// awaitChange publishes the port's present state, and returns when that may be out of date.
func (p *port) awaitChange(a *adapter) {
	ctx, cancel := context.WithCancel(a.ctx)
	defer cancel()
	events := a.device.Events(ctx)
	if _, err := a.device.Attr(); err != nil {
		a.lose(err)
		return
	}
	offer := a.survey()
	p.publish(offer)
	if offer.err != nil {
		defer time.AfterFunc(recheckInterval, cancel).Stop()
	}
	for event := range events {
		if event.Port == p.number || event.Missed > 0 {
			return
		}
	}
}

// publish tells the peers of a change, and stops the rails of a port that is down.
func (p *port) publish(offer *portOffer) {
	e := p.engine
	old := p.offer.Swap(offer)
	if bytes.Equal(old.advert, offer.advert) && fmt.Sprint(old.err) == fmt.Sprint(offer.err) {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	ports := e.describePorts()
	for peer := range e.peers {
		peer.out.send(kindPorts, ports)
		peer.portChanged(p, offer.err)
	}
}

func (e *Engine) describePorts() *portsMessage {
	m := portsMessage{timeout: uint32(min(e.config.Timeout.Milliseconds(), math.MaxUint32))}
	for _, p := range e.ports {
		offer := p.offer.Load()
		described := peerPort{device: p.info.Name, number: uint8(p.number), unordered: p.transport == uverbs.SRD, writes: p.writes, advert: offer.advert}
		if offer.err != nil {
			described.trouble = offer.err.Error()
		}
		m.ports = append(m.ports, described)
	}
	return &m
}

// lose closes everything on the device, which lets the kernel finish removing it.
func (p *port) lose(a *adapter) {
	e := p.engine
	p.publish(&portOffer{err: context.Cause(a.ctx)})
	e.registering.Lock()
	defer e.registering.Unlock()
	p.adapter.Store(nil)
	e.gatherPollers()
	e.config.Logger.Warn("transfer has lost a device", "device", p.info.Name, "error", errors.Join(context.Cause(a.ctx), a.close()))
	for _, s := range e.allSegments() {
		s.registrations[p.index].Store(nil)
	}
}

// reopen waits for the device to come back. It returns nil if the engine closes first.
func (p *port) reopen() *adapter {
	ticker := time.NewTicker(recheckInterval)
	defer ticker.Stop()
	lost := p.offer.Load().err
	for {
		select {
		case <-ticker.C:
		case <-p.engine.ctx.Done():
			return nil
		}
		device, giveBack, err := p.borrowAgain()
		if err != nil {
			continue
		}
		a, err := p.newAdapter(device, giveBack)
		if err == nil {
			err = p.adopt(a)
		}
		if err == nil {
			return a
		}
		p.publish(&portOffer{err: fmt.Errorf("%w; it is back, but: %w", lost, err)})
	}
}

func (p *port) borrowAgain() (*uverbs.Device, func() error, error) {
	if reopen := p.engine.config.reopen; reopen != nil {
		device, err := reopen(p.info.Name)
		return device, keepOpen, err
	}
	if p.system == kernel.Host() {
		return session.BorrowDevice(p.info.Name, nil)
	}
	device, err := verbs.Open(p.system, p.info.Name)
	return device, device.Close, err
}

// adopt registers every segment on a device that has come back, and gives the peers their new keys. If a segment cannot
// be registered, the port stays out of use.
func (p *port) adopt(a *adapter) error {
	e := p.engine
	e.registering.Lock()
	defer e.registering.Unlock()
	segments := e.allSegments()
	registrations := make([]*registration, len(segments))
	for i, s := range segments {
		var err error
		registrations[i], err = a.register(s)
		if err != nil {
			return errors.Join(fmt.Errorf("segment %q cannot be registered %w", s.name, p.explainRegistration(err)), a.close())
		}
	}
	for i, s := range segments {
		s.registrations[p.index].Store(registrations[i])
		s.announce()
	}
	e.reopenings.Add(1)
	p.adapter.Store(a)
	e.gatherPollers()
	return nil
}
