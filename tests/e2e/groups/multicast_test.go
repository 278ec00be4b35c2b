//go:build kernel

package groups

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/uverbs"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

var algorithms = []group.Algorithm{group.Sequential, group.Chain, group.Tree, group.BinomialPipeline}

// A caster multicasts parts of a pattern, and checks every byte. Even ranks have registered memory.
type caster struct {
	*group.Group
	pattern, buf []byte
	messages     int
}

func newCaster(g *group.Group, largest int) (*caster, error) {
	c := &caster{Group: g, pattern: testbed.Pattern(largest+kib, 1)}
	if g.Rank()%2 == 1 {
		c.buf = make([]byte, largest)
		return c, nil
	}
	region, err := g.PD().Alloc(largest, uverbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	c.buf = region.Bytes()
	return c, nil
}

// cast is called by every member, also those that config leaves out.
func (c *caster) cast(ctx context.Context, config group.MulticastConfig, sizes ...int) error {
	first := c.messages
	if c.messages += len(sizes); config.Members != nil && c.Rank() >= len(config.Members) {
		return nil
	}
	m, err := c.NewMulticast(ctx, config)
	for i := 0; i < len(sizes) && err == nil; i++ {
		// Each message starts elsewhere in the pattern, so that what is left of the last one shows.
		want, got := c.pattern[(first+i)%kib:][:sizes[i]], c.buf[:sizes[i]]
		if c.Rank() == m.Root() {
			copy(got, want)
			err = m.Send(ctx, got)
		} else {
			got, err = m.Recv(ctx, c.buf)
		}
		if err == nil && !bytes.Equal(got, want) {
			err = fmt.Errorf("a message of %d bytes arrived as %d, or damaged", len(want), len(got))
		}
	}
	if err != nil {
		return fmt.Errorf("%v among %v: %w", config.Algorithm, config.Members, err)
	}
	return m.Close()
}

func TestFullMatrix(t *testing.T) {
	if !*full && testbed.Role() == "" {
		t.Skip("it takes minutes; ask for it with -full")
	}
	for _, count := range []int{2, 3, 5, 8} {
		t.Run(fmt.Sprint(count), func(t *testing.T) {
			if !asMember(t, joined(castEverySize)) {
				wantSuccess(t, startMembers(t, addresses(withOneApart(t, count, 0)), count))
			}
		})
	}
}

func castEverySize(ctx context.Context, g *group.Group) error {
	c, err := newCaster(g, 16*mib)
	for i := 0; i < len(algorithms) && err == nil; i++ {
		config, sizes := group.MulticastConfig{Algorithm: algorithms[i]}, []int{1, 100, 4 * kib, 256 * kib, 256*kib + 1, mib - 1}
		if len(g.Members()) != 8 {
			err = c.cast(ctx, config, append(sizes, 16*mib)...)
		} else if err = c.cast(ctx, config, sizes...); err == nil {
			err = c.castCounted(ctx, algorithms[i], 16*mib)
		}
	}
	return err
}

// TestOneGroupOfEight has its processes do several things, since starting them takes most of the time.
func TestOneGroupOfEight(t *testing.T) {
	if asMember(t, joined(func(ctx context.Context, g *group.Group) error {
		for i, part := range []func(context.Context, *group.Group) error{castSelection, castLargest, relayChunks, countCopies} {
			began := time.Now()
			if err := part(ctx, g); err != nil {
				return err
			} else if g.Rank() == 0 {
				say("part %d took %v", i, time.Since(began))
			}
		}
		return g.Barrier(ctx)
	})) {
		return
	}
	count := 8
	if testing.Short() {
		count = 3
	}
	wantSuccess(t, startMembers(t, addresses(withOneApart(t, count, 0)), count))
}

// withOneApart returns nodes of which one has a device to itself, if there are two.
func withOneApart(t *testing.T, count, apart int) []*testbed.Node {
	t.Helper()
	lone, crowded := testbed.Pair(t)
	nodes := make([]*testbed.Node, count)
	for rank := range nodes {
		nodes[rank] = crowded
	}
	nodes[apart] = lone
	return nodes
}

// castSelection runs each algorithm among all members, and among one smaller number of them.
func castSelection(ctx context.Context, g *group.Group) error {
	c, err := newCaster(g, 128*kib)
	if err != nil {
		return err
	}
	ranks := g.Members()
	for algorithm, fewer := range []int{group.BinomialPipeline: 5, group.Chain: 3, group.Tree: 5, group.Sequential: 2} {
		for _, count := range slices.Compact([]int{min(fewer, len(ranks)), len(ranks)}) {
			if err := c.cast(ctx, group.MulticastConfig{Members: ranks[:count], Algorithm: group.Algorithm(algorithm), BlockSize: 8 * kib}, 1, 70*kib+1); err != nil {
				return err
			}
		}
	}
	return nil
}

func castLargest(ctx context.Context, g *group.Group) error {
	if testing.Short() || g.Rank() > 1 {
		return nil
	}
	c, err := newCaster(g, 16*mib)
	if err != nil {
		return err
	}
	return c.cast(ctx, group.MulticastConfig{Members: []int{0, 1}}, 16*mib)
}

func relayChunks(ctx context.Context, g *group.Group) error { return testgroup.Relay(ctx, g, 128, kib) }

// countCopies takes smaller messages than TestFullMatrix, of as many blocks.
func countCopies(ctx context.Context, g *group.Group) error {
	if len(g.Members()) != 8 || g.PD().Device().Info().Driver != "rxe" {
		return nil
	}
	c, err := newCaster(g, mib)
	if err == nil {
		err = c.castCounted(ctx, group.BinomialPipeline, mib)
	}
	if err == nil {
		err = c.castCounted(ctx, group.Sequential, mib/2)
	}
	return err
}

// castCounted multicasts 64 blocks to 8 members, and checks how much the root's device sends.
func (c *caster) castCounted(ctx context.Context, algorithm group.Algorithm, size int) error {
	device := c.PD().Device()
	arrived := c.Barrier(ctx)
	before, unread := bytesSent(device)
	if err := errors.Join(arrived, unread, c.cast(ctx, group.MulticastConfig{Algorithm: algorithm, BlockSize: size / 64}, size)); err != nil {
		return err
	}
	after, err := bytesSent(device)
	if err != nil || c.Rank() != 0 {
		return err
	}
	// The guest's one ConnectX sends for all members, who together get each block once.
	least := 7.0
	if device.Info().Driver == "rxe" {
		least = map[group.Algorithm]float64{group.BinomialPipeline: 1, group.Chain: 1, group.Tree: 2, group.Sequential: 7}[algorithm]
	}
	copies := float64(after-before) / float64(size)
	if say("%v: %s sent %.3f copies of %d KiB", algorithm, device.Name(), copies, size/kib); copies < least || copies > 1.2*least {
		return fmt.Errorf("that is not between %v and %v", least, 1.2*least)
	}
	return nil
}

// bytesSent includes headers and acknowledgements. Soft-RoCE counts only packets, but its interface counts their bytes.
func bytesSent(device *uverbs.Device) (uint64, error) {
	if info := device.Info(); info.Driver == "rxe" {
		nic, err := netlink.LinkByName(info.Netdev)
		if err != nil {
			return 0, err
		}
		return nic.Attrs().Statistics.TxBytes, nil
	}
	counters, err := device.Counters(0)
	return 4 * counters["port_xmit_data"], err
}
