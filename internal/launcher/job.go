// Package launcher finds a process's place in a parallel job, and lets the job's processes meet over TCP.
//
// A launcher is a program that starts such a job: Slurm's srun, the mpirun of Open MPI or MPICH, torchrun,
// or Kubernetes with an indexed Job. It numbers the processes from 0, and a process's number is its rank.
// [FromEnv] reads the launcher's environment variables into a [Job].
//
// At a [Meeting], the ranks exchange small records, such as the ports on which they listen. One rank, the
// hub, accepts a TCP connection from each of the others and relays the records. docs/wire.md has the protocol.
package launcher

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// MaxSize is the most ranks that a job may have.
const MaxSize = 1 << 18

// A Job is one process's place in a parallel job.
type Job struct {
	Rank, Size int
	// Meeting is the hub's "host" or "host:port". Without a port, the hub takes the first
	// free one of a few that follow from ID. A job of one rank needs no Meeting.
	Meeting string
	// ID tells this job from others that meet on the same host.
	ID string
	// Launcher names the launcher whose variables were read, if any.
	Launcher string

	// The other fields come from FromEnv.
	role       role
	otherHosts []string // where the hub may be, besides Meeting
	advice     string   // what to do if the hub cannot be found
	// locate fills in Meeting and ID where that takes a conversation with the launcher.
	locate func(context.Context, *Job) error
}

// A role says whether a rank is the hub.
type role uint8

const (
	hubIfRankZero role = iota
	hubRole
	spokeRole
)

func hubIf(isHub bool) role {
	if isHub {
		return hubRole
	}
	return spokeRole
}

func (j Job) isHub() bool { return j.role == hubRole || j.role == hubIfRankZero && j.Rank == 0 }

// Check returns an error if a field is out of range or missing.
func (j Job) Check() error {
	switch {
	case j.Size < 1 || j.Size > MaxSize:
		return fault.OutOfRange("Size", j.Size, MaxSize, "the job has %d ranks, but must have between 1 and %d", j.Size, MaxSize)
	case j.Rank < 0 || j.Rank >= j.Size:
		return fault.OutOfRange("Rank", j.Rank, j.Size-1, "the rank is %d, but a job of %d has the ranks 0 to %d", j.Rank, j.Size, j.Size-1)
	case j.Meeting == "" && (j.Size == 1 || j.locate != nil):
		return nil
	case j.Meeting == "":
		return fault.Invalid("a job of %d ranks needs a meeting point, which is the host of rank 0", j.Size)
	}
	_, _, err := splitMeeting(j.Meeting)
	return err
}

// maxHost leaves room for the longest name that DNS allows.
const maxHost = 255

// splitMeeting parses "host" or "host:port". The port is 0 if there is none.
func splitMeeting(meeting string) (host string, port uint16, err error) {
	text := strings.TrimSpace(meeting)
	host, digits, err := net.SplitHostPort(text)
	valid := true
	if err == nil {
		number, err := strconv.ParseUint(digits, 10, 16)
		port, valid = uint16(number), err == nil && number != 0
	} else {
		host = strings.TrimSuffix(strings.TrimPrefix(text, "["), "]")
	}
	ip, err := netip.ParseAddr(host)
	if !valid || ip.IsUnspecified() || err != nil && !isHostName(host) {
		return "", 0, fault.Invalid("the meeting point %.100q is not a host with an optional port, such as node1, node1:7000 or [fd00::1]:7000", meeting)
	}
	return host, port, nil
}

func isHostName(name string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
	return name != "" && len(name) <= maxHost && strings.Trim(name, allowed) == ""
}

// A token identifies a meeting on the wire.
type token [16]byte

func (j Job) token(purpose string) token {
	sum := sha256.Sum256([]byte(purpose + "\x00" + j.ID))
	return token(sum[:len(token{})])
}

// The derived ports lie below torchrun's 29400 and 29500, Kubernetes's node ports, and Linux's ephemeral ports.
const (
	firstDerivedPort = 20000
	derivedPortRange = 9000
	derivedPorts     = 8
)

// ports returns the ports that the hub tries, in order.
func (t token) ports(given uint16) []uint16 {
	if given != 0 {
		return []uint16{given}
	}
	ports := make([]uint16, derivedPorts)
	for i := range ports {
		ports[i] = firstDerivedPort + binary.BigEndian.Uint16(t[2*i:])%derivedPortRange
	}
	return ports
}

func hostPort(host string, port uint16) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}
