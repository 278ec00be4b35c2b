// Package bufpool lets a device reach any slice. If the slice lies in a registered region, the package finds that region.
// Otherwise it lends a registered buffer through which the data is copied.
//
// A pool registers buffers when they are first needed, so it locks only as much memory as is used. Each borrower has an
// [Account]. A borrower whose peer has stopped, and which therefore keeps its buffers, cannot starve the other borrowers.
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

// Access is the access of the library's own buffers. Relaxed ordering is safe, because they are read only after a
// completion.
const Access = uverbs.LocalWrite | uverbs.RelaxedOrdering

const (
	// MaxSize is the size of the largest buffer.
	MaxSize = 1 << 30

	smallestBits = 8
	leastSlab    = 4096
	largestSlab  = 4 << 20
	// stallTime is how long a buffer may stay lent while other borrowers wait. After that the buffer is called stalled, and no
	// longer counts against the budget.
	stallTime = 100 * time.Millisecond
)

// Config configures a Pool.
type Config struct {
	// Largest is the size of the largest ordinary buffer. The sizes of smaller buffers are powers of two, from 256 bytes.
	// Buffers above Largest are called oversize, and their sizes are powers of two as well. Oversize buffers count against a
	// separate budget for each account, and an account can always have one.
	Largest int
	// Budget is how many bytes the pool registers and lends. When it runs short, the pool doubles it up to MaxBudget, as long
	// as the process's Allowance has room.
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
	// These count the bytes of ordinary buffers. lent includes stalled.
	registered, lent, stalled int
	buffers                   []*Buffer
	slabs                     []*uverbs.MR
	grants                    []*Grant
	// Accounts wait for a buffer on returned. Those that have stalled buffers wait on recovered instead, so that they do not
	// consume a signal that is meant for a healthy account.
	returned, recovered reactor.Cond
	closed, atLockLimit bool

	// epoch advances whenever the stall timer starts. A buffer that was lent in an earlier epoch has been out for the timer's
	// whole period.
	epoch      uint32
	stallTimer *time.Timer
	timing     bool
}

type class struct {
	free       *Buffer
	size, made int
	oversize   bool
	growing    bool // whether a goroutine has released the lock to register more buffers
}

// New returns an empty pool. Goroutines that wait for a buffer poll set, because completions are what return buffers.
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

// hasReady is the fast path's test: it reports whether an ordinary buffer is free and within the budget. This and the
// following methods expect mu to be held.
func (p *Pool) hasReady(a *Account, k *class) bool {
	return k.free != nil && !k.oversize && p.lent+k.size <= p.budget && !a.closed && !p.closed
}

// take lends a buffer of at least size bytes. It returns nil and no error if the account has to wait.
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

// admits reports whether the budget allows a to borrow a buffer of class k. If the budget is used up only because other
// accounts have stalled buffers, a may still borrow up to a quarter of it.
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

// supply returns a class that has a free buffer, at least as large as those of the class at index. It registers more
// buffers if it may. It returns nil and no error if the caller has to wait.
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
	// Bulk transfers need several of the largest buffers, even if small buffers have used up the budget.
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
		p.budget, p.maxBudget, p.atLockLimit = min(p.budget, p.registered), 0, true // make do with the buffers that exist
	}
	if wanted.free != nil { // a buffer came back while grow had released the lock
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

// grow adds at least one buffer to a class, and otherwise no more than fit in headroom. It releases mu while the kernel
// pins the memory, so that a poller which returns a buffer is not held up.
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

// AlignUp rounds a size up to whole cache lines, so that no two buffers share a line.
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

// watchForStalls starts the stall timer, unless it is running.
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
	p.recovered.Signal() // the waiter that wakes restarts the timer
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
