package provider

import (
	"math"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// A Vector is an address handle in the form that its provider puts into a WQE.
type Vector [48]byte

// Routes holds the open address handles of one protection domain under the
// numbers that a work.Dest carries. The zero value is empty.
type Routes struct {
	table Table[route]
}

type route struct {
	vector Vector
	id     uint32
}

// A route's number is its index in the table and a serial, so that a Dest of a
// closed handle or of another domain is refused, not sent to a stranger.
const (
	routeIndexBits = 20
	routeIndexMask = 1<<routeIndexBits - 1
	routeSerials   = 1<<(32-routeIndexBits) - 1
)

var routeSerial atomic.Uint32

// Add returns a number, never 0, for an address handle.
func (r *Routes) Add(vector Vector) (uint32, error) {
	entry := &route{id: math.MaxUint32, vector: vector} // until it has its number, the zero Dest must not match it
	index := r.table.Add(entry)
	if index > routeIndexMask {
		r.table.Remove(index)
		return 0, fault.Exceeded("MaxAHs", index+1, index, "the PD has %d address handles already; close some", index)
	}
	id := (routeSerial.Add(1)%routeSerials+1)<<routeIndexBits | index
	atomic.StoreUint32(&entry.id, id)
	return id, nil
}

// Remove forgets a number that Add returned.
func (r *Routes) Remove(id uint32) { r.table.Remove(id & routeIndexMask) }

// Find returns the address handle that dest names, or nil.
func (r *Routes) Find(dest work.Dest) *Vector {
	id := token.Dest(dest).Route()
	slots, index := r.table.slots.Load(), uint(id)&routeIndexMask // Get, or one condition, would each cost several instructions
	if slots != nil && index < uint(len(*slots)) {
		if entry := (*slots)[index].Load(); entry != nil {
			if atomic.LoadUint32(&entry.id) == id {
				return &entry.vector
			}
		}
	}
	return nil
}
