package engine

import (
	"context"
	"errors"
	"sync"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Buffer is registered memory from a Pool.
type Buffer struct {
	Bytes []byte
	sge   work.SGE
	pool  *Pool
}

// SGE returns the element for the first n bytes.
func (b *Buffer) SGE(n int) work.SGE {
	return work.SGE{Addr: b.sge.Addr, Len: uint32(n), Key: b.sge.Key}
}

// Release puts the buffer back into its pool.
func (b *Buffer) Release() {
	p := b.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, b)
	p.returned.Signal()
}

// Complete releases the buffer, so that it can be the Completer of the request that sends it.
func (b *Buffer) Complete(uint64, Result) { b.Release() }

// A Pool hands out buffers of one size. It registers them as they are first
// needed, so that locked memory follows use.
type Pool struct {
	domain *Domain
	size   int

	mu       sync.Mutex
	limit    int
	made     int
	free     []*Buffer
	regions  []*uverbs.MR
	returned Cond
	closed   bool
}

// NewPool returns a pool of at most limit buffers of size bytes.
func (d *Domain) NewPool(size, limit int) *Pool { return &Pool{domain: d, size: size, limit: limit} }

// Get returns a buffer, waiting for one if all are out.
func (p *Pool) Get(ctx context.Context) (*Buffer, error) { return p.get(ctx, nil) }

// get is Get that gives up once ended is closed and rouse is called.
func (p *Pool) get(ctx context.Context, ended <-chan struct{}) (*Buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		if b, err := p.take(); b != nil || err != nil {
			return b, err
		}
		select {
		case <-ended:
			return nil, errClosed
		default:
		}
		if err := p.returned.Wait(ctx, p.domain, &p.mu); err != nil {
			return nil, err
		}
	}
}

func (p *Pool) rouse() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.returned.Broadcast()
}

// TryGet returns a buffer, or nil if all are out.
func (p *Pool) TryGet() (*Buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.take()
}

func (p *Pool) take() (*Buffer, error) {
	if p.closed {
		return nil, uverbs.ErrClosed
	}
	if len(p.free) == 0 && p.made < p.limit {
		if err := p.grow(); errors.Is(err, uverbs.ErrMemlock) && p.made > 0 {
			p.limit = p.made // those that there are will do
		} else if err != nil {
			return nil, err
		}
	}
	last := len(p.free) - 1
	if last < 0 {
		return nil, nil
	}
	b := p.free[last]
	p.free = p.free[:last]
	return b, nil
}

func (p *Pool) grow() error {
	const leastRegion = 4096
	stride := alignUp(p.size)
	count := min(max(leastRegion/stride, p.made/2, 1), p.limit-p.made)
	mr, err := p.domain.pd.Alloc(count*stride, bufferAccess)
	if err != nil {
		return err
	}
	p.regions, p.made = append(p.regions, mr), p.made+count
	for start := 0; start < count*stride; start += stride {
		end := start + p.size
		p.free = append(p.free, &Buffer{Bytes: mr.Bytes()[start:end:end], sge: mr.Slice(start, end), pool: p})
	}
	return nil
}

// alignUp keeps buffers on cache lines of their own.
func alignUp(size int) int { return (size + 63) &^ 63 }

// Close wakes the waiters and deregisters the buffers, which no request may be using.
func (p *Pool) Close() error {
	var errs []error
	for _, mr := range p.close() {
		errs = append(errs, mr.Close())
	}
	return errors.Join(errs...)
}

func (p *Pool) close() []*uverbs.MR {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.returned.Broadcast()
	return p.regions
}

// A poolKey names one of the pools that a connection keeps for itself.
type poolKey struct {
	size      int
	receiving bool
}

// ownPool returns a pool that is closed with the connection.
func (c *Conn) ownPool(key poolKey, limit int) *Pool {
	c.mu.Lock()
	defer c.mu.Unlock()
	pool := c.pools[key]
	if pool == nil {
		pool = c.domain.NewPool(key.size, limit)
		if pool.closed = c.failing; c.pools == nil {
			c.pools = map[poolKey]*Pool{}
		}
		c.pools[key] = pool
	}
	return pool
}
