package engine

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/region"
	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Domain is a PD, CQs and buffers that connections share.
type Domain struct {
	pd           *uverbs.PD
	attr         uverbs.DeviceAttr
	spin         time.Duration
	small, large *Pool
	shared       *recvBuffers // or nil

	// pollMu is held to poll and to deliver what was polled. It guards the fields down to due.
	pollMu  sync.Mutex
	conns   map[uint32]*Conn // those that can still get completions, by QPN
	recent  *Conn
	broken  error
	stirred bool // whether the present poll has delivered anything to a caller
	batch   []work.Completion
	due     []completion

	cqs      atomic.Pointer[[]*cqRoom]
	activity atomic.Uint32 // advances with each delivery to a caller
	spinners atomic.Int32
	sentry   chan struct{} // holds a token while no waiter watches the CQs' events
	events   chan struct{}
	waiters  sync.Pool // not a global one, because a channel must stay within its synctest bubble

	mu   sync.Mutex // guards the room in the CQs, open and undrained
	open map[*Conn]struct{}
	// undrained are the queue pairs of ended connections that may still hold a shared buffer.
	undrained []*uverbs.QP
	closing   func() error
	stop      chan struct{}
	ticker    sync.WaitGroup
}

const (
	pollBatch = 32
	// Atomics and short reads take buffers from a pool of their own, so that many can be in flight.
	smallBufferSize = 256
	smallBuffers    = 4096
)

var errDomainClosed = fault.Explain(uverbs.ErrClosed, "the domain is closed")

// NewDomain creates a domain on a device, which stays the caller's.
func NewDomain(device *uverbs.Device, config DomainConfig) (*Domain, error) {
	if device == nil {
		return nil, fault.Invalid("the device is nil; open one with uverbs.Open")
	}
	attr, err := device.Attr()
	if err := cmp.Or(config.check(), err); err != nil {
		return nil, err
	}
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	size := cmp.Or(config.MaxMessage, DefaultMaxMessage)
	d := &Domain{
		pd: pd, attr: attr, spin: cmp.Or(config.Spin, spin.Default),
		conns: map[uint32]*Conn{}, open: map[*Conn]struct{}{}, batch: make([]work.Completion, pollBatch),
		sentry: make(chan struct{}, 1), events: make(chan struct{}, 1), stop: make(chan struct{}),
	}
	d.small, d.large = d.NewPool(smallBufferSize, smallBuffers), d.NewPool(size, cmp.Or(config.CopyBuffers, defaultCopyBuffers))
	d.cqs.Store(new([]*cqRoom))
	d.sentry <- struct{}{}
	d.closing = sync.OnceValue(d.close)
	if config.SharedBuffers > 0 && device.Features().SRQ {
		if d.shared, err = newSharedBuffers(pd, size, config.SharedBuffers); err != nil {
			return nil, errors.Join(err, pd.Close())
		}
	}
	d.ticker.Go(d.tick)
	return d, nil
}

// PD returns the protection domain.
func (d *Domain) PD() *uverbs.PD { return d.pd }

// Device returns the device.
func (d *Domain) Device() *uverbs.Device { return d.pd.Device() }

// CopyPool returns the pool of DomainConfig.CopyBuffers, which closes with the domain.
func (d *Domain) CopyPool() *Pool { return d.large }

// Locate returns the SGE for p if it lies in a region of the PD, which must be writable if write is set.
func (d *Domain) Locate(p []byte, write bool) (work.SGE, bool) {
	sge, kind := verbs.Regions(d.pd).Locate(kernel.Address(p), uint64(len(p)), write)
	return sge, kind != region.None
}

// Close closes the domain's connections, and its PD with all that is registered there.
func (d *Domain) Close() error { return d.closing() }

func (d *Domain) close() error {
	d.mu.Lock()
	conns := slices.Collect(maps.Keys(d.open))
	d.open = nil
	d.mu.Unlock()

	// All say goodbye at once, so that dead peers cost one wait between them.
	ctx, cancel := context.WithTimeout(context.Background(), lingerTime)
	defer cancel()
	var closers sync.WaitGroup
	for _, c := range conns {
		closers.Go(func() { c.end(ctx) })
	}
	closers.Wait()

	close(d.stop)
	d.ticker.Wait()
	d.pollMu.Lock()
	d.broken = cmp.Or(d.broken, uverbs.ErrClosed)
	d.pollMu.Unlock()
	d.small.close()
	d.large.close()
	errs := []error{d.pd.Close()}
	for _, room := range *d.cqs.Load() {
		errs = append(errs, room.cq.Close())
	}
	return errors.Join(errs...)
}
