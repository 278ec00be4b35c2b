// Package launch starts the members of an example: one in each process, under a launcher or from a list of addresses, or all in this one.
package launch

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/signal"
	"strings"
	"sync"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/rdmatest"
)

// A Member is the work of one member of a group.
type Member func(context.Context, *group.Group) error

// Main parses the flags, runs member as they say, and exits on failure.
func Main(member Member) {
	members := flag.String("members", "", "every member's `host:port`, by rank and separated by commas; without it or a launcher, all members run in this process")
	rank := flag.Int("rank", 0, "this process's rank among -members")
	count := flag.Int("n", 4, "the number of members in this process, without -members or a launcher")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := start(ctx, *members, *rank, *count, member)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func start(ctx context.Context, members string, rank, count int, member Member) error {
	if members != "" {
		addrs := map[int]string{}
		for i, addr := range strings.FieldsFunc(members, func(r rune) bool { return r == ',' || r == ' ' }) {
			addrs[i] = addr
		}
		return run(ctx, group.Join, group.Config{Rank: rank, Members: addrs}, member)
	}
	if rank != 0 {
		return errRankAlone
	}
	err := run(ctx, group.JoinEnv, group.Config{}, member)
	if !errors.Is(err, group.ErrNoLauncher) {
		return err
	}
	fmt.Fprintf(os.Stderr, "Running %d members on in-process devices. For real ones, use a launcher such as srun or mpirun, or -members and -rank.\n", count)
	return InProcess(ctx, count, member)
}

var errRankAlone = errors.New("-rank needs -members; under a launcher, give neither")

// InProcess runs count members, each on an in-process device.
func InProcess(ctx context.Context, count int, member Member) error {
	const most = 250
	if count < 1 || count > most {
		return fmt.Errorf("there can be 1 to %d members in a process, not %d", most, count)
	}
	var fabric rdmatest.Fabric
	addrs, configs := map[int]string{}, make([]group.Config, count)
	for rank := range configs {
		addr := netip.AddrFrom4([4]byte{10, 0, 0, byte(1 + rank)})
		addrs[rank] = netip.AddrPortFrom(addr, 7000).String()
		configs[rank] = group.Config{Rank: rank, Members: addrs, Device: fabric.NewDevice(addr)}
	}
	var running sync.WaitGroup
	errs := make([]error, count)
	for rank, config := range configs {
		running.Go(func() { errs[rank] = run(ctx, group.Join, config, member) })
	}
	running.Wait()
	return errors.Join(append(errs, fabric.Close())...)
}

func run(ctx context.Context, join func(context.Context, group.Config) (*group.Group, error), config group.Config, member Member) error {
	g, err := join(ctx, config)
	if err != nil {
		return err
	}
	return errors.Join(member(ctx, g), g.Close())
}
