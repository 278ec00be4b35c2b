package uverbs

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/region"
	"github.com/pureverbs/pureverbs/work"
)

// An MR is a memory region: memory that is registered, so that the device can access it. The memory stays pinned
// until Close, even if the program drops its references to the MR.
type MR struct {
	node    node
	pd      *PD
	current atomic.Pointer[registration]
	// changing serializes Reregister.
	changing sync.Mutex
}

// Bytes returns the region's memory, which stays valid after Close. It is nil for device memory and for a dma-buf.
func (m *MR) Bytes() []byte {
	if r := m.current.Load(); r.kind != region.Device {
		return r.memory
	}
	return nil
}

// Access returns the region's rights.
func (m *MR) Access() Access { return m.current.Load().access }

// Slice returns the range [from, to) of the region, for the Local field of a request. If the bounds lie outside the
// region, or span more than 2 GiB, it returns a range that every post refuses.
func (m *MR) Slice(from, to int) work.SGE {
	r := m.current.Load()
	if uint(from) > uint(to) || uint64(to) > r.length || uint(to-from) > provider.MaxMessage {
		return work.SGE{Len: provider.BadSliceLen}
	}
	return work.SGE{Addr: r.iova + uint64(from), Len: uint32(to - from), Key: r.lkey}
}

// Remote returns the address, length and key with which a peer can access the whole region.
func (m *MR) Remote() work.Remote {
	r := m.current.Load()
	return work.Remote{Addr: r.iova, Len: r.length, Key: r.rkey}
}

// Reregister gives the region other rights. Unless buf is nil, it also moves the region to that memory. No request
// may be using the region meanwhile.
//
// The region's keys may change, so call Slice and Remote again afterwards. Windows that were bound to it are
// unbound. If the new registration fails, the old one stays in force. For a moment, both may therefore count
// against the limit on locked memory.
func (m *MR) Reregister(buf []byte, access Access) error {
	return m.node.do("reregister", func() error {
		m.changing.Lock()
		defer m.changing.Unlock()
		old := m.current.Load()
		next, err := m.pd.registerAgain(old, buf, access)
		if err != nil {
			return err
		}
		m.pd.index(next)
		m.current.Store(next)
		if next.handle == old.handle {
			m.pd.unindex(old)
			return nil
		}
		return m.pd.deregister(old)
	})
}

// Close ends the device's access to the memory, and unbinds the region's windows.
// Requests that still name the region fail.
func (m *MR) Close() error { return m.node.close() }

func (p *PD) newMR(op string, register func() (*registration, error)) (*MR, error) {
	m := &MR{pd: p}
	m.node = node{kind: kindMR, name: p.Device().node.name + " MR", release: func() error { return p.deregister(m.current.Load()) }}
	err := p.node.create(op, &m.node, nil, func() error {
		r, err := register()
		if err == nil {
			p.index(r)
			m.current.Store(r)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// deregister unpins the memory only once the kernel has let go of it.
func (p *PD) deregister(r *registration) error {
	d := p.Device()
	p.unindex(r)
	windowErr := p.unbindRegion(r)
	err := d.kernel.DeregMR(r.handle)
	if err != nil && r.access&BindWindows != 0 {
		// A bind that was to move a window elsewhere may have failed, and not be polled yet.
		windowErr = errors.Join(windowErr, p.unbind((*MW).qpFailed))
		err = d.kernel.DeregMR(r.handle)
	}
	if err != nil {
		d.mu.Lock()
		d.stranded = append(d.stranded, r)
		d.mu.Unlock()
		return errors.Join(windowErr, err)
	}
	r.pin.Unpin()
	return windowErr
}
