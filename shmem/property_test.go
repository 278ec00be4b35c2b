package shmem_test

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/shmem"
)

// A script makes random collective calls on one team, and checks each against plain Go. Every
// member of the team draws the same random numbers, and so knows the data of all the others.
type script struct {
	member // whose Heap is the team's handle
	world  *shmem.Heap
	team   []int // the ranks in the whole heap, as OpenSHMEM's rules order them
	random *rand.Rand
	arena  shmem.Block
	most   int // bytes in a block
	// do makes a collective call.
	do func(call func(context.Context) error)
}

func scriptHeapSize(most int) int { return 2*most + 1024 }

func newScript(m member, seed uint64, most int) script {
	return script{
		member: m, world: m.Heap, team: m.Members(), random: rand.New(rand.NewPCG(seed, 0)), arena: m.alloc(scriptHeapSize(most)), most: most,
		do: func(call func(context.Context) error) { must(call(m.ctx)) },
	}
}

func (s script) self() int { return slices.Index(s.team, s.world.Rank()) }

// size favors the sizes at which the algorithms change.
func (s script) size() int {
	around := []int{16, 16, 1024 / len(s.team), 1024, 1024, 16 << 10, s.random.IntN(1024), s.random.IntN(s.most)}
	return min(max(around[s.random.IntN(len(around))]+s.random.IntN(41)-20, 0), s.most)
}

// blocks returns two blocks that do not overlap, at multiples of align.
func (s script) blocks(dstSize, srcSize, align int) (dst, src shmem.Block) {
	first, second := s.random.IntN(9)*align, (s.most/64+4)*64+s.random.IntN(9)*align
	return s.arena.Slice(first, first+dstSize+s.random.IntN(2)*align), s.arena.Slice(second, second+srcSize)
}

// inputs returns random bytes for each member.
func (s script) inputs(size func() int) (all [][]byte) {
	for range s.team {
		all = append(all, testbed.Pattern(size(), s.random.Uint64()))
	}
	return all
}

// check makes a call, which must put want at the start of dst and change nothing else in the arena.
func (s script) check(what string, dst shmem.Block, want []byte, call func(context.Context) error) {
	before := bytes.Clone(dst.Bytes())
	copy(dst.Bytes(), want)
	after := bytes.Clone(s.arena.Bytes())
	copy(dst.Bytes(), before)
	s.do(call)
	insist(bytes.Equal(s.arena.Bytes(), after), "%s gives wrong bytes for a result of %d in the team %v", what, len(want), s.team)
}

func (s script) broadcast() {
	size, root := s.size(), s.random.IntN(len(s.team))
	block, _ := s.blocks(size, 0, 1)
	all := s.inputs(block.Len)
	copy(block.Bytes(), all[s.self()])
	s.check("Broadcast", block, all[root], func(ctx context.Context) error { return s.Broadcast(ctx, s.Members()[root], block) })
}

func (s script) allGather() {
	each := s.size() / len(s.team)
	dst, src := s.blocks(each*len(s.team), each, 1)
	if s.random.IntN(2) == 0 {
		src = dst.Slice(s.self()*each, (s.self()+1)*each)
	}
	all := s.inputs(src.Len)
	copy(src.Bytes(), all[s.self()])
	s.check("AllGather", dst, slices.Concat(all...), func(ctx context.Context) error { return s.AllGather(ctx, dst, src) })
}

func (s script) collect() {
	most := s.size() / len(s.team)
	all := s.inputs(func() int { return []int{0, most, s.random.IntN(most + 1)}[s.random.IntN(3)] })
	want := slices.Concat(all...)
	dst, src := s.blocks(len(want), len(all[s.self()]), 1)
	copy(src.Bytes(), all[s.self()])
	s.check("Collect", dst, want, func(ctx context.Context) error {
		filled, err := s.Collect(ctx, dst, src)
		insist(err != nil || filled == len(want), "Collect has filled %d bytes, want %d", filled, len(want))
		return err
	})
}

func (s script) allToAll() {
	each := s.size() / len(s.team)
	dst, src := s.blocks(each*len(s.team), each*len(s.team), 1)
	all := s.inputs(src.Len)
	copy(src.Bytes(), all[s.self()])
	var want []byte
	for _, theirs := range all {
		want = append(want, theirs[s.self()*each:][:each]...)
	}
	s.check("AllToAll", dst, want, func(ctx context.Context) error { return s.AllToAll(ctx, dst, src) })
}

// reduce checks AllReduce or ReduceScatter. The magnitudes differ so much that floating-point results depend on the order of the operands.
func reduce[T shmem.Number](s script) {
	width, scatter := len(shmem.AsBytes([]T{0})), s.random.IntN(2) == 0
	count, reduction := s.size()/width, shmem.Reduction(s.random.IntN(4))
	each := count / len(s.team)
	if scatter {
		count = each * len(s.team)
	}
	dst, src := s.blocks(each*width, count*width, width)
	want := make([]T, count)
	for member := range s.team {
		for i := range want {
			number := T(s.random.Int64())
			if T(1)/2 != 0 {
				number = T(math.Ldexp(s.random.NormFloat64(), s.random.IntN(5)-2))
			}
			if member == s.self() {
				shmem.View[T](src)[i] = number
			}
			if member > 0 {
				number = [...]T{shmem.Sum: want[i] + number, shmem.Product: want[i] * number, shmem.Min: min(want[i], number), shmem.Max: max(want[i], number)}[reduction]
			}
			want[i] = number
		}
	}
	what := fmt.Sprintf("reduction %d of %T", reduction, want)
	if !scatter {
		s.check("AllReduce with "+what, src, shmem.AsBytes(want), func(ctx context.Context) error { return shmem.AllReduce[T](ctx, s.Heap, src, reduction) })
		return
	}
	if s.random.IntN(2) == 0 {
		dst = src.Slice(s.self()*each*width, (s.self()+1)*each*width)
	}
	s.check("ReduceScatter with "+what, dst, shmem.AsBytes(want[s.self()*each:][:each]), func(ctx context.Context) error {
		return shmem.ReduceScatter[T](ctx, s.Heap, dst, src, reduction)
	})
}

// putToNext shows that transfers take the team's ranks.
func (s script) putToNext() {
	n, word := len(s.team), s.arena.Word(0)
	s.do(s.Barrier)
	must(s.StartPut(s.ctx, s.Members()[(s.self()+1)%n], word, shmem.AsBytes([]int64{int64(s.world.Rank())})))
	must(s.Quiet(s.ctx))
	s.do(s.Barrier)
	got := shmem.View[int64](word)[0]
	insist(got == int64(s.team[(s.self()+n-1)%n]), "the put came from rank %d in the team %v", got, s.team)
}

func (s script) splitStrided(steps int) {
	n := len(s.team)
	start, stride := s.random.IntN(n), []int{-3, -2, -1, -1, 1, 1, 2, 3}[s.random.IntN(8)]
	var want []int
	for i := start; i >= 0 && i < n; i += stride {
		want = append(want, s.team[i])
	}
	want = want[:len(want)-s.random.IntN(min(len(want), 2))]
	var team *shmem.Heap
	s.do(func(ctx context.Context) (err error) {
		team, err = s.SplitStrided(ctx, start, stride, len(want))
		return err
	})
	s.descend(team, want, steps)
}

func (s script) split2D(steps int) {
	width := 1 + s.random.IntN(len(s.team)+1)
	var wantRow, wantColumn []int
	for i, rank := range s.team {
		if i/width == s.self()/width {
			wantRow = append(wantRow, rank)
		}
		if i%width == s.self()%width {
			wantColumn = append(wantColumn, rank)
		}
	}
	var row, column *shmem.Heap
	s.do(func(ctx context.Context) (err error) {
		row, column, err = s.Split2D(ctx, width)
		return err
	})
	s.descend(row, wantRow, steps)
	s.descend(column, wantColumn, steps)
}

// descend checks a new team's ranks, and runs a script in it.
func (s script) descend(team *shmem.Heap, want []int, steps int) {
	defer func() { must(team.Close()) }()
	s.Heap, s.team, s.random = team.Lane(s.random.IntN(2)), want, rand.New(rand.NewPCG(s.random.Uint64(), uint64(want[0])))
	insist(team.Rank() == s.self(), "the rank in the team %v is %d", want, team.Rank())
	if s.self() < 0 {
		return
	}
	for _, rank := range s.world.Members() {
		inTeam := s.world.Translate(rank, team)
		insist(inTeam == slices.Index(want, rank) && (inTeam < 0 || team.Translate(inTeam, s.world) == rank), "rank %d is %d in the team %v", rank, inTeam, want)
	}
	s.run(steps)
}

// run makes calls of every kind in turn, in a random order. The teams that it splits off make fewer.
func (s script) run(steps int) {
	calls := []func(){
		s.broadcast, s.allGather, s.collect, s.allToAll, s.putToNext,
		func() { reduce[float64](s) }, func() { reduce[float32](s) }, func() { reduce[int64](s) }, func() { reduce[int16](s) }, func() { reduce[uint8](s) },
		func() { s.splitStrided(steps / 5) }, func() { s.split2D(steps / 5) },
	}
	for step := range steps {
		if step%len(calls) == 0 {
			s.random.Shuffle(len(calls), func(i, j int) { calls[i], calls[j] = calls[j], calls[i] })
		}
		calls[step%len(calls)]()
	}
}

func TestCollectivesMatchPlainGo(t *testing.T) {
	if testbed.Real() {
		checkScripts(t, 1, 3)
	} else {
		checkScripts(t, 1, 1, 2, 3, 5)
	}
}

// checkScripts runs count scripts in a heap of each number of members.
func checkScripts(t *testing.T, count uint64, sizes ...int) {
	const most = 40_000
	for _, members := range sizes {
		t.Run(fmt.Sprint(members, " members"), func(t *testing.T) {
			run(t, testbed.Nodes(t, members), 2, scriptHeapSize(most), func(m member) {
				for seed := range count {
					s := newScript(m, 100*seed+uint64(members), most)
					s.run(24)
					must(m.Free(m.ctx, s.arena))
				}
			})
		})
	}
}

// An impatient context is canceled as soon as a call waits on it.
type impatient struct {
	context.Context
	cancel context.CancelFunc
}

func (c impatient) Done() <-chan struct{} {
	c.cancel()
	return c.Context.Done()
}

func newImpatient(parent context.Context) impatient {
	ctx, cancel := context.WithCancel(parent)
	return impatient{ctx, cancel}
}
