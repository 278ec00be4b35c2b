package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/work"
)

// CQConfig configures a completion queue. The zero value works.
type CQConfig struct {
	_ struct{}

	// Size is the least number of completions that must fit; 256 by default. A queue that overflows fails for good
	// with ErrOverrun, so use the sum of the depths of all the send and receive queues that it serves. EFA cannot
	// report an overrun, so there NewQP refuses a queue pair whose depths would take that sum beyond Size.
	Size int
	// Spin is how long Wait polls before it parks the goroutine; 50 µs by default. With a negative value Wait parks
	// at once, and with a huge one it never parks.
	Spin time.Duration
	// Vector selects the interrupt that wakes the queue's waiters, from 1 to DeviceAttr.Vectors. By default the
	// queues of a device take the interrupts in turn.
	Vector int
	// Timestamps has the device set work.Completion.Timestamp, which Device.Time converts. It needs
	// Features.Timestamps.
	Timestamps bool
	// EntrySize is the size of a hardware completion entry: 64 bytes by default, or
	// 128, which suits CPUs with cache lines of that size. Soft-RoCE and EFA ignore it.
	EntrySize int
	// SingleGoroutine is the program's promise that calls of Poll, Wait, WaitSolicited and WaitAny on this queue
	// never overlap. Those calls then take no lock, and an overlap is a data race. Close and the other methods stay
	// safe from any goroutine, but take some microseconds longer, as does a wait that parks.
	SingleGoroutine bool
}

const defaultCQSize = 256

// A CQ is a completion queue, in which the device reports the requests that have ended. Any number of queue pairs
// may share one.
type CQ struct {
	// The gate is shut while there is a backlog. Its lock guards the fields down to queue.
	gate gate[poller]
	// backlog, from index served on, holds completions that the library took from
	// the ring in order to drain, clean or peek. They come before the ring's.
	backlog []work.Completion
	served  int
	armed   arming
	closing bool // whether Close found the queue working, so that its ring can still be read
	config  CQConfig
	queue   provider.CQ

	node     node
	handle   uint64
	notifier notifier
	reader   sync.WaitGroup
	// outlivedSharer is set once a queue pair has been closed whose receives came from an SRQ and completed here.
	outlivedSharer atomic.Bool
	takeEvent      atomic.Pointer[func()] // see bridge.Hooks.OnEvent

	mu         sync.Mutex
	watchers   []chan struct{}
	spareWakes []chan struct{}
	reading    bool // whether the goroutine that reads events has been started, or must no longer be
}

// NewCQ creates a completion queue.
func (d *Device) NewCQ(config CQConfig) (*CQ, error) {
	q := &CQ{handle: d.events.newHandle()}
	q.node = node{kind: kindCQ, stash: q.stash, name: fmt.Sprintf("%s CQ %d", d.node.name, q.handle), stop: q.stop, release: q.release}
	q.gate.init(backlogPoller{q})
	if config.SingleGoroutine {
		q.gate.lock.Bias()
	}
	if err := d.node.create("create CQ", &q.node, nil, func() error { return q.build(config) }); err != nil {
		return nil, err
	}
	return q, nil
}

func (d *Device) completeCQConfig(config CQConfig) (CQConfig, error) {
	vectors := max(d.kernel.CompVectors, 1)
	size, sizeErr := withinLimit("Size", config.Size, defaultCQSize, d.attr.MaxCQSize)
	vector, vectorErr := withinLimit("Vector", config.Vector, 1+int(d.nextVector.Add(1)%uint32(vectors)), vectors)
	config.Size, config.Vector = int(size), int(vector)
	config.Spin = cmp.Or(config.Spin, spin.Default)
	switch {
	case config.Timestamps && !d.features.Timestamps:
		return config, errNoTimestamps
	case config.EntrySize == 0:
		config.EntrySize = 64
	case config.EntrySize != 64 && config.EntrySize != 128:
		return config, fault.Invalid("EntrySize is %d, but must be 64 or 128", config.EntrySize)
	}
	return config, errors.Join(sizeErr, vectorErr)
}

func (q *CQ) build(config CQConfig) (err error) {
	d := q.node.device
	if config, err = d.completeCQConfig(config); err != nil {
		return err
	}
	fd, err := q.openNotifier()
	if err != nil {
		return err
	}
	q.queue, err = d.provider.NewCQ(provider.CQSpec{
		Size: config.Size, UserHandle: q.handle, Channel: fd, Vector: config.Vector - 1,
		Timestamps: config.Timestamps, EntrySize: config.EntrySize, Failed: d.events.requestFailed,
	})
	if err != nil {
		return errors.Join(d.explainRings(err), q.notifier.Close())
	}
	config.Size = q.queue.Size()
	q.config = config
	q.gate.open(q.queue)
	d.adopt(q.handle, q)
	return nil
}

func (q *CQ) stop() {
	q.gate.lock.Lock()
	defer q.gate.lock.Unlock()
	q.closing = q.gate.dead == nil
	q.killLocked(ErrClosed)
}

// discard empties the ring of a queue that is being closed. Nobody will poll that ring again, and an SRQ gets its
// slots back only when their completions are taken from it.
func (q *CQ) discard() {
	q.gate.lock.Lock()
	defer q.gate.lock.Unlock()
	if !q.closing {
		return
	}
	q.gate.dead = nil
	q.closing = q.stashLocked(allCompletions) == nil
	q.backlog, q.served = nil, 0
	q.gate.killLocked(ErrClosed)
}

// holdsLeftovers reports whether completions of a closed queue pair with this number wait to be polled.
func (q *CQ) holdsLeftovers(number uint32) bool {
	if !q.outlivedSharer.Load() {
		return false
	}
	q.gate.lock.Lock()
	defer q.gate.lock.Unlock()
	return slices.ContainsFunc(q.backlog[q.served:], func(c work.Completion) bool { return c.QPN == number })
}

func (q *CQ) release() error {
	q.node.device.events.disown(q.handle)
	q.mu.Lock()
	q.reading = true
	q.mu.Unlock()
	err := errors.Join(q.queue.Destroy(), q.notifier.Close(), q.queue.Free())
	q.reader.Wait()
	return err
}

// Config returns the queue's settings, with the defaults filled in and the size that the device granted.
func (q *CQ) Config() CQConfig {
	q.gate.lock.Lock()
	defer q.gate.lock.Unlock()
	return q.config
}

// Resize makes room for at least size completions, and keeps those that are in the queue. It needs
// Features.CQResize.
func (q *CQ) Resize(size int) error {
	return q.node.do("resize", func() error {
		if !q.node.device.features.CQResize {
			return fault.Unsupported("the device cannot resize a CQ (see Features.CQResize); make a larger one")
		}
		if err := inRange("the size", size, q.node.device.attr.MaxCQSize); err != nil {
			return err
		}
		q.gate.lock.Lock()
		defer q.gate.lock.Unlock()
		// An empty ring fits any size.
		if err := q.stashLocked(allCompletions); err != nil {
			return err
		}
		err := q.queue.Resize(size)
		if err == nil {
			q.config.Size = q.queue.Size()
		} else if errors.Is(err, provider.ErrBroken) {
			q.killLocked(err)
		}
		return q.node.device.explainRings(err)
	})
}

// Close closes the queue pairs that use the queue, and then the queue. Completions that have not been polled are
// dropped. If some of them are for the buffers of an SRQ, that SRQ gets their slots back.
func (q *CQ) Close() error { return q.node.close() }

func (q *CQ) react(event *Event) {
	event.CQ = q
	if event.Type == EventCQError {
		q.kill(fmt.Errorf("%w: more than %d completions waited and some are lost; "+
			"make a new CQ with a Size of at least the depths of all its queues together", ErrOverrun, q.Config().Size))
	}
}

func (q *CQ) kill(reason error) {
	q.gate.lock.Lock()
	defer q.gate.lock.Unlock()
	q.killLocked(reason)
}

func (q *CQ) killLocked(reason error) {
	if take := q.takeEvent.Load(); take != nil && q.gate.dead == nil {
		go (*take)()
	}
	q.gate.killLocked(reason)
	q.wakeWatchers()
}
