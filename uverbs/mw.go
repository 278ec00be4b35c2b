package uverbs

import (
	"errors"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// An MW is a memory window, of the kind that the verbs call type 2. Once it is bound, it gives the peer of one
// queue pair access to part of a region, under a key of its own.
//
// This side revokes the key by posting [work.OpInvalidate], and the peer by posting [work.OpSendInvalidate]. The
// window can then be bound again. It is also unbound when its region is closed, and when its queue pair is closed
// or reset.
//
// Revoke each binding only once. On Soft-RoCE, invalidating a window that is not bound follows a null pointer in
// the kernel.
type MW struct {
	node node
	pd   *PD

	// The PD's windowSet guards the rest.
	number uint32 // of its provider.Window
	handle uint32
	tag    uint8 // low byte of the last key that Bind handed out
}

// windowSet holds a domain's open windows. Its lock guards all of it.
type windowSet struct {
	provider.Windows
	open map[uint32]*MW // by number
	free []uint32       // numbers
	// binders has the queue pairs that were made with QPConfig.Windows, by their handles.
	binders map[uint64]*QP
}

// locked runs change under the lock.
func (s *windowSet) locked(change func() error) error {
	s.Lock.Lock()
	defer s.Lock.Unlock()
	if s.open == nil {
		s.open, s.binders = map[uint32]*MW{}, map[uint64]*QP{}
	}
	return change()
}

func (s *windowSet) add(w *MW) {
	if len(s.free) == 0 {
		s.free, s.All = append(s.free, uint32(len(s.All))), append(s.All, provider.Window{})
	}
	last := len(s.free) - 1
	w.number, s.free = s.free[last], s.free[:last]
	s.open[w.number] = w
}

func (s *windowSet) remove(w *MW) {
	delete(s.open, w.number)
	s.free = append(s.free, w.number)
}

var errNoWindows = fault.Unsupported("the device has no memory windows (see Features.Windows)")

// NewMW creates a memory window that is not yet bound. It needs Features.Windows.
func (p *PD) NewMW() (*MW, error) {
	w := &MW{pd: p}
	w.node = node{kind: kindMW, name: p.Device().node.name + " MW", release: func() error {
		return p.windows.locked(func() error {
			defer p.windows.remove(w)
			return w.deallocate()
		})
	}}
	err := p.node.create("create MW", &w.node, nil, func() error {
		if !p.Device().features.Windows {
			return errNoWindows
		}
		return p.windows.locked(func() error {
			p.windows.add(w)
			err := w.allocate()
			if err != nil {
				p.windows.remove(w)
			}
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return w, nil
}

func (w *MW) state() *provider.Window { return &w.pd.windows.All[w.number] }

// allocate makes the kernel's window, at first and again after a forced unbind.
func (w *MW) allocate() error {
	if w.state().Allocated {
		return nil
	}
	resp, err := w.pd.Device().kernel.AllocMW(w.pd.id.Handle)
	if err != nil {
		return err
	}
	*w.state(), w.handle, w.tag = provider.Window{Allocated: true, Key: resp.RKey}, resp.MWHandle, uint8(resp.RKey)
	return nil
}

func (w *MW) deallocate() error {
	if !w.state().Allocated {
		return nil
	}
	*w.state() = provider.Window{}
	return w.pd.Device().kernel.DeallocMW(w.handle)
}

// Bind returns a request that binds the window to the range [from, to) of region, with the given remote rights. The
// region must have the right [BindWindows].
//
// Post the request on a queue pair that was made with QPConfig.Windows. Then send the request's Remote, which has a
// new key, to the peer of that queue pair.
func (w *MW) Bind(region *MR, from, to int, access Access) (request work.Send, err error) {
	err = w.node.do("bind", func() error {
		if region == nil || region.pd != w.pd {
			return fault.Invalid("the region is not in the window's PD")
		}
		return region.node.do("hold a window", func() error {
			r := region.current.Load()
			remote := region.Remote().Slice(from, to)
			switch {
			case remote.Len == 0:
				return fault.Invalid("bytes %d to %d are none, or lie outside its %d", from, to, r.length)
			case access&^(RemoteRead|RemoteWrite|RemoteAtomic) != 0:
				return fault.Invalid("a window can grant only RemoteRead, RemoteWrite and RemoteAtomic, not %v", access)
			case r.access&BindWindows == 0, access&^RemoteRead != 0 && r.access&LocalWrite == 0:
				return fault.Invalid("its access is %v; register it with BindWindows, and with LocalWrite if peers are to change it", r.access)
			}
			return w.pd.windows.locked(func() error {
				if err := w.allocate(); err != nil {
					return err
				}
				w.tag++
				remote.Key = w.state().Key>>provider.WindowTagBits<<provider.WindowTagBits | uint32(w.tag)
				request = work.Send{Op: work.OpBind, Remote: remote, Binding: work.Binding(token.NewBinding(w.number, r.lkey, uint8(access)))}
				return nil
			})
		})
	})
	return request, err
}

// Close revokes the window's key and destroys it.
func (w *MW) Close() error { return w.node.close() }

// listAsBinder adds the queue pair to those that the PD's windows can find by their handles, or removes it.
func (q *QP) listAsBinder(listed bool) {
	if set := &q.pd.windows; q.config.Windows {
		_ = set.locked(func() error { // it cannot fail
			delete(set.binders, q.handle)
			if listed {
				set.binders[q.handle] = q
			}
			return nil
		})
	}
}

// unbind destroys the kernel's side of the bound windows that match. A bound window keeps the kernel from
// destroying its region and its queue pair, and destroying the window is the only sure way to unbind it.
func (p *PD) unbind(matches func(*MW) bool) error {
	return p.windows.locked(func() error {
		var errs []error
		for _, w := range p.windows.open {
			if w.state().QP != 0 && matches(w) {
				errs = append(errs, w.deallocate())
			}
		}
		return errors.Join(errs...)
	})
}

func (p *PD) unbindRegion(r *registration) error {
	if r.access&BindWindows == 0 {
		return nil
	}
	return p.unbind(func(w *MW) bool { return w.state().RegionKey == r.lkey })
}

func (q *QP) unbindWindows() error {
	if !q.config.Windows {
		return nil
	}
	return q.pd.unbind(func(w *MW) bool { return w.state().QP == q.handle || w.state().FormerQP == q.handle && w.qpFailed() })
}

// qpFailed reports whether the queue pair of the window's last bind has failed, so that the window may still have
// its earlier binding. That queue pair still exists, because one that closes first takes the windowSet's lock to
// unbind its windows.
func (w *MW) qpFailed() bool {
	state, err := w.pd.windows.binders[w.state().QP].deviceState()
	return err == nil && state == StateError
}
