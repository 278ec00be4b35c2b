// Package bufpool lets a device reach any slice: it finds the slice's region, or lends a registered buffer to copy through.
//
// Buffers are registered as they are first needed, so that locked memory follows use. Each borrower has an
// [Account], and one whose peer has stopped cannot keep the others from getting buffers.
package bufpool

import (
	"errors"
	"math/bits"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/region"
	"github.com/pureverbs/pureverbs/uverbs"
)

var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()

// Access suits the library's own buffers, which are read only after a completion.
const Access = uverbs.LocalWrite | uverbs.RelaxedOrdering

const (
	// MaxSize is the size of the largest buffer.
	MaxSize = 1 << 30

	smallestBits = 8
	leastSlab    = 4096
	largestSlab  = 4 << 20
	// stallTime is how long a buffer may be out while others wait, before it stops counting against the budget.
	stallTime = 100 * time.Millisecond
)

// Config configures a Pool.
type Config struct {
	// Largest is the size of the largest ordinary buffer. The smaller ones are powers of two, from 256 bytes. So are the
	// oversize ones, which count against the budget for each account apart: each can always have one.
	Largest int
	// Budget is how many bytes the pool registers and lends. It doubles up to MaxBudget while the process's allowance lasts.
	Budget, MaxBudget int
}

// A Pool holds registered buffers, in classes by size.
type Pool struct {
	pd      *uverbs.PD
	regions *region.Index
	set     *reactor.Set
	largest int

	mu                sync.Mutex
	classes           [30 - smallestBits + 2]class
	budget, maxBudget int
	// These count the bytes of ordinary buffers. The stalled ones are among those that are lent.
	registered, lent, stalled int
	buffers                   []*Buffer
	slabs                     []*uverbs.MR
	grants                    []*Grant
	// Accounts that have stalled buffers wait apart, so that they take no signal that is meant for a sound one.
	returned, recovered reactor.Cond
	closed, atLockLimit bool

	// A buffer of an earlier epoch has been out since before the stall timer started.
	epoch      uint32
	stallTimer *time.Timer
	timing     bool
}

type class struct {
	free       *Buffer
	size, made int
	oversize   bool
	growing    bool // whether somebody registers more, without the lock
}

// New returns an empty pool. Those who wait for a buffer poll set.
func New(pd *uverbs.PD, set *reactor.Set, config Config) *Pool {
	p := &Pool{pd: pd, regions: verbs.Regions(pd), set: set, largest: config.Largest, budget: config.Budget, maxBudget: config.MaxBudget}
	top := p.classOf(p.largest)
	for i := range p.classes {
		switch k := &p.classes[i]; {
		case i < top:
			k.size = 1 << (smallestBits + i)
		case i == top:
			k.size = p.largest
		default:
			k.size, k.oversize = 1<<(smallestBits+i-1), true
		}
	}
	return p
}

func (p *Pool) classOf(size int) int {
	index := bits.Len(uint(max(size, 1)-1) >> smallestBits)
	if size > p.largest {
		index++
	}
	return index
}

// hasReady reports whether an ordinary buffer can be lent without more ado. mu is held, here and below.
func (p *Pool) hasReady(a *Account, k *class) bool {
	return k.free != nil && !k.oversize && p.lent+k.size <= p.budget && !a.closed && !p.closed
}

// take returns nil if the account has to wait.
func (p *Pool) take(a *Account, size int) (*Buffer, error) {
	index := p.classOf(size)
	k := &p.classes[index]
	if a.closed || p.closed {
		return nil, uverbs.ErrClosed
	}
	for !p.admits(a, k) {
		if !p.raiseBudget() {
			return nil, nil
		}
	}
	k, err := p.supply(index)
	if k == nil {
		return nil, err
	}
	return p.lend(a, k), nil
}

// admits does not hold the stalled buffers of other accounts against one, but then gives it only a share of the budget.
func (p *Pool) admits(a *Account, k *class) bool {
	const share = 4
	switch {
	case k.oversize:
		return a.oversize == 0 || k.size <= p.budget-a.oversize
	case a.held == 0 || p.lent+k.size <= p.budget:
		return true
	}
	return a.stalled == 0 && a.held+k.size <= p.budget/share && p.lent-p.stalled+k.size <= p.budget
}

// supply returns a class with a free buffer that is at least as large as those of the given one, or nil if there is none for now.
func (p *Pool) supply(index int) (*class, error) {
	wanted := &p.classes[index]
	if wanted.free != nil {
		return wanted, nil
	}
	var larger *class
	exists := wanted.made > 0
	for i := index + 1; i < len(p.classes) && !p.classes[i].oversize && larger == nil; i++ {
		exists = exists || p.classes[i].made > 0
		if p.classes[i].free != nil {
			larger = &p.classes[i]
		}
	}
	// Small buffers may have taken the whole budget, and bulk transfers need several large ones all the same.
	needed := wanted.oversize || !exists || wanted.size == p.largest && wanted.made*wanted.size < p.budget/2 && !p.atLockLimit
	if wanted.growing || !needed && p.headroom() <= 0 && !p.raiseBudget() {
		return larger, nil
	}
	err := p.grow(wanted, p.headroom())
	switch {
	case err == nil:
		return wanted, nil
	case p.closed || !exists || !errors.Is(err, uverbs.ErrMemlock):
		return nil, err
	case !wanted.oversize:
		p.budget, p.maxBudget, p.atLockLimit = min(p.budget, p.registered), 0, true // those that there are will do
	}
	if wanted.free != nil { // since the lock was let go of
		return wanted, nil
	}
	if larger != nil && larger.free == nil {
		return nil, nil
	}
	return larger, nil
}

// headroom returns how many more bytes may be registered.
func (p *Pool) headroom() int { return p.budget + p.stalled - p.registered }

func (p *Pool) raiseBudget() bool {
	if p.budget >= p.maxBudget {
		return false
	}
	more := min(p.budget, p.maxBudget-p.budget)
	system, _ := verbs.Kernel(p.pd.Device())
	grant := Reserve(system, more)
	if grant == nil {
		p.maxBudget = 0
		return false
	}
	p.budget, p.grants = p.budget+more, append(p.grants, grant)
	return true
}

// grow adds at least one buffer to a class, and no more than fit headroom. It lets go of mu
// while the kernel pins them, since a poller that releases a buffer must not wait for that.
func (p *Pool) grow(k *class, headroom int) error {
	stride := AlignUp(k.size)
	count := max(min(max(leastSlab/stride, k.made/2), min(headroom, largestSlab)/stride), 1)
	k.growing = true
	p.mu.Unlock()
	slab, err := p.pd.Alloc(count*stride, Access)
	p.mu.Lock()
	k.growing = false
	p.returned.Broadcast()
	p.recovered.Broadcast()
	switch {
	case errors.Is(err, uverbs.ErrMemlock) && count*stride > leastSlab && count > 1:
		return p.grow(k, 0)
	case err != nil:
		return err
	case p.closed:
		return errors.Join(uverbs.ErrClosed, slab.Close())
	}
	p.slabs, k.made = append(p.slabs, slab), k.made+count
	if !k.oversize {
		p.registered += count * k.size
	}
	for start := 0; start < count*stride; start += stride {
		end := start + k.size
		k.free = &Buffer{Bytes: slab.Bytes()[start:end:end], sge: slab.Slice(start, end), class: k, pool: p, next: k.free}
		p.buffers = append(p.buffers, k.free)
	}
	return nil
}

// AlignUp returns the size that keeps buffers on cache lines of their own.
func AlignUp(size int) int { return (size + 63) &^ 63 }

func (p *Pool) lend(a *Account, k *class) *Buffer {
	b := k.free
	k.free, b.account, b.epoch = b.next, a, p.epoch
	if k.oversize {
		a.oversize += k.size
	} else {
		a.held += k.size
		p.lent += k.size
	}
	return b
}

// watchForStalls starts the stall timer, unless that runs.
func (p *Pool) watchForStalls() {
	if p.timing {
		return
	}
	p.timing = true
	p.epoch++
	if p.stallTimer == nil {
		p.stallTimer = time.AfterFunc(stallTime, p.markStalled)
	} else {
		p.stallTimer.Reset(stallTime)
	}
}

func (p *Pool) markStalled() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timing = false
	for _, b := range p.buffers {
		if b.account != nil && b.epoch != p.epoch && !b.stalled && !b.class.oversize {
			b.stalled = true
			p.stalled += b.class.size
			b.account.stalled += b.class.size
		}
	}
	p.recovered.Signal() // which keeps the timer running for them
	p.returned.Broadcast()
}

// Close wakes the waiters and deregisters the buffers, which no request may be using. Their bytes stay readable.
func (p *Pool) Close() error {
	p.mu.Lock()
	slabs, grants := p.slabs, p.grants
	p.closed, p.slabs, p.grants = true, nil, nil
	if p.stallTimer != nil {
		p.stallTimer.Stop()
	}
	p.returned.Broadcast()
	p.recovered.Broadcast()
	p.mu.Unlock()

	var errs []error
	for _, slab := range slabs {
		errs = append(errs, slab.Close())
	}
	for _, grant := range grants {
		grant.Release()
	}
	return errors.Join(errs...)
}
