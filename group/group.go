// Package group connects many processes to each other over RDMA. The processes are the members of a [Group], and each
// has a number, its rank. [JoinEnv] forms a group under a launcher such as Slurm's srun or mpirun, and [Join] without one.
//
// A Group has a barrier and an exchange of memory regions, and reports a member that fails to all the others.
// A [Multicast] sends large messages from one member to many. A [Link] carries requests between two members,
// and a [MessageType] says which handlers get their completions. A [Task] posts requests as earlier ones complete.
//
// Choose this package when every process of a job must reach every other. Package shmem adds a shared heap and
// reductions to a Group. For clients and a server, use package qp or socket, and for bulk data over several devices, transfer.
//
// # Terms
//
// A queue pair is an RDMA connection, and a lane is one of the queue pairs that a group keeps to each member. A region
// is memory that is registered with the device, in the group's protection domain ([Group.PD]). To post a request is to hand
// it to the device, which later reports its outcome as a completion. A collective call is one that several members make
// together, in the same order.
//
// Every method is safe for concurrent use, and may be called from a handler.
package group

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
)

func init() { mesh.SetOf(func(g *Group) *mesh.Mesh { return g.mesh }) }

// A Group is one member's view of a group.
type Group struct {
	mesh    *mesh.Mesh
	closing func() error
	workers sync.WaitGroup

	// mu guards the fields below, and the state of all links and tasks. The engine's completers take it.
	mu     sync.Mutex
	closed bool
	parts  map[part]struct{}
	dispatcher
}

// A part is a link or a multicast, which the group closes and tells of changes in its members.
type part interface {
	// membersChanged is called after a member has failed, left or been removed. It must not block.
	membersChanged()
	Close() error
}

func (g *Group) adopt(p part) error {
	g.mu.Lock()
	if g.closed {
		g.mu.Unlock()
		return errClosed
	}
	g.parts[p] = struct{}{}
	g.mu.Unlock()
	p.membersChanged() // members may have changed before the part was listed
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

// Members returns the ranks in ascending order. A member that has failed or left stays in the list until Remove.
func (g *Group) Members() []int { return g.mesh.Members() }

// Lanes returns the number of lanes to each member.
func (g *Group) Lanes() int { return g.mesh.Lanes() }

// PD returns the protection domain, in which to register memory. It closes with the group.
func (g *Group) PD() *uverbs.PD { return g.mesh.Domain().PD() }

// Done returns a channel that is closed when a member has failed, or the group is closed.
// After every failed member has been removed, Done returns a new channel.
func (g *Group) Done() <-chan struct{} { return g.mesh.Done() }

// Err returns the *MemberError of the first member that has failed and has not been removed.
// If there is none, it returns nil, or after Close an error that matches uverbs.ErrClosed.
func (g *Group) Err() error { return g.mesh.Err() }

// Add connects to a new member. Every member calls Add, while the new member calls Join with the whole list.
// If ctx ends first, the group stays as it was. Add works only in a group that was formed from Config.Members.
func (g *Group) Add(ctx context.Context, rank int, addr string) error {
	return g.callError(g.mesh.Add(ctx, rank, addr), "add member %d", rank)
}

// Remove drops a member, whether it has failed, has left or is alive. The links, multicasts and collective calls that
// include the member end. Remove does not wait for the other members, but each that stays must call it before its next Barrier.
func (g *Group) Remove(rank int) error {
	return g.callError(g.mesh.Remove(rank), "remove member %d", rank)
}

// Barrier returns once every member has called it, which takes ⌈log₂ n⌉ rounds of messages among n members. If ctx
// ends first, this member still counts as having arrived, and its next call resumes the same barrier.
func (g *Group) Barrier(ctx context.Context) error {
	return g.callError(g.mesh.Barrier(ctx), "barrier")
}

// Close leaves the group. It closes the group's links and multicasts, and its PD with every region that is registered
// there. The other members do not take this for a failure, and can finish the collective calls that this member has finished.
// Close does not wait for handlers. Each request that it cancels still reaches its handler, with an error.
//
// Close returns the errors of the links that it closes. It also returns a *MemberError for each member that
// has not acknowledged this member's messages in a collective call that returned nil.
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
