// Counter counts the primes below a limit. The members share the work through a counter at
// rank 0, from which each, rank 0 too, atomically draws the next range to test.
//
//	counter                                    four members in this process
//	mpirun -n 8 counter                        eight members under MPI; likewise srun
//	counter -members a:7000,b:7000 -rank 0     one member of two
package main

import (
	"context"
	"flag"
	"fmt"

	"github.com/pureverbs/pureverbs/examples/internal/launch"
	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/shmem"
)

func main() {
	limit := flag.Uint64("below", 100_000, "count the primes below this")
	launch.Main(func(ctx context.Context, g *group.Group) error {
		primes, err := countPrimes(ctx, g, *limit)
		if err == nil && g.Rank() == 0 {
			fmt.Printf("%d primes below %d\n", primes, *limit)
		}
		return err
	})
}

func isPrime(n uint64) bool {
	for divisor := uint64(2); divisor*divisor <= n; divisor++ {
		if n%divisor == 0 {
			return false
		}
	}
	return n >= 2
}

func countPrimes(ctx context.Context, g *group.Group, limit uint64) (uint64, error) {
	const rangeSize = 500
	heap, err := shmem.New(ctx, g, 16)
	if err != nil {
		return 0, err
	}
	defer heap.Close()
	block, err := heap.Alloc(ctx, 16)
	if err != nil {
		return 0, err
	}
	counter, found := block.Word(0), block.Word(1)

	primes := shmem.View[uint64](found)
	for {
		start, err := heap.Add(ctx, 0, counter, rangeSize)
		if err != nil {
			return 0, err
		}
		if start >= limit {
			break
		}
		for n := start; n < min(start+rangeSize, limit); n++ {
			if isPrime(n) {
				primes[0]++
			}
		}
	}
	err = shmem.AllReduce[uint64](ctx, heap, found, shmem.Sum)
	return primes[0], err
}
