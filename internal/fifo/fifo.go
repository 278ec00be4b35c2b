// Package fifo has queues that do not allocate for each item.
package fifo

// A Queue is first in, first out. The zero value is empty.
type Queue[T any] struct {
	ring        []T // its length is a power of two
	head, count int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.count }

// At returns the item with i before it.
func (q *Queue[T]) At(i int) *T { return &q.ring[(q.head+i)&(len(q.ring)-1)] }

// Push appends v.
func (q *Queue[T]) Push(v T) { *q.Extend() = v }

// Extend appends a zero item, and returns it to be filled in.
func (q *Queue[T]) Extend() *T {
	if q.count == len(q.ring) {
		q.grow()
	}
	q.count++
	return q.At(q.count - 1)
}

func (q *Queue[T]) grow() {
	grown := make([]T, max(2*q.count, 4))
	for i := range q.count {
		grown[i] = *q.At(i)
	}
	q.ring, q.head = grown, 0
}

// Pop removes and returns the oldest item, which must exist.
func (q *Queue[T]) Pop() T {
	v := *q.At(0)
	q.Drop()
	return v
}

// Drop is Pop without the result.
func (q *Queue[T]) Drop() {
	var zero T
	q.ring[q.head] = zero
	q.head, q.count = (q.head+1)&(len(q.ring)-1), q.count-1
}
