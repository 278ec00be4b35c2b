package group

import (
	"context"
	"log/slog"
	"math"
	"os"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/launcher"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Mode is how a member waits for its device.
type Mode uint8

// The modes.
const (
	Adaptive  Mode = iota // poll while there is traffic, and sleep after 50 µs without
	Polling               // never sleep, which keeps up to two CPUs busy
	Interrupt             // never spin: sleep until the device signals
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

	// Lanes is the number of queue pairs to each member, this one included: 1 by default, and at most 64.
	// All members must give the same number. Package shmem spreads its traffic over the lanes. A lane takes about
	// 33 KiB of memory on an in-process device, and one page of locked memory. Its send queue
	// holds 63 requests, or 15 in a group of more than 16 members.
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
	// Logger, if set, gets failed handshakes and connections at level Warn, and those that succeed at level Debug.
	Logger *slog.Logger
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
//	Open MPI    OMPI_COMM_WORLD_RANK, _SIZE   mpirun's host or the next PMIX_NAMESPACE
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
//   - Open MPI 5 names no other host than mpirun's. If a job on several hosts has no rank there, and does
//     not run in a Slurm allocation, pass MASTER_ADDR with mpirun's flag -x.
//   - MPICH's mpiexec answers only one program for each rank. A second program of a script, or one that
//     also uses an MPI library, must set Meeting and Job.
//   - Kubernetes does not tell a pod the size of its Job, so set WORLD_SIZE in the pod's template. The pods need a headless
//     Service as their subdomain to find each other's names. With hostNetwork, set MASTER_ADDR instead, and give
//     Jobs that may share that host each a MASTER_PORT of their own.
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
