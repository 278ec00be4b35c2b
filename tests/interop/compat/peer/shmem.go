package main

import (
	"context"

	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/uverbs"
)

// useHeap shows that all members lay out a heap alike, and agree on its collectives.
func (m member) useHeap(ctx context.Context) {
	const size = 30_001
	heap := must(shmem.New(ctx, m.Group, 1<<20))
	hole, words := must(heap.Alloc(ctx, 1000)), must(heap.Alloc(ctx, 16))
	check(heap.Free(ctx, hole))
	numbers, data := must(heap.Alloc(ctx, 800)), must(heap.Alloc(ctx, size))
	signal, counter := words.Word(0), words.Word(1)

	check(heap.Lane(1).PutSignal(ctx, m.next, data, pattern(size, m.Rank(), 0), signal, shmem.SignalSet, 7))
	must(heap.WaitUntil(ctx, signal, func(value uint64) bool { return value == 7 }))
	wantPattern(data.Bytes(), size, m.previous, 0)
	must(heap.Add(ctx, 0, counter, 1))
	check(heap.Barrier(ctx))
	equal("the counter", must(heap.Fetch(ctx, 0, counter)), uint64(m.size))

	check(heap.StartPut(ctx, m.next, data, pattern(size, m.Rank(), 1)))
	check(heap.Fence(ctx))
	back := make([]byte, size)
	check(heap.Get(ctx, m.next, data, back))
	wantPattern(back, size, m.Rank(), 1)
	check(heap.Barrier(ctx))

	const root = 1
	copy(data.Bytes(), pattern(size, m.Rank(), 2))
	check(heap.Broadcast(ctx, root, data))
	wantPattern(data.Bytes(), size, root, 2)

	mine := shmem.View[int64](numbers)
	for i := range mine {
		mine[i] = int64(i << m.Rank())
	}
	check(shmem.AllReduce[int64](ctx, heap, numbers, shmem.Sum))
	for i, sum := range mine {
		equal("a sum", sum, int64(i<<m.size-i))
	}
	for _, count := range []int{1, 128, 129, 50_001} {
		m.reduceInOrder(ctx, heap, count)
	}
	for root, size := range []int{1024, 1025, 1} {
		copy(data.Bytes(), pattern(size, m.Rank(), 3))
		check(heap.Broadcast(ctx, root, data.Slice(0, size)))
		wantPattern(data.Bytes()[:size], size, root, 3)
	}

	// A mistake is an error for members of both builds, and leaves the heap usable.
	_, err := heap.Alloc(ctx, 8+m.Rank())
	wantError(err, uverbs.ErrInvalid)
	for refuser := range 2 {
		block := numbers
		if m.Rank() == refuser {
			block = shmem.Block{}
		}
		wantError(shmem.AllReduce[int64](ctx, heap, block, shmem.Sum), uverbs.ErrInvalid)
	}
	check(heap.Barrier(ctx))
	check(heap.Close())
}

// reduceInOrder adds numbers whose sum depends on the order of the additions.
func (m member) reduceInOrder(ctx context.Context, heap *shmem.Heap, count int) {
	of := func(rank, i int) float64 { return 1 / float64(3*i+rank+1) }
	block := must(heap.Alloc(ctx, 8*count))
	mine := shmem.View[float64](block)
	for i := range mine {
		mine[i] = of(m.Rank(), i)
	}
	check(shmem.AllReduce[float64](ctx, heap, block, shmem.Sum))
	for i, sum := range mine {
		want := 0.0
		for rank := range m.size {
			want += of(rank, i)
		}
		equal("a sum", sum, want)
	}
	check(heap.Free(ctx, block))
}
