package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/uverbs"
)

var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()

// An Engine holds a host's devices, its segments and its peers. One is enough for a process.
type Engine struct {
	config  Config
	ports   []*port
	writes  bool                        // whether every port can write
	pollers atomic.Pointer[reactor.Set] // of the ports whose devices are open

	ctx      context.Context
	cancel   context.CancelFunc
	watchers sync.WaitGroup
	close    func() error

	failures failures

	// Locks are taken in this order: registering, mu, a Peer's mu, and a Peer's outbox. Adding or removing a segment
	// holds registering shared. A port that gains or loses its device holds it exclusively.
	registering sync.RWMutex
	// reopenings counts the devices that have come back, each of which has changed the keys of every segment.
	reopenings atomic.Uint64

	mu            sync.Mutex
	segments      map[*Segment]struct{}
	named         map[string]*Segment
	lastSegment   uint64
	peers         map[*Peer]struct{}
	lingering     int    // peers that have gone and left notifications
	departed      counts // of the peers that have gone
	turningAway   int    // connections that are being told why they are refused
	notifications fifo.Queue[Notification]
	notified      reactor.Cond
}

// New returns an engine on the devices of config. It fails unless one of them has an active port. It refuses a device
// in Config.Devices that cannot read a peer's memory, and otherwise leaves such a device out.
func New(config Config) (*Engine, error) {
	config, err := config.complete()
	if err != nil {
		return nil, fmt.Errorf("transfer: %w", err)
	}
	e := &Engine{config: config, segments: map[*Segment]struct{}{}, named: map[string]*Segment{}, peers: map[*Peer]struct{}{}}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	e.close = sync.OnceValue(e.shutDown)
	if err := e.addPorts(); err != nil {
		return nil, errors.Join(fmt.Errorf("transfer: %w", err), e.close())
	}
	e.writes = !slices.ContainsFunc(e.ports, func(p *port) bool { return !p.writes })
	e.gatherPollers()
	allEngines.Join(engineSource{e})
	for _, p := range e.ports {
		e.watchers.Go(p.watch)
	}
	return e, nil
}

func (e *Engine) addPorts() error {
	var reasons []error
	for i, device := range e.config.Devices {
		if device == nil || slices.Index(e.config.Devices, device) < i {
			return fault.Invalid("Devices[%d] is nil, or is listed twice", i)
		}
		if err := e.addDevice(func() (*uverbs.Device, func() error, error) { return device, keepOpen, nil }); err != nil {
			return err
		}
	}
	if len(e.config.Devices) == 0 {
		listed, err := uverbs.Devices()
		if err != nil {
			return err
		}
		if len(listed) == 0 {
			listed = append(listed, uverbs.DeviceInfo{}) // opening any says how to get one
		}
		for _, info := range listed {
			if err := e.addDevice(func() (*uverbs.Device, func() error, error) { return session.BorrowDevice(info.Name, nil) }); err != nil {
				e.config.Logger.Warn("transfer leaves a device out", "error", err)
				reasons = append(reasons, err)
			}
		}
	}
	for _, p := range e.ports {
		down := p.offer.Load().err
		if down == nil {
			return nil
		}
		reasons = append(reasons, down)
	}
	return fault.Explain(errors.Join(append(reasons, uverbs.ErrNoDevice)...), "%v", errors.Join(reasons...))
}

// keepOpen gives back a device that belongs to the caller.
func keepOpen() error { return nil }

// addDevice adds the ports of a device. Each port borrows the device for itself, since each gives it back on its own.
func (e *Engine) addDevice(borrow func() (*uverbs.Device, func() error, error)) error {
	for number, count := 1, 1; number <= count; number++ {
		if len(e.ports) == maxRails {
			return fault.Exceeded("Devices", maxRails+1, maxRails, "an engine takes at most %d ports; choose among them with Config.Devices", maxRails)
		}
		device, giveBack, err := borrow()
		if err != nil {
			return err
		}
		count = device.Info().Ports
		p, err := e.newPort(device, giveBack, number)
		if err != nil {
			return err
		}
		e.ports = append(e.ports, p)
	}
	return nil
}

// gatherPollers updates the set that Batch.Wait polls, after a port has gained or lost its device.
func (e *Engine) gatherPollers() {
	var pollers []*reactor.Poller
	for _, p := range e.ports {
		if a := p.adapter.Load(); a != nil {
			pollers = append(pollers, a.poller)
		}
	}
	e.pollers.Store(reactor.NewSet(pollers...))
}

func (e *Engine) allPeers() []*Peer {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Keys(e.peers))
}

func (e *Engine) allSegments() []*Segment {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Keys(e.segments))
}

// Close closes the peers and the segments, and ends Serve. When it returns, no device can access a segment's memory.
func (e *Engine) Close() error { return e.close() }

func (e *Engine) shutDown() error {
	defer allEngines.Leave(engineSource{e})
	e.mu.Lock()
	e.cancel()
	e.notified.Broadcast()
	e.mu.Unlock()
	peers := e.allPeers()
	for _, p := range peers {
		p.end(errEngineClosed)
	}
	for _, p := range peers {
		<-p.done
	}
	e.watchers.Wait()
	var errs []error
	for _, s := range e.allSegments() {
		errs = append(errs, s.Close())
	}
	e.registering.Lock()
	defer e.registering.Unlock()
	for _, p := range e.ports {
		a := p.adapter.Swap(nil)
		if a != nil {
			errs = append(errs, a.close())
		}
	}
	return errors.Join(errs...)
}
