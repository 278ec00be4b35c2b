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
	"log/slog"
	"maps"
	"math"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/launcher"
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

// Config says who the members are. [Join] needs Rank, and either Members or Size and Meeting. [JoinEnv] needs no field.
type Config struct {
	_ struct{}

	// Rank is this member's number. With Members it is a key of that map, where ranks
	// may start anywhere from 0 and have gaps. With Size it is between 0 and Size - 1.
	Rank int
	// Members has the "host:port" at which each member listens, this one included. On an address
	// without RDMA, such as a name of the management network, members meet over TCP and then talk over RDMA.
	Members map[int]string

	// Size is the number of members of a group that has no list of Members. Such members listen on ports
	// that the kernel picks, and tell each other those at Meeting, so any number of them can share a host.
	Size int
	// Meeting is the "host" or "host:port" of rank 0, which the others reach over TCP.
	// Without a port, rank 0 takes a free one between 20000 and 28999 that follows from Job.
	Meeting string
	// Job names the group at its Meeting. Members whose names differ never join each other, so
	// groups that may form on the same host at the same time each need a name of their own.
	Job string

	// Lanes is the number of queue pairs to each member, itself included: 1 by default,
	// at most 64, and the same for all. Package shmem spreads its traffic over them.
	Lanes int
	// Device is this member's device. With Members, the default is the device that has this member's address, or
	// else one that reaches the other members. Without Members, the default is the device nearest to this process's
	// CPUs among the fastest that reach the other members; members of one host take turns among equally near ones.
	Device *uverbs.Device
	// MeetOverTCP has the members meet over TCP even on addresses that have RDMA, and choose their devices
	// whatever their addresses. It is for management interfaces that can do RDMA too. Set it for all members.
	// A group without Members always meets over TCP.
	MeetOverTCP bool
	// Mode says how this member waits for its device.
	Mode Mode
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

// ErrNoLauncher is the error of JoinEnv in a process that no launcher has started. It also matches uverbs.ErrInvalid.
var ErrNoLauncher = launcher.ErrNoLauncher

// Join connects to every member, and waits for those that have not started yet. If ctx ends first,
// a *MemberError names a member that is missing. If a member fails meanwhile, Join returns at once.
func Join(ctx context.Context, config Config) (*Group, error) {
	if !config.namesMeeting() {
		return join(config, func(c mesh.Config) (*mesh.Mesh, error) { return mesh.Join(ctx, c) })
	}
	return joinJob(ctx, config, config.job())
}

// JoinEnv is [Join] for a process that a launcher has started. It reads the rank, the size, the meeting point and the
// job's name from the launcher's environment variables. The Size, Meeting and Job of config, if set, replace
// the launcher's, and its Rank is ignored. An error names a variable that is missing.
//
//	Launcher    Rank and size                 Meeting point             Job
//	torchrun    RANK, WORLD_SIZE              MASTER_ADDR               MASTER_PORT, TORCHELASTIC_RUN_ID
//	Open MPI    OMPI_COMM_WORLD_RANK, _SIZE   the host of mpirun        PMIX_NAMESPACE
//	MPICH       PMI_RANK, PMI_SIZE            asked through PMI_FD      asked through PMI_FD
//	Slurm       SLURM_PROCID,                 the first host of         SLURM_JOB_ID, SLURM_STEP_ID
//	            SLURM_STEP_NUM_TASKS          SLURM_STEP_NODELIST
//	Kubernetes  JOB_COMPLETION_INDEX,         the pod with index 0      HOSTNAME
//	            WORLD_SIZE
//
// If launchers are nested, as torchrun under srun, the first of this table counts. A script may also set RANK, WORLD_SIZE,
// MASTER_ADDR and MASTER_PORT itself. The members never use MASTER_PORT as a port, since torchrun's store listens there.
// Under Open MPI, MPICH and Kubernetes, MASTER_ADDR may name the host of rank 0 as the meeting point.
//
//   - Open MPI tells a process of no other host than mpirun's. If no rank runs there, and mpirun is not inside
//     a Slurm allocation, pass MASTER_ADDR with mpirun's flag -x.
//   - MPICH's mpiexec answers only one program for each rank. A second program of a script, or one that
//     also uses an MPI library, must set Meeting and Job.
//   - Kubernetes does not tell a pod the size of its Job, so set WORLD_SIZE in the pod's template. The pods need a headless
//     Service as their subdomain to find each other's names.
func JoinEnv(ctx context.Context, config Config) (*Group, error) {
	job, err := launcher.FromEnv(os.Getenv, config.job())
	if err != nil {
		return nil, joinError(err, "join a group")
	}
	config.Rank = job.Rank
	return joinJob(ctx, config, job)
}

func (c Config) namesMeeting() bool { return c.Size != 0 || c.Meeting != "" || c.Job != "" }

func (c Config) job() launcher.Job {
	return launcher.Job{Rank: c.Rank, Size: c.Size, Meeting: c.Meeting, ID: c.Job}
}

func joinJob(ctx context.Context, config Config, job launcher.Job) (*Group, error) {
	if len(config.Members) > 0 {
		return nil, joinError(fault.Invalid("Members does not go with JoinEnv, Size, Meeting or Job; leave out one or the other"), "join a group")
	}
	return join(config, func(c mesh.Config) (*mesh.Mesh, error) { return mesh.JoinJob(ctx, c, job) })
}

func join(config Config, connect func(mesh.Config) (*mesh.Mesh, error)) (*Group, error) {
	spin, known := spinOf[config.Mode]
	if !known {
		return nil, joinError(fault.Invalid("Mode %d is not Adaptive, Polling or Interrupt", config.Mode), "join a group")
	}
	m, err := connect(mesh.Config{
		Rank: config.Rank, Members: config.Members, Lanes: config.Lanes, Device: config.Device, Spin: spin, QP: config.QP, Logger: config.Logger,
		MeetOverTCP: config.MeetOverTCP,
	})
	if err != nil {
		return nil, joinError(err, "join a group as rank %d", config.Rank)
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
// It works only in a group that was formed from Config.Members.
func (g *Group) Add(ctx context.Context, rank int, addr string) error {
	return g.callError(g.mesh.Add(ctx, rank, addr), "add member %d", rank)
}

// Remove drops a member, whether it has failed, has left or is alive, and ends whatever
// includes it. It waits for no other call. Every member that stays calls it before the next Barrier.
func (g *Group) Remove(rank int) error {
	return g.callError(g.mesh.Remove(rank), "remove member %d", rank)
}

// Barrier returns once every member has called it. If ctx ends first, this member
// still counts as having arrived, and its next call goes on with the same barrier.
func (g *Group) Barrier(ctx context.Context) error {
	return g.callError(g.mesh.Barrier(ctx), "barrier")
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
