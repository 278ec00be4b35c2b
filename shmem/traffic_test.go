package shmem_test

import (
	"fmt"
	"math/bits"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/shmem"
)

// traffic is what one member's connections have carried, as the engine counts it.
type traffic struct {
	addressees, sends, mailBytes int // of control messages
	out, in, copied              int // bytes of reads and writes, by whichever side they were started
}

// countTraffic returns the largest of each count among the members, for one collective.
func countTraffic(t *testing.T, members []member, call func(member) error) (most traffic) {
	const frameHeader = session.MaxInline - mesh.MaxNotice
	snapshot := func() (stats [][]session.Stats) {
		for _, m := range members {
			all, row := value(mesh.Of(m.group).Team("counts", nil)), []session.Stats{}
			for other := range members {
				row = append(row, all.Lane(other, 0).Stats())
			}
			stats = append(stats, row)
		}
		return stats
	}
	before := snapshot()
	testgroup.Each(t, members, call)
	after := snapshot()
	each := make([]traffic, len(members))
	for from := range members {
		for to := range members {
			a, b, mine := after[from][to], before[from][to], &each[from]
			sends, written, read := int(a.Sends-b.Sends), int(a.BytesWritten-b.BytesWritten), int(a.BytesRead-b.BytesRead)
			mine.addressees += min(sends, 1)
			mine.sends += sends
			mine.mailBytes += int(a.BytesSent-b.BytesSent) - sends*frameHeader
			mine.out, each[to].in = mine.out+written, each[to].in+written
			mine.in, each[to].out = mine.in+read, each[to].out+read
			mine.copied += written + read - int(a.ZeroCopyBytes-b.ZeroCopyBytes)
		}
	}
	for _, c := range each {
		most = traffic{max(most.addressees, c.addressees), max(most.sends, c.sends), max(most.mailBytes, c.mailBytes), max(most.out, c.out), max(most.in, c.in), max(most.copied, c.copied)}
	}
	return most
}

// checkTraffic holds each collective to its promised cost. With -v it logs the figures of docs/shmem.md.
func checkTraffic(t *testing.T, nodes []*testbed.Node) {
	const long = 256 << 10
	n, ctx := len(nodes), testbed.Context(t)
	members, dsts, srcs := make([]member, n), make([]shmem.Block, n), make([]shmem.Block, n)
	testgroup.Each(t, testgroup.Join(t, nodes, group.Config{}), func(g *group.Group) error {
		m := member{Heap: value(shmem.New(ctx, g, 2*long)), ctx: ctx, group: g, rank: g.Rank(), size: n}
		members[m.rank], dsts[m.rank], srcs[m.rank] = m, m.alloc(long), m.alloc(long)
		return nil
	})
	defer testgroup.Each(t, members, member.Close)

	rounds := bits.Len(uint(n - 1))
	for _, c := range []struct {
		name           string
		passes, volume int // the most for a short call, and for a long one in multiples of its size
		call           func(m member, dst, src shmem.Block) error
	}{
		{"Broadcast", 1, 1, func(m member, _, src shmem.Block) error { return m.Broadcast(ctx, 1, src) }},
		{"AllGather", 1, 1, func(m member, dst, src shmem.Block) error { return m.AllGather(ctx, dst, src.Slice(0, src.Len()/n)) }},
		{"Collect", 2, 1, func(m member, dst, src shmem.Block) error {
			_, err := m.Collect(ctx, dst, src.Slice(0, src.Len()/n))
			return err
		}},
		{"AllToAll", 1, 1, func(m member, dst, src shmem.Block) error { return m.AllToAll(ctx, dst, src) }},
		{"ReduceScatter", 1, 1, func(m member, dst, src shmem.Block) error {
			return shmem.ReduceScatter[float64](ctx, m.Heap, dst, src, shmem.Sum)
		}},
		{"AllReduce", 2, 2, func(m member, _, src shmem.Block) error { return shmem.AllReduce[float64](ctx, m.Heap, src, shmem.Sum) }},
	} {
		for _, size := range []int{8 * n, 1024, long} {
			got := countTraffic(t, members, func(m member) error { return c.call(m, dsts[m.rank], srcs[m.rank].Slice(0, size)) })
			what := fmt.Sprintf("%s of %d bytes among %d", c.name, size, n)
			t.Logf("%s: %+v, %.2f times the size", what, got, float64(max(got.out, got.in))/float64(size))
			passes, volume := c.passes, 0
			if size == long {
				passes, volume = 2, c.volume*size // one to agree, and the closing barrier
			}
			// A round is one message, which takes a further send for every MaxNotice bytes.
			if got.addressees != rounds || got.sends > passes*rounds+got.mailBytes/mesh.MaxNotice || got.mailBytes > (rounds+2)*1024 {
				t.Errorf("%s: %+v is not %d passes of %d rounds", what, got, passes, rounds)
			}
			if got.out > volume || got.in > volume || got.in < volume/2 || got.copied != 0 {
				t.Errorf("%s: %+v, want at most %d bytes each way, and none copied", what, got, volume)
			}
		}
	}
	for name, call := range map[string]func(member) error{
		"Barrier": func(m member) error { return m.Barrier(ctx) },
		"Free":    func(m member) error { return m.Free(ctx, dsts[m.rank]) },
	} {
		if got := countTraffic(t, members, call); got.sends != rounds {
			t.Errorf("%s among %d: %+v, want %d sends", name, n, got, rounds)
		}
	}
	got := countTraffic(t, members, func(m member) error { return shmem.AllReduce[float64](ctx, m.Heap, srcs[m.rank].Word(0), shmem.Sum) })
	t.Logf("AllReduce of one number among %d: %+v", n, got)
	if got.addressees != rounds || got.sends > rounds+got.mailBytes/mesh.MaxNotice {
		t.Errorf("that is not one pass of %d rounds", rounds)
	}
}

func TestTrafficOfEightMembers(t *testing.T) {
	if testbed.Real() && testing.Short() {
		t.Skip("the counts are the same in process, where they take far less time")
	}
	checkTraffic(t, testbed.Nodes(t, 8))
}
