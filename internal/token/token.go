// Package token defines the opaque values that package uverbs puts into work
// requests and the providers read back. They hold no pointers, so that a
// request written as a literal stays on its caller's stack.
package token

// Dest names the receiver of a request on an addressed transport.
type Dest struct {
	route, qpn uint32
	key        uint64 // a DC key, or a Q_Key in the upper half, where a big-endian WQE wants it
}

// NewDest returns the Dest for queue pair qpn at the end of a route.
func NewDest(route, qpn, qkey uint32) Dest { return Dest{route, qpn, uint64(qkey) << 32} }

// NewDCDest is NewDest for a DC target.
func NewDCDest(route, target uint32, key uint64) Dest { return Dest{route, target, key} }

// Fields returns the arguments of NewDest.
func (d Dest) Fields() (route, qpn, qkey uint32) { return d.route, d.qpn, uint32(d.key >> 32) }

// Key returns the last argument of NewDCDest.
func (d Dest) Key() uint64 { return d.key }

// Route returns the first argument of NewDest.
func (d Dest) Route() uint32 { return d.route }

// Binding names a memory window, and the region and rights that it is to be bound to.
type Binding struct {
	regionKey       uint32
	windowAndAccess uint32
}

const accessBits = 8

// NewBinding returns the Binding of the window with a number below 2²⁴ to the region with the given local key.
func NewBinding(window, regionKey uint32, access uint8) Binding {
	return Binding{regionKey, window<<accessBits | uint32(access)}
}

// Window returns the first argument of NewBinding.
func (b Binding) Window() uint32 { return b.windowAndAccess >> accessBits }

// RegionKey returns the second argument of NewBinding.
func (b Binding) RegionKey() uint32 { return b.regionKey }

// Access returns the last argument of NewBinding.
func (b Binding) Access() uint32 { return uint32(uint8(b.windowAndAccess)) }
