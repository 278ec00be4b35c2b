package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/launcher"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A castJob is one member's part in replicating a file or a directory.
type castJob struct {
	config    group.Config
	launched  bool // whether the launcher's variables complete config
	algorithm group.Algorithm
	patience  time.Duration // for the others to start; none if 0
	path      string
	progress  io.Writer
}

const castHelp = `Replicate the file or directory PATH from the member of rank 0 to all the others, which relay it among themselves.
Run it once for each member, in any order. A receiver's copy appears only when it is whole, checked and on disk, and
each member then prints its SHA-256. If a member fails, the others name it and keep what they had. Rank 0 fails if a
file changes while it is being sent.

A new file gets the original's permission bits. If PATH is a file already, the copy keeps its owner, group, mode, ACL
and such other extended attributes as the user may set, but not its capabilities, and its other hard links keep the old
content. If the user may not keep the owner, cast fails before it joins. If PATH is a symbolic link, the copy goes
where the link leads.

A directory is copied with its regular files, directories, symbolic links and permission bits, but without owners,
times or hard links, and its SHA-256 is that of a tar archive of these. If a receiver's PATH is a directory already,
the copy is merged into it, one whole file after the other: files that differ are replaced, and nothing is removed.
The merge needs room for the whole copy, and fails at a mount point inside PATH. Links inside PATH are not followed.

The partial copy of a file has no name, so not even SIGKILL leaves it behind. That of a directory, or of a file on a
file system such as NFS, is called .pureverbs-cast-*, and is removed on any failure and on SIGHUP, SIGINT, SIGQUIT and SIGTERM.

`

func newCastCommand() *cobra.Command {
	var (
		job        castJob
		deviceName string
		list       bool
	)
	cmd := &cobra.Command{
		Use:   "cast [--members FILE --rank N] PATH",
		Short: "Replicate a file or a directory from one machine to many",
		Long:  castHelp + membershipHelp,
		Example: "  srun pureverbs cast /scratch/model\n  pureverbs cast --members nodes.txt --rank 0 image.tar\n" +
			"  pureverbs cast --members nodes.txt --rank 1 /srv/image.tar\n  pureverbs cast --members nodes.txt --list",
	}
	membership := addMembershipFlags(cmd)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch err := membership.validate(); {
		case err != nil:
			return err
		case list && membership.path == "":
			return usageErrorf("missing --members")
		case list:
			return namedArgs()(cmd, args)
		case job.patience < 0:
			return usageErrorf("--timeout must not be negative")
		}
		return namedArgs("PATH")(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if list {
			return listMembers(cmd.OutOrStdout(), membership)
		}
		if err := job.place(membership); err != nil {
			return err
		}
		if deviceName != "" {
			job.config.Device, err = uverbs.Open(deviceName)
			if err != nil {
				return err
			}
			defer func() { err = errors.Join(err, explainCastFault(job.config.Device.Close())) }()
		}
		job.path, job.progress = args[0], cmd.ErrOrStderr()
		sum, err := job.run(cmd.Context())
		if err == nil {
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%x  %s\n", sum, printable(job.path))
		}
		return err
	}
	flags := cmd.Flags()
	flags.TextVar(&job.algorithm, "algorithm", group.BinomialPipeline, "relay by `NAME`: binomial, chain, tree or sequential; the same for all members")
	flags.DurationVar(&job.patience, "timeout", 5*time.Minute, "wait for the others to start for this `TIME`, or for ever if 0")
	addDeviceFlag(cmd, &deviceName, "the one that has this member's address, or else one that reaches the others; without --members, the nearest")
	flags.BoolVar(&job.config.MeetOverTCP, "meet-over-tcp", false, "meet over TCP even on addresses that have RDMA, and choose the devices afterwards; the same for all members")
	addPathFlags(cmd, &job.config.QP.Path)
	flags.BoolVar(&list, "list", false, "only print the rank and address of each member")
	return cmd
}

func addPathFlags(cmd *cobra.Command, path *uverbs.Path) {
	addNumberFlag(cmd, "tclass", "", 0, math.MaxUint8, "send with traffic class `N`, on RoCE the DSCP times 4 plus the ECN bits (default: the kernel's)",
		func(n int) { path.TrafficClass = uint8(n) })
	addNumberFlag(cmd, "sl", "", 0, 15, "send with service level `N`, on RoCE the priority from 0 to 7 (default: the kernel's)",
		func(n int) { path.ServiceLevel = uint8(n) })
	cmd.Flags().Func("pkey", "use the InfiniBand partition with the hexadecimal `KEY` (default: one that the members share)", func(text string) error {
		key, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "0x"), 16, 16)
		if err != nil || key&^routing.FullMember == 0 {
			return errors.New("want a partition key in hexadecimal, such as 8001 or 0xffff")
		}
		path.PKey = uint16(key)
		return nil
	})
}

// place fills in who the members are.
func (j *castJob) place(m *membership) error {
	job, members, err := m.resolve()
	if errors.Is(err, launcher.ErrNoLauncher) {
		return usageErrorf("missing --members, and %w", err)
	}
	j.config.Rank, j.config.Members = job.Rank, members
	if members == nil {
		j.config.Size, j.config.Meeting, j.config.Job, j.launched = m.given.Size, m.given.Meeting, m.given.ID, job.Launcher != ""
	}
	return err
}

func listMembers(w io.Writer, m *membership) error {
	members, err := m.readMembers()
	if err != nil {
		return err
	}
	rows := [][]string{{"RANK", "ADDRESS"}}
	for rank := range len(members) {
		rows = append(rows, []string{strconv.Itoa(rank), members[rank]})
	}
	return writeTable(w, rows)
}

// run returns the SHA-256 once every member has its copy in place. The path is
// opened first, so that a wrong path shows without a wait for the others.
func (j castJob) run(ctx context.Context) (sum []byte, err error) {
	var file castFile
	if j.config.Rank == 0 {
		file, err = openCastSource(ctx, j.path)
	} else {
		file, err = createCastTarget(ctx, j.path)
	}
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, file.Close()) }()

	g, err := j.join(ctx)
	if err != nil {
		return nil, explainCastFault(err)
	}
	defer func() { err = errors.Join(err, explainCastFault(g.Close())) }()
	multicast, err := g.NewMulticast(ctx, group.MulticastConfig{Algorithm: j.algorithm, MaxMessage: castPieceSize})
	if member, ok := errors.AsType[*group.MemberError](err); ok && errors.Is(err, uverbs.ErrInvalid) {
		return nil, fmt.Errorf("member %d has other settings; give every member the same --algorithm and version of pureverbs", member.Rank)
	} else if err != nil {
		return nil, explainCastFault(err)
	}
	if sum, err = file.transfer(ctx, castStream{multicast, g.PD(), j.progress}); err != nil {
		return nil, explainCastFault(err)
	}
	if err := g.Barrier(ctx); err != nil {
		return nil, fmt.Errorf("%s is whole here, but perhaps not everywhere: %w", j.path, explainCastFault(err))
	}
	return sum, nil
}

func (j castJob) join(ctx context.Context) (*group.Group, error) {
	if j.patience > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, j.patience)
		defer cancel()
	}
	if j.launched {
		return group.JoinEnv(ctx, j.config)
	}
	return group.Join(ctx, j.config)
}
