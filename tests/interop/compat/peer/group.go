package main

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/pureverbs/pureverbs/group"
)

// A member is one rank of a group, in which the ranks also form a ring.
type member struct {
	*group.Group
	size           int
	next, previous int
}

func runGroup(rank int, addrs []string) {
	size := len(addrs)
	m := member{size: size, next: (rank + 1) % size, previous: (rank + size - 1) % size}
	scenario("group Join and Add", func(ctx context.Context) { m.Group = join(ctx, rank, addrs) })
	scenario("group links", m.useLinks)
	for _, algorithm := range []group.Algorithm{group.BinomialPipeline, group.Chain, group.Tree, group.Sequential} {
		scenario(fmt.Sprint("multicast ", algorithm), func(ctx context.Context) { m.multicast(ctx, algorithm) })
	}
	scenario("shmem", m.useHeap)
	scenario("group Close", m.leave)
}

// join makes a group of all but the last rank, and then adds that.
func join(ctx context.Context, rank int, addrs []string) *group.Group {
	last, members := len(addrs)-1, maps.Collect(slices.All(addrs))
	if rank != last {
		delete(members, last)
	}
	g := must(group.Join(ctx, group.Config{Rank: rank, Members: members, Lanes: 2, QP: patient}))
	if rank != last {
		check(g.Add(ctx, last, addrs[last]))
	}
	check(g.Barrier(ctx))
	return g
}

// useLinks has every two members write to each other, and then send.
func (m member) useLinks(ctx context.Context) {
	const size = 10_000
	const outgoing, received, written = 0, size, 2 * size // offsets
	region := must(m.PD().Alloc(3*size, everyAccess))
	part := func(offset int) []byte { return region.Bytes()[offset : offset+size] }
	copy(part(outgoing), pattern(size, m.Rank(), 0))
	regions := must(m.Exchange(ctx, nil, region))
	completions := make(chan group.Completion, 3)
	report := func(c group.Completion) { completions <- c }
	kind := must(m.NewMessageType("all", group.Handlers{Send: report, Recv: report, Write: report}))

	for first := range m.size {
		for second := range first {
			if m.Rank() == first || m.Rank() == second {
				other := first + second - m.Rank()
				link := must(m.Connect(ctx, other, group.LinkConfig{Name: "link", Prepare: func(link *group.Link) error {
					return link.PostRecv(group.Recv{Type: kind, ID: 1, Region: region, Offset: received, Len: size})
				}}))
				check(link.PostWrite(group.Write{Type: kind, Region: region, Len: size, Remote: regions[other], RemoteOffset: written}))
				check(link.PostSend(group.Send{Type: kind, Region: region, Len: size, Imm: uint32(100 + m.Rank())}))
				for range cap(completions) {
					c := <-completions
					check(c.Err)
					if c.ID == 1 {
						equal("Imm", c.Imm, uint32(100+other))
					}
				}
				wantPattern(part(received), size, other, 0)
				wantPattern(part(written), size, other, 0)
				m.closeLink(ctx, link)
			}
			check(m.Barrier(ctx))
		}
	}
}

// closeLink has the lower rank close a link, and the other hear of it.
func (m member) closeLink(ctx context.Context, link *group.Link) {
	must(m.Exchange(ctx, []int{m.Rank(), link.Rank()}, nil))
	if m.Rank() > link.Rank() {
		<-link.Done()
		wantError(link.Err(), group.ErrPeerClosed)
	}
	check(link.Close())
}

func (m member) multicast(ctx context.Context, algorithm group.Algorithm) {
	const block = 16 << 10
	cast := must(m.NewMulticast(ctx, group.MulticastConfig{Algorithm: algorithm, BlockSize: block}))
	for i, size := range []int{0, 100, block, 9*block + 1} {
		if m.Rank() == cast.Root() {
			check(cast.Send(ctx, pattern(size, cast.Root(), i)))
		} else {
			wantPattern(must(cast.Recv(ctx, nil)), size, cast.Root(), i)
		}
	}
	if m.Rank() != cast.Root() {
		_, err := cast.NextSize(ctx)
		wantError(err, io.EOF)
	}
	check(cast.Close())
	check(m.Barrier(ctx))
}

// leave has rank 0 go first, which the others must not take for a failure.
func (m member) leave(ctx context.Context) {
	if m.Rank() != 0 {
		wantError(m.Barrier(ctx), group.ErrLeft)
		check(m.Err())
		check(m.Remove(0))
		must(m.Exchange(ctx, nil, nil))
	}
	check(m.Close())
}
