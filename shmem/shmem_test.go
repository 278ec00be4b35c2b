package shmem_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// A member is one rank's part in a test. Its methods give up at the first error, which run reports.
type member struct {
	*shmem.Heap
	ctx        context.Context
	group      *group.Group
	rank, size int
}

type failure struct{ err error }

func must(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func value[T any](v T, err error) T {
	must(err)
	return v
}

func insist(holds bool, format string, args ...any) {
	if !holds {
		must(fmt.Errorf(format, args...))
	}
}

func expectError(err, target error, phrase string) {
	insist(errors.Is(err, target) && strings.Contains(err.Error(), phrase), "got error %v, want %v with %q", err, target, phrase)
}

func (m member) alloc(size int) shmem.Block { return value(m.Alloc(m.ctx, size)) }
func (m member) barrier()                   { must(m.Barrier(m.ctx)) }
func (m member) next() int                  { return (m.rank + 1) % m.size }
func (m member) previous() int              { return (m.rank + m.size - 1) % m.size }

// run runs body on a member on each node, at once.
func run(t *testing.T, nodes []*testbed.Node, lanes, heapSize int, body func(member)) {
	t.Helper()
	runIn(t, testgroup.Join(t, nodes, group.Config{Lanes: lanes}), heapSize, body)
}

// runIn is run for members that have joined a group already.
func runIn(t *testing.T, groups []*group.Group, heapSize int, body func(member)) {
	t.Helper()
	ctx, cancel := context.WithCancel(testbed.Context(t))
	defer cancel()
	testgroup.Each(t, groups, func(g *group.Group) (err error) {
		defer func() {
			if thrown := recover(); thrown != nil {
				err = thrown.(failure).err
				cancel()
			}
		}()
		heap := value(shmem.New(ctx, g, heapSize))
		body(member{Heap: heap, ctx: ctx, group: g, rank: g.Rank(), size: len(g.Members())})
		return heap.Close()
	})
}

func TestPutsAndGets(t *testing.T) {
	const most = 100_003
	run(t, testbed.Nodes(t, 3), 2, 4*most, func(m member) {
		shared, own := m.alloc(most+1), m.alloc(most)
		for round, size := range []int{0, 1, 88, 89, 32<<10 + 1, most} {
			lane, target := m.Lane(round-3), shared.Slice(1, 1+size)
			seed := func(rank int) uint64 { return uint64(100*round + rank) }
			for _, p := range [][]byte{make([]byte, size), own.Bytes()[:size]} {
				for _, put := range []func(context.Context, int, shmem.Block, []byte) error{lane.Put, lane.StartPut} {
					clear(shared.Bytes())
					m.barrier()
					testbed.Fill(p, seed(m.rank))
					must(put(m.ctx, m.next(), target, p))
					m.barrier()
					testbed.Check(t, target.Bytes(), seed(m.previous()))
				}
				for _, get := range []func(context.Context, int, shmem.Block, []byte) error{lane.Get, lane.StartGet} {
					clear(p)
					must(get(m.ctx, m.next(), target, p))
					must(lane.Quiet(m.ctx))
					testbed.Check(t, p, seed(m.rank))
				}
				m.barrier()
			}
		}
	})
}

func TestFenceKeepsAGetAheadOfAPut(t *testing.T) {
	const size = 64 << 10
	run(t, testbed.Nodes(t, 2), 1, 2*size, func(m member) {
		shared, got := m.alloc(size), m.alloc(size)
		testbed.Fill(shared.Bytes(), 1)
		m.barrier()
		must(m.StartGet(m.ctx, m.next(), shared, got.Bytes()))
		must(m.Fence(m.ctx))
		must(m.StartPut(m.ctx, m.next(), shared.Slice(size-8, size), make([]byte, 8)))
		m.barrier()
		testbed.Check(t, got.Bytes(), 1)
		insist(bytes.Equal(shared.Bytes()[size-8:], make([]byte, 8)), "the put did not arrive")
	})
}

func TestSignalFollowsItsData(t *testing.T) {
	const size, rounds = 50_000, 4
	run(t, testbed.Nodes(t, 3), 1, 2*size, func(m member) {
		data, words := m.alloc(size), m.alloc(16)
		for round := uint64(1); round <= rounds; round++ {
			signal, operand := shmem.SignalSet, round
			if round%2 == 0 {
				signal, operand = shmem.SignalAdd, 1
			}
			must(m.PutSignal(m.ctx, m.next(), data, testbed.Pattern(size, round), words.Word(0), signal, operand))
			seen := value(m.WaitUntil(m.ctx, words.Word(0), func(v uint64) bool { return v >= round }))
			insist(seen == round, "the signal is %d in round %d", seen, round)
			testbed.Check(t, data.Bytes(), round)
			m.barrier()
		}
	})
}

func TestAtomicsOfOwnerAndOthersAreAtomic(t *testing.T) {
	const rounds, owner = 15, 0
	run(t, testbed.Nodes(t, 3), 2, 4096, func(m member) {
		words, tokens := m.alloc(5*8), m.alloc(8)
		sum, bits, flips, token, locked := words.Word(0), words.Word(1), words.Word(2), words.Word(3), words.Word(4)
		mine, held := uint64(1)<<m.rank, uint64(m.rank+1)
		for round := range rounds {
			lane := m.Lane(round)
			value(lane.Add(m.ctx, owner, sum, 1))
			insist(value(lane.Or(m.ctx, owner, bits, mine))&mine == 0, "another member set this one's bit")
			insist(value(lane.And(m.ctx, owner, bits, ^mine))&mine != 0, "another member cleared this one's bit")
			value(lane.Xor(m.ctx, owner, flips, mine))
			held = value(lane.Swap(m.ctx, owner, token, held))
			for guess := value(lane.Fetch(m.ctx, owner, locked)); ; {
				old := value(lane.CompareSwap(m.ctx, owner, locked, guess, guess+2))
				if old == guess {
					break
				}
				guess = old
			}
		}
		shmem.View[uint64](tokens)[0] = held
		must(shmem.AllReduce[uint64](m.ctx, m.Heap, tokens, shmem.Sum))
		got := make([]uint64, 5)
		must(m.Get(m.ctx, owner, words, shmem.AsBytes(got)))
		// Swapping neither makes nor loses a token: 1, 2 and 3 are still somewhere.
		got[3] += shmem.View[uint64](tokens)[0]
		insist(slices.Equal(got, []uint64{3 * rounds, 0, 7, 6, 6 * rounds}), "the words are %v", got)
		m.barrier()
		must(m.Set(m.ctx, m.rank, sum, 99))
		insist(shmem.View[uint64](sum)[0] == 99, "Set left %v", shmem.View[uint64](sum))
	})
}

func checkReduction[T shmem.Number](m member, count int, reduction shmem.Reduction, combine func(a, b T) T) {
	of := func(rank, i int) T { return T((rank*7+i*3)%11+1) / 2 }
	block := m.alloc(len(shmem.AsBytes(make([]T, count))))
	numbers := shmem.View[T](block)
	for i := range numbers {
		numbers[i] = of(m.rank, i)
	}
	must(shmem.AllReduce[T](m.ctx, m.Heap, block, reduction))
	for i, got := range numbers {
		want := of(0, i)
		for rank := 1; rank < m.size; rank++ {
			want = combine(want, of(rank, i))
		}
		if got != want {
			must(fmt.Errorf("reduction %d of %d %T: number %d is %v, want %v", reduction, count, got, i, got, want))
		}
	}
	must(m.Free(m.ctx, block))
}

func checkCollectives(t *testing.T, m member, counts, broadcastSizes []int) {
	for _, count := range counts {
		checkReduction(m, count, shmem.Sum, func(a, b float64) float64 { return a + b })
		checkReduction(m, count, shmem.Product, func(a, b int32) int32 { return a * b })
		checkReduction(m, count, shmem.Min, func(a, b float32) float32 { return min(a, b) })
		checkReduction(m, count, shmem.Max, func(a, b uint8) uint8 { return max(a, b) })
	}
	for i, size := range broadcastSizes {
		block, root := m.alloc(size), (m.size-1+i)%m.size
		insist(!slices.ContainsFunc(block.Bytes(), func(b byte) bool { return b != 0 }), "a new block is not zeroed")
		testbed.Fill(block.Bytes(), uint64(m.rank))
		must(m.Broadcast(m.ctx, root, block))
		testbed.Check(t, block.Bytes(), uint64(root))
		must(m.Free(m.ctx, block))
	}
}

func TestCollectives(t *testing.T) {
	for _, members := range []int{1, 3} {
		run(t, testbed.Nodes(t, members), 1, 1<<20, func(m member) { checkCollectives(t, m, []int{1, 1025, 40_000}, []int{1, 1024, 1025, 100_000}) })
	}
}

func TestMistakesAreErrorsForAll(t *testing.T) {
	run(t, testbed.Nodes(t, 2), 1, 1024, func(m member) {
		_, err := shmem.New(m.ctx, m.group, 64+m.rank)
		expectError(err, uverbs.ErrInvalid, "ranks 0 and 1 differ")
		_, err = shmem.New(m.ctx, m.group, 0)
		expectError(err, uverbs.ErrInvalid, "size")
		_, err = m.Alloc(m.ctx, 8+m.rank)
		expectError(err, uverbs.ErrInvalid, "ranks 0 and 1 differ")
		_, err = m.Alloc(m.ctx, 1025)
		expectError(err, shmem.ErrFull, "1024")

		block := m.alloc(20)
		expectError(m.Put(m.ctx, 2, block, nil), uverbs.ErrInvalid, "rank 2")
		expectError(m.StartGet(m.ctx, 0, block, make([]byte, 21)), uverbs.ErrInvalid, "21 bytes")
		expectError(m.Set(m.ctx, 0, block.Word(2), 1), uverbs.ErrInvalid, "zero Block")
		expectError(m.Set(m.ctx, 0, block.Slice(4, 12), 1), uverbs.ErrInvalid, "multiple of 8")
		expectError(m.Broadcast(m.ctx, 5, block), uverbs.ErrInvalid, "rank 5")
		expectError(m.Broadcast(m.ctx, 0, block.Slice(0, 20+m.rank)), uverbs.ErrInvalid, []string{"differ", "zero Block"}[m.rank])
		expectError(shmem.AllReduce[float64](m.ctx, m.Heap, block, shmem.Sum), uverbs.ErrInvalid, "float64")

		other := value(shmem.New(m.ctx, m.group, 64))
		expectError(other.Put(m.ctx, 0, block, nil), uverbs.ErrInvalid, "another heap")
		must(other.Close())
		expectError(other.Barrier(m.ctx), uverbs.ErrClosed, "heap")

		must(m.Free(m.ctx, block))
		expectError(m.Free(m.ctx, block), uverbs.ErrInvalid, "freed already")
		expectError(m.Put(m.ctx, 0, block.Word(1), []byte("late")), uverbs.ErrInvalid, "freed already")
		m.alloc(1024)
	})
}

func TestWaitersLearnOfAFailedMember(t *testing.T) {
	t.Parallel() // it waits for the retries to run out
	nodes := testbed.InProcess(t, 3)
	run(t, nodes, 1, 1024, func(m member) {
		word, arrived := m.alloc(8), m.alloc(8)
		if m.rank == 2 {
			value(m.WaitUntil(m.ctx, arrived, func(v uint64) bool { return v == 2 }))
			nodes[2].System.(*sim.Device).Unplug()
			return
		}
		_, _ = m.Add(m.ctx, 2, arrived, 1) // the answer may go with the member
		_, waitErr := m.WaitUntil(m.ctx, word, func(v uint64) bool { return v != 0 })
		for _, err := range []error{waitErr, m.Barrier(m.ctx), m.Put(m.ctx, 2, word, make([]byte, 8))} {
			failed, is := errors.AsType[*group.MemberError](err)
			insist(is && failed.Rank == 2, "got %v, want the failure of rank 2", err)
		}
	})
}
