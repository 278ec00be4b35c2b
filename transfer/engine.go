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

	// Locks are taken in the order registering, mu, a Peer's mu, and a Peer's outbox.
	// registering is shared by those who add or remove a segment, and exclusive while a port gains or loses its device.
	registering sync.RWMutex
	// reopenings counts the times that a port's keys have changed.
	reopenings atomic.Uint64

	mu            sync.Mutex
	segments      map[*Segment]struct{}
	named         map[string]*Segment
	lastSegment   uint64
	peers         map[*Peer]struct{}
	lingering     int // peers that have gone and left notifications
	turningAway   int
	notifications fifo.Queue[Notification]
	notified      reactor.Cond
}

// New opens the devices. It fails unless one of them has an active port, and can read a peer's memory.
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
		if err := e.addDevice(func() (*uverbs.Device, func() error, error) { return lend(device) }); err != nil {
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

// lend is the borrowing of a device that stays its owner's.
func lend(device *uverbs.Device) (*uverbs.Device, func() error, error) {
	return device, func() error { return nil }, nil
}

// addDevice borrows a device once for each of its ports.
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

// Close closes the peers and the segments, and ends Serve. When it returns, no device touches a segment's memory.
func (e *Engine) Close() error { return e.close() }

func (e *Engine) shutDown() error {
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
		if a := p.adapter.Swap(nil); a != nil {
			errs = append(errs, a.close())
		}
	}
	return errors.Join(errs...)
}
