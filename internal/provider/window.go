package provider

import (
	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// WindowTagBits is the part of a window's key that changes with each bind.
const WindowTagBits = 8

// Windows holds the memory windows of one protection domain under the numbers that
// a work.Binding carries. Its lock guards them. The zero value is empty.
type Windows struct {
	Lock spin.Lock
	All  []Window
}

// A Window is what posting a bind needs to know of one, and what it leaves for uverbs.
type Window struct {
	// QP is the QPSpec.UserHandle of the last bind's queue pair, or 0. FormerQP
	// is the one before, which still holds the window if that bind failed.
	QP, FormerQP uint64
	Key          uint32 // as of the last bind that was posted
	RegionKey    uint32
	Allocated    bool // whether the kernel's window exists
}

// Find returns the window that a bind is for, or nil if that is not here. The lock is held.
func (s *Windows) Find(r *work.Send) *Window {
	if number := uint(token.Binding(r.Binding).Window()); number < uint(len(s.All)) {
		if w := &s.All[number]; w.Allocated && (w.Key^r.Remote.Key)>>WindowTagBits == 0 {
			return w
		}
	}
	return nil
}

// Bind records a bind, which must then be posted. The lock is held.
func (w *Window) Bind(qp uint64, r *work.Send) {
	if w.QP != qp {
		w.QP, w.FormerQP = qp, w.QP
	}
	w.Key, w.RegionKey = r.Remote.Key, token.Binding(r.Binding).RegionKey()
}

func (s *Windows) has(r *work.Send) bool {
	s.Lock.Lock()
	defer s.Lock.Unlock()
	return s.Find(r) != nil
}
