package shmem_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"sync"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/shmem"
)

// Six members form a grid of two rows. Each row adds up its members' numbers, and each column then gathers the rows' sums.
func ExampleHeap_Split2D() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx, members := context.Background(), map[int]string{}
	for rank := range 6 {
		members[rank] = fmt.Sprintf("10.0.0.%d:7000", rank+1)
	}
	// On real hardware each member is a process, and needs no Device.
	var fabric rdmatest.Fabric
	defer fabric.Close()
	var running sync.WaitGroup
	for rank, addr := range members {
		device := fabric.NewDevice(netip.MustParseAddrPort(addr).Addr())
		running.Go(func() {
			g, err := group.Join(ctx, group.Config{Rank: rank, Members: members, Device: device})
			check(err)
			defer g.Close()
			heap, err := shmem.New(ctx, g, 4096)
			check(err)
			sums, err := heap.Alloc(ctx, 2*8)
			check(err)

			row, column, err := heap.Split2D(ctx, 3)
			check(err)
			mine := sums.Word(column.Rank())
			shmem.View[int64](mine)[0] = int64(rank)
			check(shmem.AllReduce[int64](ctx, row, mine, shmem.Sum))
			check(column.AllGather(ctx, sums, mine))

			if rank == 0 {
				fmt.Println(shmem.View[int64](sums))
			}
		})
	}
	running.Wait()
	// Output: [3 12]
}
