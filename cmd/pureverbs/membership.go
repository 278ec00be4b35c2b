package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/internal/launcher"
)

const membershipHelp = `Under srun, mpirun, mpiexec, torchrun or a Kubernetes indexed Job, the members need no flags to find each other.
` + "`go doc github.com/pureverbs/pureverbs/group JoinEnv`" + ` lists the variables that are read. Without a launcher,
give each member its --rank, and either --members, or --world-size and --meet.

The members FILE has one address a line, as HOST, HOST:PORT or [fd00::1]:PORT, and the first has rank 0. The port is
7475 by default. On an address without RDMA, members meet at that TCP port. Comments start with #.
The host files of other programs work too. Each host is then one member, however often it is named.
  Open MPI  The user and every KEY=VALUE are ignored, as in "me@node1 slots=4".
  MPICH     The number in "node1:4" is a port, unless --slots is given.
  Slurm     A list such as node[01-04,7] is expanded.
  Ansible   An INI inventory gives the hosts of all its groups. Ranges such as node[01:04] are expanded, ansible_host
            is the address, and a port is that of SSH and is ignored. YAML is refused.`

// A membership is the flags that tell a command which member of which job it is.
type membership struct {
	cmd   *cobra.Command
	path  string
	file  membersFile
	given launcher.Job
}

func addMembershipFlags(cmd *cobra.Command) *membership {
	m, flags := &membership{cmd: cmd}, cmd.Flags()
	flags.StringVar(&m.path, "members", "", "read the members' addresses from `FILE`")
	flags.BoolVar(&m.file.slots, "slots", false, "read the N of HOST:N in FILE as MPICH's number of slots, and not as a port")
	flags.IntVar(&m.given.Rank, "rank", 0, "be member `N`, counted from 0 (default: the launcher's)")
	addNumberFlag(cmd, "world-size", "", 1, launcher.MaxSize, "expect `N` members, without --members (default: the launcher's)", func(n int) { m.given.Size = n })
	flags.StringVar(&m.given.Meeting, "meet", "", "meet on the `HOST` or HOST:PORT of rank 0, without --members (default: the launcher's)")
	flags.StringVar(&m.given.ID, "job", "", "admit only members that give this `NAME`, without --members (default: the launcher's)")
	return m
}

func (m *membership) hasRank() bool { return m.cmd.Flags().Changed("rank") }

func (m *membership) hasJobFlags() bool {
	return m.given.Size != 0 || m.given.Meeting != "" || m.given.ID != ""
}

// validate checks that the flags go together.
func (m *membership) validate() error {
	switch {
	case m.path != "" && m.hasJobFlags():
		return usageErrorf("--members says who the members are, so it does not go with --world-size, --meet or --job")
	case m.path != "" || !m.hasRank():
		return nil
	case m.given.Size == 0 && m.given.Meeting == "":
		return usageErrorf("missing --members, or --world-size and --meet")
	case m.given.Size == 0:
		return usageErrorf("missing --world-size")
	case m.given.Meeting == "" && m.given.Size > 1:
		return usageErrorf("missing --meet")
	}
	if err := m.given.Check(); err != nil {
		return usageError{err}
	}
	return nil
}

// resolve returns this process's place in its job, and with --members the addresses by rank.
// Its error is launcher.ErrNoLauncher if there are neither flags nor a launcher.
func (m *membership) resolve() (job launcher.Job, members map[int]string, err error) {
	job = m.given
	if m.path != "" {
		members, err = m.readMembers()
		if err != nil {
			return job, nil, err
		}
		job.Size, job.Meeting, job.ID = len(members), members[0], fmt.Sprintf("members %x", sha256.Sum256(fmt.Append(nil, members)))
	}
	if m.hasRank() {
		if m.path != "" && members[job.Rank] == "" {
			return job, nil, usageErrorf("--rank is %d, but %s has the ranks 0 to %d", job.Rank, m.path, len(members)-1)
		}
		return job, members, nil
	}
	job, err = launcher.FromEnv(os.Getenv, job)
	if errors.Is(err, launcher.ErrNoLauncher) && (m.path != "" || m.hasJobFlags()) {
		err = usageErrorf("missing --rank")
	}
	return job, members, err
}

func (m *membership) readMembers() (map[int]string, error) {
	members, err := m.file.read(m.path)
	if m.file.doubt != "" {
		fmt.Fprintf(m.cmd.ErrOrStderr(), "members file %s: %s\n", printable(m.path), printable(m.file.doubt))
	}
	return members, err
}
