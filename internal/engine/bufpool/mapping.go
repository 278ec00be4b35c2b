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

// Locate is that of the pool, but quicker if the slice is in the same region as the last one.
func (a *Account) Locate(p []byte, direction Direction) (work.SGE, bool) {
	return a.recent.Locate(a.regions, kernel.Address(p), uint64(len(p)), bool(direction))
}

// Largest returns the size of the pool's largest ordinary buffer.
func (a *Account) Largest() int { return a.pool.largest }

// MayInline reports whether the CPU is sure to be able to read p. Memory that the program has registered may be a GPU's.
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

// A Mapping is how the device reaches a slice, or its start.
type Mapping struct {
	SGE    work.SGE
	Buffer *Buffer // nil if the slice is registered
}

// Map returns the mapping of all of p if that is registered, and otherwise of as much as fits an ordinary buffer, into which
// it copies a source. If wait is false and there is no buffer for now, it returns the zero Mapping. p must not be empty.
func (a *Account) Map(ctx context.Context, p []byte, direction Direction, wait bool) (m Mapping, err error) {
	if sge, registered := a.Locate(p, direction); registered {
		return Mapping{SGE: sge}, nil
	}
	return a.Bounce(ctx, p[:min(len(p), a.pool.largest)], direction, wait)
}

// Bounce is Map for all of a slice that is known not to be registered.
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
