// Halo spreads heat along a rod that is cut into one piece for each member. In every
// step, each member puts its two end cells into its neighbours' halos. Rank 0 prints a
// checksum of the whole rod, which is the same for any number of members.
//
//	halo                                    four members in this process
//	srun -n 8 halo                          eight members under Slurm; likewise mpirun
//	halo -members a:7000,b:7000 -rank 0     one member of two
package main

import (
	"context"
	"flag"
	"fmt"
	"math"

	"github.com/pureverbs/pureverbs/examples/internal/launch"
	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/shmem"
)

func main() {
	cells, steps := flag.Int("cells", 1000, "cells in the rod"), flag.Int("steps", 100, "steps of time")
	launch.Main(func(ctx context.Context, g *group.Group) error {
		checksum, err := simulate(ctx, g, *cells, *steps)
		if err == nil && g.Rank() == 0 {
			fmt.Printf("%d cells after %d steps: checksum %016x\n", *cells, *steps, checksum)
		}
		return err
	})
}

func initialHeat(cell int) float64 { return float64(cell * 37 % 101) }

// diffuse computes one step. Both slices have a halo cell at each end.
func diffuse(next, now []float64) {
	for i := 1; i < len(now)-1; i++ {
		next[i] = (now[i-1] + now[i] + now[i] + now[i+1]) / 4
	}
}

// checksum depends on every bit and its place, and adds up over the pieces of a rod.
func checksum(first int, cells []float64) (sum uint64) {
	for i, heat := range cells {
		sum += math.Float64bits(heat) * uint64(2*(first+i)+1)
	}
	return sum
}

// The words of a member's block. The halos alternate with the steps, because a
// neighbour can be one step ahead.
const (
	leftHalos   = 0 // and 1
	rightHalos  = 2 // and 3
	leftSignal  = 4
	rightSignal = 5
	totalWord   = 6
	words       = 7
)

func simulate(ctx context.Context, g *group.Group, cells, steps int) (uint64, error) {
	rank, members := g.Rank(), len(g.Members())
	if cells < members {
		return 0, fmt.Errorf("%d cells are too few for %d members", cells, members)
	}
	heap, err := shmem.New(ctx, g, 8*words)
	if err != nil {
		return 0, err
	}
	defer heap.Close()
	block, err := heap.Alloc(ctx, 8*words)
	if err != nil {
		return 0, err
	}

	first, count := rank*cells/members, (rank+1)*cells/members-rank*cells/members
	now, next := make([]float64, count+2), make([]float64, count+2)
	for i := range count {
		now[1+i] = initialHeat(first + i)
	}
	// A side is a neighbour: the cell that goes to it, the one that comes from it, and the words for each.
	type side struct{ rank, edge, halo, theirHalos, theirSignal, ourHalos, ourSignal int }
	var sides []side
	if rank > 0 {
		sides = append(sides, side{rank - 1, 1, 0, rightHalos, rightSignal, leftHalos, leftSignal})
	}
	if rank < members-1 {
		sides = append(sides, side{rank + 1, count, count + 1, leftHalos, leftSignal, rightHalos, rightSignal})
	}

	for step := range steps {
		for _, s := range sides {
			edge := shmem.AsBytes(now[s.edge : s.edge+1])
			if err := heap.PutSignal(ctx, s.rank, block.Word(s.theirHalos+step%2), edge, block.Word(s.theirSignal), shmem.SignalAdd, 1); err != nil {
				return 0, err
			}
		}
		for _, s := range sides {
			if _, err := heap.WaitUntil(ctx, block.Word(s.ourSignal), func(puts uint64) bool { return puts > uint64(step) }); err != nil {
				return 0, err
			}
			now[s.halo] = shmem.View[float64](block)[s.ourHalos+step%2]
		}
		diffuse(next, now)
		now, next = next, now
	}

	total := shmem.View[uint64](block.Word(totalWord))
	total[0] = checksum(first, now[1:count+1])
	if err := shmem.AllReduce[uint64](ctx, heap, block.Word(totalWord), shmem.Sum); err != nil {
		return 0, err
	}
	return total[0], nil
}
