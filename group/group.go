// Package group connects many nodes to each other. A [Group] has a barrier and an
// exchange of memory regions, and reports a member that fails to all the others.
//
// A [Link] carries requests between two members, and a [MessageType] says which
// handlers hear of their completions. A [Task] posts requests as earlier ones
// complete. A [Multicast] sends large messages from one member to many.
//
// Every method is safe for concurrent use, and may be called from a handler.
package group

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
)

func init() { mesh.SetOf(func(g *Group) *mesh.Mesh { return g.mesh }) }

// A Mode is how a member waits for its device.
type Mode uint8

// The modes.
const (
	Adaptive  Mode = iota // poll while there is traffic, and sleep after 50 µs without
	Polling               // never sleep, which keeps up to two CPUs busy
	Interrupt             // never poll ahead: sleep until the device signals
)

var spinOf = map[Mode]time.Duration{Adaptive: 0, Polling: math.MaxInt64, Interrupt: -1}

// Config says who the members are. Rank and Members are required.
type Config struct {
	_ struct{}

	// Rank is this member's key in Members. Ranks start anywhere from 0, and may have gaps.
	Rank int
	// Members has the "host:port" at which each member listens, this one included. On an address
	// without RDMA, such as a name of the management network, members meet over TCP and then talk over RDMA.
	Members map[int]string
	// Lanes is the number of queue pairs to each member, itself included: 1 by default,
	// at most 64, and the same for all. Package shmem spreads its traffic over them.
	Lanes int
	// Device is by default the one that has this member's address. If none has, the members choose devices that reach each other.
	Device *uverbs.Device
	// MeetOverTCP has the members meet over TCP even on addresses that have RDMA, and choose their devices
	// whatever their addresses. It is for management interfaces that can do RDMA too. Set it for all members.
	MeetOverTCP bool
	Mode        Mode
	// QP sets the traffic class, MTU, timers and retries of all the group's queue pairs, as in package qp's Config.
	QP uverbs.ConnectConfig
	// Logger, if set, is told of failed handshakes and connections at level Warn, and of the others at Debug.
	Logger *slog.Logger
}

// A Group is one member's view of a group.
type Group struct {
	mesh    *mesh.Mesh
	closing func() error
	workers sync.WaitGroup

	// mu also guards the links and tasks. The engine's completers take it.
	mu     sync.Mutex
	closed bool
	parts  map[part]struct{}
	dispatcher
}

// A part is a link or a multicast.
type part interface {
	// membersChanged must not block.
	membersChanged()
	Close() error
}

// Join connects to every member, and waits for those that have not started yet. If ctx ends
// first, a *MemberError names one that is missing. A member that fails meanwhile ends it at once.
func Join(ctx context.Context, config Config) (*Group, error) {
	spin, known := spinOf[config.Mode]
	if !known {
		return nil, fault.Invalid("join a group: Mode %d is not Adaptive, Polling or Interrupt", config.Mode)
	}
	m, err := mesh.Join(ctx, mesh.Config{
		Rank: config.Rank, Members: config.Members, Lanes: config.Lanes, Device: config.Device, Spin: spin, QP: config.QP, Logger: config.Logger,
		MeetOverTCP: config.MeetOverTCP,
	})
	if err != nil {
		return nil, fmt.Errorf("join a group as rank %d: %w", config.Rank, err)
	}
	g := &Group{mesh: m, parts: map[part]struct{}{}}
	g.closing = sync.OnceValue(g.close)
	m.Watch(func() {
		for _, p := range g.openParts() {
			p.membersChanged()
		}
	})
	return g, nil
}

func (g *Group) adopt(p part) error {
	g.mu.Lock()
	if g.closed {
		g.mu.Unlock()
		return errClosed
	}
	g.parts[p] = struct{}{}
	g.mu.Unlock()
	p.membersChanged() // in case they have, since it last looked
	return nil
}

func (g *Group) disown(p part) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.parts, p)
}

func (g *Group) openParts() []part {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Keys(g.parts))
}

// Rank returns this member's rank.
func (g *Group) Rank() int { return g.mesh.Rank() }

// Members returns the ranks in ascending order. One that has failed or left stays until Remove.
func (g *Group) Members() []int { return g.mesh.Members() }

// Lanes returns the number of lanes to each member.
func (g *Group) Lanes() int { return g.mesh.Lanes() }

// PD returns the protection domain, in which to register memory. It closes with the group.
func (g *Group) PD() *uverbs.PD { return g.mesh.Domain().PD() }

// Done returns a channel that is closed when a member has failed, or the group is
// closed. Once every failed member is removed, it returns a new one.
func (g *Group) Done() <-chan struct{} { return g.mesh.Done() }

// Err returns the *MemberError of the first member that has failed and is not yet
// removed. Without one it returns nil, or after Close a uverbs.ErrClosed.
func (g *Group) Err() error { return g.mesh.Err() }

// Add connects to a new member. Every member calls it, while the new one calls Join with the whole list.
func (g *Group) Add(ctx context.Context, rank int, addr string) error {
	return wrap(g.mesh.Add(ctx, rank, addr), "add member %d", rank)
}

// Remove drops a member, whether it has failed, has left or is alive, and ends whatever
// includes it. It waits for no other call. Every member that stays calls it before the next Barrier.
func (g *Group) Remove(rank int) error { return wrap(g.mesh.Remove(rank), "remove member %d", rank) }

// Barrier returns once every member has called it. If ctx ends first, this member
// still counts as having arrived, and its next call goes on with the same barrier.
func (g *Group) Barrier(ctx context.Context) error {
	return wrap(g.mesh.Barrier(ctx), "barrier")
}

// Close leaves the group, and closes its links, its multicasts, and its PD with all that is
// registered there. The others do not take that for a failure, and finish the calls that this
// member has finished. It does not wait for handlers, which still hear of the requests that it ends.
//
// It returns the errors of the links that it closes, and a *MemberError for each member that
// has not acknowledged this one's part in a collective call that returned nil.
func (g *Group) Close() error { return g.closing() }

func (g *Group) close() error {
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
	err := atOnce(g.openParts(), part.Close)
	g.stopDispatcher()
	err = errors.Join(err, g.mesh.Close())
	g.workers.Wait()
	return err
}

// atOnce calls run for all items concurrently, so that their waits for the network overlap.
func atOnce[T any](items []T, run func(T) error) error {
	var calls sync.WaitGroup
	errs := make([]error, len(items))
	for i, item := range items {
		calls.Go(func() { errs[i] = run(item) })
	}
	calls.Wait()
	return errors.Join(errs...)
}
