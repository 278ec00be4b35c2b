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
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A castJob is one member's part in replicating a file.
type castJob struct {
	config    group.Config
	algorithm group.Algorithm
	patience  time.Duration // for the others to start; none if 0
	path      string
	progress  io.Writer
}

func newCastCommand() *cobra.Command {
	var (
		job                     castJob
		membersPath, deviceName string
		list                    bool
		members                 membersFile
	)
	cmd := &cobra.Command{
		Use:   "cast --members FILE --rank N PATH",
		Short: "Replicate a file from one machine to many",
		Long: "Replicate the file PATH from the member of rank 0 to all the others, which relay it among themselves.\n" +
			"Run it once for each member, in any order. A receiver's PATH appears only when it is whole, and\n" +
			"each member then prints its SHA-256.\n\n" +
			"FILE has one address a line, as HOST or HOST:PORT, and comments that start with #. The first has rank 0.\n" +
			"It may also be a host file of MPI or an INI inventory of Ansible, in which each host is one member.",
		Example: "  pureverbs cast --members nodes.txt --rank 0 image.tar\n  pureverbs cast --members nodes.txt --rank 1 /srv/image.tar\n  pureverbs cast --members nodes.txt --list",
		Args: func(cmd *cobra.Command, args []string) error {
			switch {
			case membersPath == "":
				return usageErrorf("missing --members")
			case list:
				return namedArgs()(cmd, args)
			case !cmd.Flags().Changed("rank"):
				return usageErrorf("missing --rank")
			case job.patience < 0:
				return usageErrorf("--timeout must not be negative")
			}
			return namedArgs("PATH")(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			job.config.Members, err = members.read(membersPath)
			if members.doubt != "" {
				fmt.Fprintf(cmd.ErrOrStderr(), "members file %s: %s\n", printable(membersPath), printable(members.doubt))
			}
			if err != nil {
				return err
			}
			if list {
				return listMembers(cmd.OutOrStdout(), job.config.Members)
			}
			if _, listed := job.config.Members[job.config.Rank]; !listed {
				return usageErrorf("--rank is %d, but %s has the ranks 0 to %d", job.config.Rank, membersPath, len(job.config.Members)-1)
			}
			if deviceName != "" {
				if job.config.Device, err = uverbs.Open(deviceName); err != nil {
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
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&membersPath, "members", "", "read the members' addresses from `FILE`")
	flags.BoolVar(&members.slots, "slots", false, "read the N of HOST:N in FILE as MPICH's number of slots, and not as a port")
	flags.IntVar(&job.config.Rank, "rank", 0, "be the member with the `N`th address, counted from 0")
	flags.TextVar(&job.algorithm, "algorithm", group.BinomialPipeline, "relay by `NAME`: binomial, chain, tree or sequential; the same for all members")
	flags.DurationVar(&job.patience, "timeout", 5*time.Minute, "wait for the others to start for this `TIME`, or for ever if 0")
	addDeviceFlag(cmd, &deviceName, "the one that has this member's address, or else any that reaches the others")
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

func listMembers(w io.Writer, members map[int]string) error {
	rows := [][]string{{"RANK", "ADDRESS"}}
	for rank := range len(members) {
		rows = append(rows, []string{strconv.Itoa(rank), members[rank]})
	}
	return writeTable(w, rows)
}

// run returns the file's SHA-256 once every member has it in place. The file is
// opened first, so that a wrong path shows without a wait for the others.
func (j castJob) run(ctx context.Context) (sum []byte, err error) {
	var file castFile
	if j.config.Rank == 0 {
		file, err = openCastSource(j.path)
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
	return group.Join(ctx, j.config)
}
