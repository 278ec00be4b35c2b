package group_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"sync"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// onThreeNodes runs a program once for each member, on in-process devices. Real
// members are processes on machines of their own, and need not name a Device.
func onThreeNodes(program func(context.Context, *group.Group)) {
	ctx, fabric := context.Background(), new(rdmatest.Fabric)
	members := map[int]string{0: "10.0.0.1:7000", 1: "10.0.0.2:7000", 2: "10.0.0.3:7000"}
	var nodes sync.WaitGroup
	for rank, addr := range members {
		device := fabric.NewDevice(netip.MustParseAddrPort(addr).Addr())
		nodes.Go(func() {
			g := must(group.Join(ctx, group.Config{Rank: rank, Members: members, Device: device}))
			program(ctx, g)
			check(g.Barrier(ctx))
			check(g.Close())
		})
	}
	nodes.Wait()
	check(fabric.Close())
}

func Example() {
	onThreeNodes(func(ctx context.Context, g *group.Group) {
		multicast := must(g.NewMulticast(ctx, group.MulticastConfig{}))
		if g.Rank() == multicast.Root() {
			check(multicast.Send(ctx, []byte("hello, all")))
		} else {
			fmt.Printf("%d got %s\n", g.Rank(), must(multicast.Recv(ctx, nil)))
		}
	})
	// Unordered output:
	// 1 got hello, all
	// 2 got hello, all
}

// Start this program with `srun -n 8`, `mpirun -n 8` or another launcher.
func ExampleJoinEnv() {
	ctx := context.Background()
	g := must(group.JoinEnv(ctx, group.Config{}))
	fmt.Println("rank", g.Rank(), "of", len(g.Members()), "uses", g.PD().Device().Name())
	check(g.Barrier(ctx))
	check(g.Close())
}

// Members 0 and 1 greet each other.
func ExampleGroup_Connect() {
	onThreeNodes(func(ctx context.Context, g *group.Group) {
		if g.Rank() == 2 {
			return
		}
		peer, region := 1-g.Rank(), must(g.PD().Alloc(200, uverbs.LocalWrite))
		copy(region.Bytes()[100:], "hello")

		arrived := make(chan group.Completion, 1)
		greeting := must(g.NewMessageType("greeting", group.Handlers{Recv: func(c group.Completion) { arrived <- c }}))
		link := must(g.Connect(ctx, peer, group.LinkConfig{Prepare: func(link *group.Link) error {
			return link.PostRecv(group.Recv{Type: greeting, ID: 7, Region: region, Len: 100})
		}}))
		check(link.PostSend(group.Send{Type: group.Ignored, Region: region, Offset: 100, Len: 5, Imm: 42}))

		c := <-arrived
		check(c.Err)
		fmt.Printf("receive %d has %s and %d from %d\n", c.ID, region.Bytes()[:c.Len], c.Imm, c.Rank)
	})
	// Unordered output:
	// receive 7 has hello and 42 from 0
	// receive 7 has hello and 42 from 1
}

// Member 1 forwards each word from member 0 to member 2 as it arrives.
func ExampleTask() {
	const words, size = 3, 4
	onThreeNodes(func(ctx context.Context, g *group.Group) {
		region := must(g.PD().Alloc(words*size, uverbs.LocalWrite))
		postReceives := func(kind group.MessageType) group.LinkConfig {
			return group.LinkConfig{Prepare: func(link *group.Link) error {
				for i := range words {
					check(link.PostRecv(group.Recv{Type: kind, ID: uint64(i), Region: region, Offset: i * size, Len: size}))
				}
				return nil
			}}
		}
		switch g.Rank() {
		case 0:
			copy(region.Bytes(), "one two six ")
			out := must(g.Connect(ctx, 1, group.LinkConfig{}))
			for i := range words {
				check(out.PostSend(group.Send{Region: region, Offset: i * size, Len: size}))
			}
		case 1:
			in, out := must(g.Connect(ctx, 0, postReceives(group.Ignored))), must(g.Connect(ctx, 2, group.LinkConfig{Managed: true}))
			task := g.NewTask()
			for i := range words {
				task.Send(out, group.Send{Region: region, Offset: i * size, Len: size}).Wait(in.RecvQueue(), 1).EnableSend(out, 1)
			}
			check(task.Post())
		case 2:
			var arrivals sync.WaitGroup
			arrivals.Add(words)
			word := must(g.NewMessageType("word", group.Handlers{Recv: func(c group.Completion) {
				check(c.Err)
				fmt.Printf("%q from %d\n", region.Bytes()[c.ID*size:][:c.Len], c.Rank)
				arrivals.Done()
			}}))
			must(g.Connect(ctx, 1, postReceives(word)))
			arrivals.Wait()
		}
	})
	// Output:
	// "one " from 1
	// "two " from 1
	// "six " from 1
}
