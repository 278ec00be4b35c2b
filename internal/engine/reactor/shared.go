package reactor

import (
	"runtime"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
)

// shared holds the reactors that connections without a Domain share, so that no such connection needs a goroutine or a CQ
// of its own.
var shared = struct {
	sync.Mutex
	reactors map[sharedKey]*sharedReactor
}{reactors: map[sharedKey]*sharedReactor{}}

type sharedKey struct {
	device *uverbs.Device
	spin   time.Duration
}

type sharedReactor struct {
	*Reactor
	users int
}

const maxSharedPollers = 32

// Borrow returns the process's shared reactor for a device and a value of Config.Spin, and the function that releases it.
func Borrow(device *uverbs.Device, spin time.Duration) (*Reactor, func() error, error) {
	shared.Lock()
	defer shared.Unlock()
	key := sharedKey{device, max(spin, -1)}
	s := shared.reactors[key]
	if s == nil || s.isBroken() {
		r, err := New(device, Config{Spin: spin, Pollers: min(max(runtime.GOMAXPROCS(0)/2, 1), maxSharedPollers)})
		if err != nil {
			return nil, nil, err
		}
		s = &sharedReactor{Reactor: r}
		shared.reactors[key] = s
	}
	s.users++
	return s.Reactor, sync.OnceValue(func() error {
		if !s.leave(key) {
			return nil
		}
		return s.Close()
	}), nil
}

// leave removes one user, and reports whether it was the last.
func (s *sharedReactor) leave(key sharedKey) bool {
	shared.Lock()
	defer shared.Unlock()
	s.users--
	if s.users == 0 && shared.reactors[key] == s {
		delete(shared.reactors, key)
	}
	return s.users == 0
}

func (r *Reactor) isBroken() bool {
	for _, p := range r.pollers {
		if p.broken.Load() != nil {
			return true
		}
	}
	return false
}
