// Package region finds the memory region that holds a slice, without a lock.
package region

import (
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A Kind says what the CPU may do with a region's memory.
type Kind uint8

// The kinds.
const (
	None       Kind = iota // no region holds the memory
	Allocated              // the library made it, on the Go heap
	Registered             // it is the program's, and the CPU may be unable to read it
	Device                 // it is a device's, and the CPU must not touch it
)

// A Region is the part of a registration that a lookup needs. Its exported fields never change once it is in an Index.
type Region struct {
	Start, End uint64 // in the process's address space
	IOVA       uint64
	Key        uint32
	Writable   bool
	Kind       Kind
	Pinned     bool // whether it locks memory of the host

	serial  uint64
	removed atomic.Bool
}

func (r *Region) before(other *Region) bool {
	return r.Start < other.Start || r.Start == other.Start && r.serial < other.serial
}

// priority is a hash of the serial number, which balances the tree.
func (r *Region) priority() uint64 {
	const golden = 0x9e3779b97f4a7c15
	h := r.serial * golden
	return (h ^ h>>32) * golden
}

// An Index holds regions, which may overlap. The zero value is empty.
//
// It is a treap whose nodes never change: an update copies the path to its node, and then swaps the root.
type Index struct {
	root    atomic.Pointer[node]
	foreign atomic.Int32 // regions that are not Allocated

	mu     sync.Mutex // serializes updates
	serial uint64
	pinned uint64 // bytes
}

type node struct {
	*Region
	maxEnd      uint64 // of the whole subtree
	left, right *node
}

func newNode(r *Region, left, right *node) *node {
	n := &node{Region: r, maxEnd: r.End, left: left, right: right}
	for _, child := range [...]*node{left, right} {
		if child != nil {
			n.maxEnd = max(n.maxEnd, child.maxEnd)
		}
	}
	return n
}

// split returns the regions before r and those after it. r itself is left out.
func (n *node) split(r *Region) (before, after *node) {
	switch {
	case n == nil:
		return nil, nil
	case n.Region == r:
		return n.left, n.right
	case n.before(r):
		before, after = n.right.split(r)
		return newNode(n.Region, n.left, before), after
	}
	before, after = n.left.split(r)
	return before, newNode(n.Region, after, n.right)
}

func join(before, after *node) *node {
	switch {
	case before == nil:
		return after
	case after == nil:
		return before
	case before.priority() > after.priority():
		return newNode(before.Region, before.left, join(before.right, after))
	}
	return newNode(after.Region, join(before, after.left), after.right)
}

// Add puts r into the index.
func (x *Index) Add(r *Region) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.serial++
	r.serial = x.serial
	if r.Kind != Allocated {
		x.foreign.Add(1)
	}
	x.pinned += r.pinnedBytes()
	before, after := x.root.Load().split(r)
	x.root.Store(join(join(before, newNode(r, nil, nil)), after))
}

// Remove takes out a region that was added.
func (x *Index) Remove(r *Region) {
	x.mu.Lock()
	defer x.mu.Unlock()
	r.removed.Store(true)
	x.pinned -= r.pinnedBytes()
	x.root.Store(join(x.root.Load().split(r)))
	if r.Kind != Allocated {
		x.foreign.Add(-1)
	}
}

func (r *Region) pinnedBytes() uint64 {
	if !r.Pinned {
		return 0
	}
	return r.End - r.Start
}

// PinnedBytes returns the total length of the regions that lock memory of the host. Memory that is registered twice counts twice, as it does for the kernel.
func (x *Index) PinnedBytes() int {
	x.mu.Lock()
	defer x.mu.Unlock()
	return int(x.pinned)
}

// AllAllocated reports whether every region is of the kind Allocated.
func (x *Index) AllAllocated() bool { return x.foreign.Load() == 0 }

// Locate returns the SGE for length bytes at address, and the kind of a region that holds them all.
// If write is set, that region must allow local writes.
func (x *Index) Locate(address, length uint64, write bool) (work.SGE, Kind) {
	if length-1 >= provider.MaxMessage {
		return work.SGE{}, None
	}
	r := x.root.Load().find(address, address+length, write)
	if r == nil {
		return work.SGE{}, None
	}
	return r.element(address, length), r.Kind
}

func (r *Region) element(address, length uint64) work.SGE {
	return work.SGE{Addr: r.IOVA + address - r.Start, Len: uint32(length), Key: r.Key}
}

// A Cache remembers the region that was found last, which is most often the next one too. The zero value is empty.
type Cache struct{ last atomic.Pointer[Region] }

// Locate is that of x, and reports whether there is such a region.
func (c *Cache) Locate(x *Index, address, length uint64, write bool) (work.SGE, bool) {
	if length-1 >= provider.MaxMessage {
		return work.SGE{}, false
	}
	r := c.last.Load()
	if r == nil || address < r.Start || address+length > r.End || write && !r.Writable || r.removed.Load() {
		r = x.root.Load().find(address, address+length, write)
		if r == nil {
			return work.SGE{}, false
		}
		c.last.Store(r)
	}
	return r.element(address, length), true
}

func (n *node) find(start, end uint64, write bool) *Region {
	for n != nil && n.maxEnd >= end {
		if start < n.Start {
			n = n.left
			continue
		}
		if end <= n.End && (n.Writable || !write) {
			return n.Region
		}
		if n.left != nil && n.left.maxEnd >= end {
			if r := n.left.find(start, end, write); r != nil {
				return r
			}
		}
		n = n.right
	}
	return nil
}
