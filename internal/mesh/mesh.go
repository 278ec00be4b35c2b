// Package mesh connects every member of a group to every other, and carries their control messages
// and collective calls. Packages group and shmem are built on it. docs/wire.md has the protocol.
//
// A lane is a connection of the engine, and so one queue pair. Each pair of members has the same number of lanes.
// Lane 0 also carries the control messages, so the layers above use lanes only for reads, writes and atomics, and
// never close one or give it a Handler. If a lane fails, the member at its other end counts as failed.
//
// A control message is either mail, which waits until a call takes it, or a notice, which goes to a subscriber at once.
// Each belongs to a [Channel], which keeps one conversation apart from the others. A [Team] is a set of members with a channel.
// A member's incarnation is a random number that tells its process from an earlier or later one of the same rank.
package mesh

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Mesh is one member's connections. While it is open, a goroutine polls lane 0, so control messages arrive without a call.
type Mesh struct {
	rank     int
	domain   *session.Domain
	set      *reactor.Set // polls lane 0 and the links
	giveBack func() error // releases the device
	lanes    int
	ofJob    bool // whether JoinJob has formed it
	conn     session.Config
	listener *session.Listener
	workers  sync.WaitGroup
	closing  func() error
	counters counters

	// mu guards the fields below. The engine's handlers take it, and it is never held during a callback.
	mu          sync.Mutex
	self        *peer
	peers       map[int]*peer // the members, self included, and those being added
	roster      uint64        // a digest of the ranks while Join runs, and then 0
	failed      []*peer       // the members that have failed, in order
	done        chan struct{}
	closed      bool
	listenErr   error // why the listener has stopped
	stranger    error // what was wrong with the last greeting that could not be read
	changed     reactor.Cond
	collectives []*collective    // the collective calls under way
	everyone    *Team            // for Barrier; nil after a change in the members
	ownChannels map[Channel]bool // the open channels that this member has picked
	lastChannel Channel
	removals    uint64 // how many members have been removed
	subscribers map[Channel]func(rank int, payload []byte)
	pairing     map[pairing]bool
	watchers    map[*func()]struct{}
	news        bool // whether the watchers must be called
	newsArrived reactor.Cond
}

var (
	background = context.Background()
	errClosed  = fault.Explain(uverbs.ErrClosed, "the group is closed")
)

// unwrap is a func(*group.Group) *Mesh. This package cannot name that type, because package group imports it.
var unwrap any

// SetOf registers the function behind Of. Package group calls it once, when it is initialized.
func SetOf[Group any](of func(*Group) *Mesh) { unwrap = of }

// Of returns the mesh of a *group.Group, and panics for any other type.
func Of[Group any](g *Group) *Mesh { return unwrap.(func(*Group) *Mesh)(g) }

// Rank returns this member's rank.
func (m *Mesh) Rank() int { return m.rank }

// Lanes returns the number of lanes to each member.
func (m *Mesh) Lanes() int { return m.lanes }

// Domain returns the domain of all the lanes.
func (m *Mesh) Domain() *session.Domain { return m.domain }

// Set returns the poller that serves the control messages and the connections of Pair.
func (m *Mesh) Set() *reactor.Set { return m.set }

// Members returns the ranks in ascending order.
func (m *Mesh) Members() []int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.members()
}

func (m *Mesh) members() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.peers)), func(rank int) bool { return !m.peers[rank].admitted })
}

// Done returns a channel that is closed once Err is not nil.
func (m *Mesh) Done() <-chan struct{} {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.done
}

// Err returns the error of the first member that has failed. If none has, it returns ErrClosed after Close, and otherwise nil.
func (m *Mesh) Err() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.err()
}

func (m *Mesh) err() error {
	if len(m.failed) > 0 {
		return m.failed[0].err
	}
	if m.closed {
		return errClosed
	}
	return nil
}

// announce updates the Done channel and wakes all waiters, after a member has failed, left or been removed. mu is held.
func (m *Mesh) announce() {
	select {
	case <-m.done:
		if m.err() == nil {
			m.done = make(chan struct{})
		}
	default:
		if m.err() != nil {
			close(m.done)
		}
	}
	m.news = true
	m.newsArrived.Signal()
	m.changed.Broadcast()
}

// Watch registers a function that is called after a member has failed, left or been removed, and when the mesh closes.
// The function runs in a goroutine of the mesh and must not block. It may be called once more after stop.
func (m *Mesh) Watch(changed func()) (stop func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.watchers[&changed] = struct{}{}
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.watchers, &changed)
	}
}

// serveWatchers calls the watchers after each change. Its wait also polls lane 0 while no other goroutine does.
func (m *Mesh) serveWatchers() {
	for last := false; !last; {
		m.mu.Lock()
		for !m.news {
			_ = m.newsArrived.Wait(background, m.set, &m.mu) // the context never ends
		}
		m.news, last = false, m.closed
		watchers := slices.Collect(maps.Keys(m.watchers))
		m.mu.Unlock()
		for _, changed := range watchers {
			(*changed)()
		}
	}
}

// Remove drops a member. To that member, it looks as if this one had left.
func (m *Mesh) Remove(rank int) error {
	m.mu.Lock()
	p, err := m.member(rank)
	if err == nil && p == m.self {
		err = fault.Invalid("that is this member's own rank; call Close to leave")
	}
	if err != nil {
		m.mu.Unlock()
		return err
	}
	m.forget(p)
	m.mu.Unlock()
	m.disconnect(p)
	return nil
}

// forget removes a peer from the mesh, and abandons the collective calls that include it. mu is held.
func (m *Mesh) forget(p *peer) {
	delete(m.peers, p.rank)
	m.everyone = nil
	m.failed = slices.DeleteFunc(m.failed, func(q *peer) bool { return q == p })
	if p.err == nil {
		p.err = &MemberError{Rank: p.rank, Err: fault.Explain(ErrLeft, "it was removed from the group")}
	}
	if p.admitted {
		m.removals++
	}
	for _, c := range slices.Clone(m.collectives) {
		if slices.Contains(c.team.peers, p) {
			c.abandon()
		}
	}
	m.announce()
}

// member returns the peer of a rank. mu is held.
func (m *Mesh) member(rank int) (*peer, error) {
	if m.closed {
		return nil, errClosed
	}
	if p := m.peers[rank]; p != nil && p.admitted {
		return p, nil
	}
	return nil, fault.Invalid("rank %d is not a member of the group", rank)
}

// Close leaves the group, and closes the domain.
func (m *Mesh) Close() error { return m.closing() }

func (m *Mesh) close() error {
	m.mu.Lock()
	m.closed = true
	m.announce()
	for _, p := range m.peers {
		m.workers.Go(func() { m.disconnect(p) })
	}
	m.mu.Unlock()
	var err error
	if m.listener != nil {
		err = m.listener.Close()
	}
	m.workers.Wait()
	defer allMeshes.Leave(m)
	return errors.Join(m.losses(), err, m.domain.Close(), m.giveBack())
}

func (m *Mesh) losses() (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, rank := range slices.Sorted(maps.Keys(m.peers)) {
		err = errors.Join(err, m.peers[rank].loss())
	}
	return err
}
