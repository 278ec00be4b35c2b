// Package lease hands a program something that it must give back, in such a way that giving it back twice does no harm.
package lease

import (
	"sync"
	"sync/atomic"
)

// A Pool makes leases without allocating. The zero value works.
type Pool[T any] struct{ spare sync.Pool }

// A cell is reused, with the next serial number.
type cell[T any] struct {
	serial atomic.Uint64
	value  T
	pool   *Pool[T]
}

// A Lease is a hold on a value. Its copies are the same lease, and the zero Lease has ended.
type Lease[T any] struct {
	cell   *cell[T]
	serial uint64
}

// Grant returns a lease on value.
func (p *Pool[T]) Grant(value T) Lease[T] {
	c, _ := p.spare.Get().(*cell[T])
	if c == nil {
		c = &cell[T]{pool: p}
	}
	c.value = value
	return Lease[T]{c, c.serial.Load()}
}

// End returns the value, unless the lease has ended already.
func (l Lease[T]) End() (value T, held bool) {
	c := l.cell
	if c == nil || !c.serial.CompareAndSwap(l.serial, l.serial+1) {
		return value, false
	}
	value, c.value = c.value, value
	c.pool.spare.Put(c)
	return value, true
}
