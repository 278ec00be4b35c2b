package bufpool

import (
	"context"

	"github.com/pureverbs/pureverbs/internal/region"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// An Account is one borrower of a pool. The pool's lock guards it, and it must not be copied once it is in use.
type Account struct {
	pool           *Pool
	regions        *region.Index
	held, oversize int // bytes
	stalled        int // the part of held that is stalled
	// recent is the region that was found last. It needs no lock.
	recent region.Cache
	closed bool
}

// NewAccount returns an account that holds nothing.
func (p *Pool) NewAccount() Account { return Account{pool: p, regions: p.regions} }

// Get returns a buffer of at least size bytes, and waits for one if necessary. size must not exceed MaxSize.
func (a *Account) Get(ctx context.Context, size int) (b *Buffer, err error) {
	p := a.pool
	p.mu.Lock()
	if k := &p.classes[p.classOf(size)]; p.hasReady(a, k) {
		b = p.lend(a, k)
	} else {
		b, err = a.await(ctx, size)
	}
	p.mu.Unlock()
	return b, err
}

func (a *Account) await(ctx context.Context, size int) (*Buffer, error) {
	p := a.pool
	if b, err := p.take(a, size); b != nil || err != nil {
		return b, err
	}
	for {
		// The timer also wakes all waiters, which covers a signal that went to a waiter that could not use the buffer.
		p.watchForStalls()
		cond := &p.returned
		if a.stalled > 0 {
			cond = &p.recovered
		}
		if err := cond.Wait(ctx, p.set, &p.mu); err != nil {
			return nil, err
		}
		if b, err := p.take(a, size); b != nil || err != nil {
			if p.lent < p.budget {
				cond.Signal()
			}
			return b, err
		}
	}
}

// TryGet is like Get, but returns nil instead of waiting.
func (a *Account) TryGet(size int) (*Buffer, error) {
	a.pool.mu.Lock()
	defer a.pool.mu.Unlock()
	return a.pool.take(a, size)
}

// Alloc is like Get, but ignores the budget, and so never waits. It is for pools whose borrowers limit their own use.
func (a *Account) Alloc(size int) (*Buffer, error) {
	p := a.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if a.closed || p.closed {
		return nil, uverbs.ErrClosed
	}
	k := &p.classes[p.classOf(size)]
	if k.free == nil {
		if err := p.grow(k, largestSlab); err != nil {
			return nil, err
		}
	}
	return p.lend(a, k), nil
}

// Close makes the account's pending and future calls return uverbs.ErrClosed. The buffers that it holds can still be
// released.
func (a *Account) Close() {
	a.pool.mu.Lock()
	defer a.pool.mu.Unlock()
	a.closed = true
	a.pool.returned.Broadcast()
	a.pool.recovered.Broadcast()
}

// A Buffer is registered memory from a Pool.
type Buffer struct {
	Bytes []byte
	// CopyTo, if set, is where Complete copies the buffer after a request that has succeeded.
	CopyTo []byte

	sge   work.SGE
	pool  *Pool
	class *class
	// The pool's lock guards these.
	account *Account // nil while the buffer is free
	next    *Buffer  // in the list of free buffers
	epoch   uint32
	stalled bool
}

// SGE returns the element for the first n bytes.
func (b *Buffer) SGE(n int) work.SGE {
	return work.SGE{Addr: b.sge.Addr, Len: uint32(n), Key: b.sge.Key}
}

// Release puts the buffer back into its pool.
func (b *Buffer) Release() {
	p, k := b.pool, b.class
	p.mu.Lock()
	if k.oversize {
		b.account.oversize -= k.size
	} else {
		b.account.held -= k.size
		p.lent -= k.size
	}
	if b.stalled {
		b.stalled = false
		p.stalled -= k.size
		b.account.stalled -= k.size
		p.recovered.Broadcast()
	}
	b.account, b.next, k.free = nil, k.free, b
	p.returned.Signal()
	p.mu.Unlock()
}

// Complete copies the buffer to CopyTo and releases it. It lets a Buffer be the sendq.Completer of the request that uses
// it.
func (b *Buffer) Complete(_ uint64, err error) {
	if b.CopyTo != nil {
		if err == nil {
			copy(b.CopyTo, b.Bytes)
		}
		b.CopyTo = nil
	}
	b.Release()
}
