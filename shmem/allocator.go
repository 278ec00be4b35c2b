package shmem

import (
	"cmp"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// blockAlignment gives each block cache lines of its own.
const blockAlignment = 64

// An allocator is first-fit, so the same calls give the same offsets on every member.
type allocator struct {
	holes      []extent // by offset; no two touch
	live       map[uint64]extent
	lastSerial uint64
}

type extent struct {
	start, end int
}

func newAllocator(size int) allocator {
	return allocator{holes: []extent{{0, size}}, live: map[uint64]extent{}}
}

func (a *allocator) alloc(size int) (offset int, serial uint64, err error) {
	if size < 1 {
		return 0, 0, fault.Invalid("the size must be at least 1")
	}
	largest := 0
	for i := range a.holes {
		hole := &a.holes[i]
		largest = max(largest, hole.end-hole.start)
		if largest < size {
			continue
		}
		taken := extent{hole.start, min(hole.start+(size+blockAlignment-1)&^(blockAlignment-1), hole.end)}
		hole.start = taken.end
		if hole.start == hole.end {
			a.holes = slices.Delete(a.holes, i, i+1)
		}
		a.lastSerial++
		a.live[a.lastSerial] = taken
		return taken.start, a.lastSerial, nil
	}
	return 0, 0, fault.Explain(ErrFull, "the heap's largest free range has %d bytes; free some blocks, or make a larger heap", largest)
}

// free releases an allocation, and returns its range.
func (a *allocator) free(offset int, serial uint64) (extent, error) {
	freed, isLive := a.live[serial]
	if !isLive || freed.start != offset {
		return extent{}, fault.Invalid("the block is not the start of one that Alloc returned; free that one")
	}
	delete(a.live, serial)
	hole := freed
	first, _ := slices.BinarySearchFunc(a.holes, hole.start, func(e extent, start int) int { return cmp.Compare(e.end, start) })
	last := first
	for ; last < len(a.holes) && a.holes[last].start <= freed.end; last++ {
		hole = extent{min(hole.start, a.holes[last].start), max(hole.end, a.holes[last].end)}
	}
	a.holes = slices.Replace(a.holes, first, last, hole)
	return freed, nil
}
