package faults

import (
	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/uverbs"
)

// asMembers runs play for each member of a group. Unless the scenario has armed the trial, that happens once all have joined.
func (r *trial) asMembers(play func(*group.Group)) {
	var members []func()
	for rank, config := range testgroup.Configs(r.nodes, group.Config{Mode: group.Interrupt, Logger: r.logger()}) {
		config.Device = r.devices[rank]
		members = append(members, func() {
			g := must(group.Join(r.meeting, config))(r, "join")
			defer r.close(g)
			r.must("barrier", g.Barrier(r.ctx))
			r.arm()
			play(g)
			r.must("barrier", g.Barrier(r.ctx))
		})
	}
	r.together(members...)
}

func (r *trial) openAll() {
	for node := range r.nodes {
		r.open(node)
	}
}

func playLink(r *trial) {
	r.openAll()
	r.arm()
	r.asMembers(func(g *group.Group) {
		region := must(g.PD().Alloc(2*half, fullAccess))(r, "allocate")
		copy(region.Bytes(), greeting)
		must(g.Exchange(r.ctx, nil, region))(r, "exchange")
		link := must(g.Connect(r.ctx, 1-g.Rank(), group.LinkConfig{SendDepth: 4, RecvDepth: 4}))(r, "")
		task := g.NewTask().Recv(link, group.Recv{Region: region, Offset: half, Len: half}).
			Send(link, group.Send{Region: region, Len: len(greeting)}).Wait(link.SendQueue(), 1).Wait(link.RecvQueue(), 1)
		r.must("", task.Post())
		select {
		case <-task.Done():
			r.must("", task.Err())
			r.same(region.Bytes()[half:][:len(greeting)], greeting)
		case <-r.ctx.Done():
		}
	})
}

func playMulticast(r *trial) {
	r.openAll()
	r.asMembers(func(g *group.Group) {
		cast := must(g.NewMulticast(r.ctx, group.MulticastConfig{BlockSize: 16 << 10}))(r, "multicast")
		defer r.close(cast)
		if g.Rank() == 0 {
			r.must("multicast", cast.Send(r.ctx, bulk))
		} else {
			r.same(must(cast.Recv(r.ctx, nil))(r, "multicast"), bulk)
		}
	})
}

func playHeap(r *trial) {
	r.openAll()
	r.asMembers(func(g *group.Group) {
		heap := must(shmem.New(r.ctx, g, 64<<10))(r, "heap")
		defer r.close(heap)
		block, other := must(heap.Alloc(r.ctx, 2*half))(r, "alloc"), 1-g.Rank()
		flag := block.Slice(half, half+8)
		r.must("put", heap.PutSignal(r.ctx, other, block, greeting, flag, shmem.SignalAdd, 1))
		must(heap.WaitUntil(r.ctx, flag, func(value uint64) bool { return value == 1 }))(r, "wait")
		r.same(block.Bytes()[:len(greeting)], greeting)
		fetched := must(g.PD().Alloc(len(greeting), uverbs.LocalWrite))(r, "allocate").Bytes()
		r.must("get", heap.StartGet(r.ctx, other, block, fetched))
		r.must("", heap.Quiet(r.ctx))
		r.same(fetched, greeting)
		r.must("barrier", heap.Barrier(r.ctx))
		r.must("reduce", shmem.AllReduce[uint64](r.ctx, heap, flag, shmem.Sum))
		r.must("free", heap.Free(r.ctx, block))
	})
}
