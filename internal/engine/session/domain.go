package session

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// DomainConfig configures a Domain. The zero value has no shared receive buffers.
type DomainConfig struct {
	// MaxMessage is the size of the shared receive buffers.
	MaxMessage int
	// SharedBuffers is the number of receive buffers that all connections share, or 0 for each to have its own.
	SharedBuffers int
	// Grows makes the domain add shared buffers for the windows of new connections, as long as the process's allowance has
	// room.
	Grows bool
	// CopyBuffers is the initial budget for copying unregistered slices, as a number of buffers of MaxMessage bytes. The
	// budget grows if the limit on locked memory allows.
	CopyBuffers int
	// Pollers and Spin are as in reactor.Config.
	Pollers int
	Spin    time.Duration

	exactCopies bool // whether copy buffers always have MaxMessage bytes, as a stream's chunks need
}

const (
	defaultCopyBuffers = 4
	maxPollers         = 256

	// copyPiece is the usual size of a copy buffer. At this size, posting a request costs little compared with copying its
	// data.
	copyPiece = 64 << 10
	// copyGrowth is the factor by which the budget for copy buffers may grow.
	copyGrowth = 8
)

func (c DomainConfig) check() error {
	return errors.Join(
		checkRange("MaxMessage", c.MaxMessage, minMaxMessage, maxMaxMessage),
		checkRange("the number of receive buffers", c.SharedBuffers, 1, maxDepth),
		checkRange("CopyBuffers", c.CopyBuffers, 1, maxDepth),
		checkRange("Pollers", c.Pollers, 1, maxPollers))
}

func (c DomainConfig) copyPool(system kernel.System) bufpool.Config {
	const leastBudget = 16 << 10 // for many small requests at once
	size := c.MaxMessage
	if !c.exactCopies {
		size = min(max(size, 256), copyPiece)
	}
	budget := max(cmp.Or(c.CopyBuffers, defaultCopyBuffers)*size, leastBudget)
	if !c.exactCopies && bufpool.Allowance(system) > 0 {
		size, budget = copyPiece, max(budget, 2*copyPiece)
	}
	return bufpool.Config{Largest: size, Budget: budget, MaxBudget: copyGrowth * budget}
}

// A Domain is a PD, pollers and buffers that connections share.
type Domain struct {
	pd         *uverbs.PD
	attr       uverbs.DeviceAttr
	maxMessage int
	shared     *sharedBuffers // or nil
	lender     func() *bufpool.Account

	reactor      *reactor.Reactor
	closeReactor func() error
	shards       []shard
	nextShard    atomic.Uint32
	set          *reactor.Set // of all the shards
	fanIn        fanIn

	mu      sync.Mutex
	open    map[*Conn]struct{}
	refusal error // why it takes no new connection
	pools   []*bufpool.Pool
	// undrained has the queue pairs of ended connections that may still hold a shared buffer (see reclaim.go).
	undrained []*uverbs.QP
	closing   func() error
	stop      chan struct{}
}

// A shard is a poller with its own copy buffers, which one CPU can serve alone. Connections in different shards share no
// lock, unless they share receive buffers.
type shard struct {
	poller *reactor.Poller
	set    *reactor.Set
	copies *bufpool.Pool
}

var errDomainClosed = fault.Explain(uverbs.ErrClosed, "the domain is closed")

// NewDomain creates a domain on a device. The caller remains responsible for closing the device.
func NewDomain(device *uverbs.Device, config DomainConfig) (*Domain, error) {
	d, err := newDomain(device, &config)
	if err != nil {
		return nil, err
	}
	reactorConfig := reactor.Config{Pollers: config.Pollers, Spin: config.Spin}
	if config.SharedBuffers > 0 && device.Features().SRQ {
		if d.shared, err = newSharedBuffers(d.pd, config, d.attr.MaxSRQDepth); err != nil {
			return nil, errors.Join(err, d.pd.Close())
		}
		reactorConfig.SharedReceives, reactorConfig.Stray, reactorConfig.Tick = d.shared.capacity, d.shared.takeStray, d.retryUndrained
	}
	if d.reactor, err = reactor.New(device, reactorConfig); err != nil {
		return nil, errors.Join(err, d.pd.Close())
	}
	d.closeReactor = d.reactor.Close
	d.addShards(config, d.reactor.Pollers()...)
	return d, nil
}

// ownDomain creates the domain of a connection whose Config has none. That domain uses one of the process's shared
// pollers.
func ownDomain(config Config, deviceName string) (d *Domain, release func() error, err error) {
	device, giveBack := config.Device, func() error { return nil }
	if device == nil {
		if device, giveBack, err = BorrowDevice(deviceName, nil); err != nil {
			return nil, nil, err
		}
	}
	domainConfig := DomainConfig{CopyBuffers: config.CopyBuffers, exactCopies: config.Protocol == ProtocolStream}
	if !config.DirectRecv {
		domainConfig.MaxMessage = config.MaxMessage
	}
	if d, err = newDomain(device, &domainConfig); err != nil {
		return nil, nil, errors.Join(err, giveBack())
	}
	if d.reactor, d.closeReactor, err = reactor.Borrow(device, config.Spin); err != nil {
		return nil, nil, errors.Join(err, d.pd.Close(), giveBack())
	}
	d.addShards(domainConfig, d.reactor.NextPoller())
	return d, func() error { return errors.Join(d.Close(), giveBack()) }, nil
}

// newDomain returns a domain that still lacks its reactor, and fills in the defaults of config.
func newDomain(device *uverbs.Device, config *DomainConfig) (*Domain, error) {
	if device == nil {
		return nil, fault.Invalid("the device is nil; open one with uverbs.Open")
	}
	attr, err := device.Attr()
	if err := cmp.Or(config.check(), err, checkOrdered(device)); err != nil {
		return nil, err
	}
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	config.MaxMessage = cmp.Or(config.MaxMessage, DefaultMaxMessage)
	d := &Domain{pd: pd, attr: attr, maxMessage: config.MaxMessage, open: map[*Conn]struct{}{}, stop: make(chan struct{})}
	d.closing, d.lender = sync.OnceValue(d.close), sync.OnceValue(d.newLender)
	return d, nil
}

func (d *Domain) addShards(config DomainConfig, pollers ...*reactor.Poller) {
	system, _ := verbs.Kernel(d.Device())
	d.set = reactor.NewSet(pollers...)
	for _, poller := range pollers {
		s := shard{poller: poller, set: reactor.NewSet(poller)}
		s.copies = bufpool.New(d.pd, s.set, config.copyPool(system))
		d.shards, d.pools = append(d.shards, s), append(d.pools, s.copies)
	}
}

// shardFor returns the shard for a value of Config.Poller.
func (d *Domain) shardFor(poller int) *shard {
	index := uint32(poller - 1)
	if poller == 0 {
		index = d.nextShard.Add(1) - 1
	}
	return &d.shards[index%uint32(len(d.shards))]
}

// newLender creates the pool from which Lend takes buffers. It is a separate pool, so that buffers which the program keeps
// never delay a copy.
func (d *Domain) newLender() *bufpool.Account {
	pool := bufpool.New(d.pd, nil, bufpool.Config{Largest: bufpool.MaxSize})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pools = append(d.pools, pool)
	return new(pool.NewAccount())
}

// Lend returns a registered buffer of at least size bytes, without waiting.
func (d *Domain) Lend(size int) (*bufpool.Buffer, error) {
	if size < 1 || size > bufpool.MaxSize {
		return nil, fault.OutOfRange("size", size, bufpool.MaxSize, "the size is %d, but must be between 1 and %d", size, bufpool.MaxSize)
	}
	return d.lender().Alloc(size)
}

// PD returns the protection domain.
func (d *Domain) PD() *uverbs.PD { return d.pd }

// Device returns the device.
func (d *Domain) Device() *uverbs.Device { return d.pd.Device() }

// Set returns the set that polls the connections with the given Config.Poller, which counts from 1.
func (d *Domain) Set(poller int) *reactor.Set { return d.shardFor(poller).set }

// Pollers returns the pollers of a domain that NewDomain has created.
func (d *Domain) Pollers() []*reactor.Poller { return d.reactor.Pollers() }

// Locate returns the SGE for p if it lies in a region of the PD that allows the direction.
func (d *Domain) Locate(p []byte, direction bufpool.Direction) (work.SGE, bool) {
	return d.shards[0].copies.Locate(p, direction)
}

// Fail ends every connection for the given reason, and refuses new ones. It does not wait.
func (d *Domain) Fail(cause error) {
	d.reactor.Flush()
	for _, c := range d.refuse(cause) {
		c.Fail(cause)
	}
}

// refuse turns new connections away, and returns the present ones.
func (d *Domain) refuse(why error) []*Conn {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.refusal = why
	return slices.Collect(maps.Keys(d.open))
}

// Close closes the domain's connections, and its PD with all that is registered there.
func (d *Domain) Close() error { return d.closing() }

func (d *Domain) close() error {
	d.fanIn.close()
	// The connections close concurrently, so that any number of dead peers cost only one lingerTime.
	ctx, cancel := context.WithTimeout(background, lingerTime)
	defer cancel()
	var closers sync.WaitGroup
	for _, c := range d.refuse(errDomainClosed) {
		closers.Go(func() { c.end(ctx) })
	}
	closers.Wait()

	close(d.stop)
	d.mu.Lock()
	pools := d.pools
	d.mu.Unlock()
	var errs []error
	for _, pool := range pools {
		errs = append(errs, pool.Close())
	}
	d.shared.close()
	return errors.Join(append(errs, d.pd.Close(), d.closeReactor())...)
}
