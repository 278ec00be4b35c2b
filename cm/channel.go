package cm

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A channel is an open descriptor of the connection manager, with the goroutine that reads its events. All Conns
// and Listeners of a system share one.
type channel struct {
	system kernel.System
	file   kernel.CMFile

	// Guarded by registry. Users go by a uid of ours, because the kernel reuses its numbers.
	users   map[uint64]user
	lastUID uint64

	devices sync.Map // of kernel.DeviceKey to kernel.Device
}

// A user is a Conn or a Listener. The channel's goroutine calls its methods, so they must never block.
type user interface {
	handle(*channel, *abi.UCMEventResp)
	abort(cause error)
}

// registry is taken after the lock of a user, never before.
var registry = struct {
	sync.Mutex
	channels map[kernel.System]*channel
}{channels: map[kernel.System]*channel{}}

// A seat is one of the kernel's identifiers (an rdma_cm_id), with the entry in its channel that routes the
// identifier's events to a user. That user's lock guards the seat.
type seat struct {
	channel *channel
	uid     uint64
	id      kernel.CMID
	vacated bool
}

// take joins the system's channel, opening it if need be, and creates an identifier.
func (s *seat) take(system kernel.System, u user) (err error) {
	if s.channel, s.uid, err = join(system, u); err != nil {
		return err
	}
	if s.id, err = kernel.NewCMID(s.channel.file, s.uid); err != nil {
		s.vacated = true
		return errors.Join(err, s.channel.leave(s.uid))
	}
	return nil
}

// vacate destroys the identifier, at which the kernel rejects or disconnects as fits.
func (s *seat) vacate() error {
	if s.vacated {
		return nil
	}
	s.vacated = true
	return errors.Join(s.id.Destroy(), s.channel.leave(s.uid))
}

// renew replaces the identifier, under a new uid, so that late events of the old one stand out.
func (s *seat) renew(u user) error {
	registry.Lock()
	uid := s.channel.add(u)
	registry.Unlock()
	id, err := kernel.NewCMID(s.channel.file, uid)
	if err != nil {
		return errors.Join(err, s.channel.leave(uid))
	}
	old := *s
	s.id, s.uid = id, uid
	return old.vacate()
}

func join(system kernel.System, u user) (*channel, uint64, error) {
	registry.Lock()
	defer registry.Unlock()
	ch := registry.channels[system]
	if ch == nil {
		file, err := system.OpenCM()
		if err != nil {
			return nil, 0, err
		}
		ch = &channel{system: system, file: file, users: map[uint64]user{}}
		registry.channels[system] = ch
		go ch.dispatch()
	}
	return ch, ch.add(u), nil
}

// add expects registry to be locked.
func (ch *channel) add(u user) uint64 {
	ch.lastUID++
	ch.users[ch.lastUID] = u
	return ch.lastUID
}

// retire keeps new users away. It expects registry to be locked.
func (ch *channel) retire() {
	if registry.channels[ch.system] == ch {
		delete(registry.channels, ch.system)
	}
}

func (ch *channel) leave(uid uint64) error {
	registry.Lock()
	defer registry.Unlock()
	delete(ch.users, uid)
	if len(ch.users) > 0 {
		return nil
	}
	ch.retire()
	return ch.file.Close()
}

func (ch *channel) dispatch() {
	var event abi.UCMEventResp
	for {
		if err := ch.file.Next(&event); err != nil {
			ch.abortAll(fmt.Errorf("read the connection manager's events: %w", err))
			return
		}
		registry.Lock()
		u := ch.users[event.UID]
		registry.Unlock()
		if u != nil {
			u.handle(ch, &event)
		} else if event.Event == abi.CMEventConnectRequest {
			ch.refuse(event.ID, reasonClosed)
		}
	}
}

// abortAll finds nobody if the channel was closed in good order.
func (ch *channel) abortAll(cause error) {
	registry.Lock()
	ch.retire()
	users := slices.Collect(maps.Values(ch.users))
	registry.Unlock()
	for _, u := range users {
		u.abort(cause)
	}
}

// refuse rejects a request that no Conn was made for.
func (ch *channel) refuse(number uint32, reason string) {
	id := kernel.CMID{File: ch.file, Number: number}
	explainRefusal(id, reason)
	_ = id.Destroy() // fails only if closing the channel has done it
}

const reasonClosed = "the listener has closed"

// explainRefusal rejects a request, which the kernel would do without a reason once its identifier is destroyed.
func explainRefusal(id kernel.CMID, reason string) {
	_ = id.Reject(handshake.AppendRejection(nil, reason, MaxRejectData)) // fails if it is answered already, or the peer has given up
}

// device lists the devices only once for each, because that opens every one of them.
func (ch *channel) device(key kernel.DeviceKey) (kernel.Device, error) {
	if known, ok := ch.devices.Load(key); ok {
		return known.(kernel.Device), nil
	}
	devices, err := ch.system.Devices()
	if err != nil {
		return kernel.Device{}, err
	}
	index := slices.IndexFunc(devices, key.Matches)
	if index < 0 {
		return kernel.Device{}, fault.Explain(uverbs.ErrDeviceLost,
			"the kernel chose the device with GUID %016x, which has been removed or is in another network namespace", key.GUID)
	}
	ch.devices.Store(key, devices[index])
	return devices[index], nil
}
