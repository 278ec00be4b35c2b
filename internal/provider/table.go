package provider

import (
	"sync"
	"sync/atomic"
)

// A Table gives small numbers to objects, so that rings can name them. Get takes
// no lock. The zero value is an empty table.
type Table[T any] struct {
	slots atomic.Pointer[[]atomic.Pointer[T]]

	mu   sync.Mutex
	next uint32
	free []uint32
}

// Add stores v and returns its index. Indices start at 0 and are reused.
func (t *Table[T]) Add(v *T) uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	index := t.next
	if last := len(t.free) - 1; last >= 0 {
		index, t.free = t.free[last], t.free[:last]
	} else {
		t.next++
	}
	slots := t.slots.Load()
	if slots == nil || int(index) == len(*slots) {
		grown := make([]atomic.Pointer[T], max(2*index, 16))
		for i := range index {
			grown[i].Store((*slots)[i].Load())
		}
		slots = &grown
		t.slots.Store(slots)
	}
	(*slots)[index].Store(v)
	return index
}

// Get returns the object at any index, or nil.
func (t *Table[T]) Get(index uint) *T {
	if slots := t.slots.Load(); slots != nil && index < uint(len(*slots)) {
		return (*slots)[index].Load()
	}
	return nil
}

// Remove frees an index that Add returned.
func (t *Table[T]) Remove(index uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.slots.Load())[index].Store(nil)
	t.free = append(t.free, index)
}
