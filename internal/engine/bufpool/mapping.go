package bufpool

import (
	"context"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/region"
	"github.com/pureverbs/pureverbs/work"
)

// A Direction says what the device does with a slice.
type Direction bool

// The directions.
const (
	Source Direction = false // the device reads it
	Target Direction = true  // the device fills it
)

// Locate returns the SGE for b and true, if b lies in one region that allows the direction.
func (p *Pool) Locate(b []byte, direction Direction) (work.SGE, bool) {
	sge, kind := p.regions.Locate(kernel.Address(b), uint64(len(b)), bool(direction))
	return sge, kind != region.None
}

// Locate is like Pool.Locate, but is quicker if the slice lies in the same region as the previous one.
func (a *Account) Locate(p []byte, direction Direction) (work.SGE, bool) {
	return a.recent.Locate(a.regions, kernel.Address(p), uint64(len(p)), bool(direction))
}

// Largest returns the size of the pool's largest ordinary buffer.
func (a *Account) Largest() int { return a.pool.largest }

// MayInline reports whether the CPU can certainly read p, as it must to put p inline. It cannot be sure of that for memory
// which the program has registered, because that may be a GPU's.
func (a *Account) MayInline(p []byte) bool { return a.regions.AllAllocated() || a.isOwnOrPlain(p) }

//go:noinline
func (a *Account) isOwnOrPlain(p []byte) bool { return a.pool.kindAt(p) <= region.Allocated }

// kindAt returns the kind of the region at the start of p.
func (p *Pool) kindAt(b []byte) region.Kind {
	_, kind := p.regions.Locate(kernel.Address(b), uint64(min(len(b), 1)), false)
	return kind
}

var errDeviceMemory = fault.Invalid("the slice starts in device memory, which the library cannot copy; " +
	"it must lie within one region, and a target needs LocalWrite, and for a message DirectRecv")

// CheckCopyable returns an error if the CPU must not touch p.
func (a *Account) CheckCopyable(p []byte) error {
	if a.regions.AllAllocated() {
		return nil
	}
	return a.pool.checkKind(p)
}

func (p *Pool) checkKind(b []byte) error {
	if p.kindAt(b) == region.Device {
		return errDeviceMemory
	}
	return nil
}

// A Mapping tells the device where to find a slice, or the first part of the slice.
type Mapping struct {
	SGE    work.SGE
	Buffer *Buffer // nil if the slice is registered
}

// Map returns a mapping for p, which must not be empty. If p is registered, the mapping covers all of it. Otherwise the
// mapping is a buffer for as much of p as fits, and a Source is copied into that buffer. If wait is false and no buffer is
// free, Map returns the zero Mapping.
func (a *Account) Map(ctx context.Context, p []byte, direction Direction, wait bool) (m Mapping, err error) {
	if sge, registered := a.Locate(p, direction); registered {
		return Mapping{SGE: sge}, nil
	}
	return a.Bounce(ctx, p[:min(len(p), a.pool.largest)], direction, wait)
}

// Bounce is like Map for a slice that is known not to be registered, but the buffer always covers the whole slice.
func (a *Account) Bounce(ctx context.Context, p []byte, direction Direction, wait bool) (m Mapping, err error) {
	if err := a.CheckCopyable(p); err != nil {
		return m, err
	}
	if wait {
		m.Buffer, err = a.Get(ctx, len(p))
	} else {
		m.Buffer, err = a.TryGet(len(p))
	}
	if m.Buffer == nil {
		return m, err
	}
	if direction == Source {
		copy(m.Buffer.Bytes, p)
	}
	m.SGE = m.Buffer.SGE(len(p))
	return m, nil
}
