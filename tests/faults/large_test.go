//go:build linux && (amd64 || arm64) && !race

package faults

import (
	"errors"
	"flag"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

var largeRegion = flag.Bool("large-region", false, "on real devices, run the test that locks over 4 GiB")

// An offset from far on would be in the first pages of the region if it were cut to 32 bits.
const far, probeSize = 4 << 30, 300

// In process only a few pages of the region are ever touched. A child keeps it out of the collector's pacing of other tests.
func TestOffsetsBeyond4GiB(t *testing.T) {
	if testbed.Real() && !*largeRegion && testbed.Role() == "" {
		t.Skip("it takes -large-region, 6 GiB of memory, and not the rxe of Linux 6.12")
	}
	testbed.InChild(t, func() {
		a, b := testbed.Pair(t)
		ctx, g := testbed.Context(t), testgroup.Join(t, []*testbed.Node{a}, group.Config{})[0]
		heap, err := keep(shmem.New(ctx, g, far+1<<20))(t)
		expect.OK(t, err)
		block, err := heap.Alloc(ctx, far+1<<19)
		expect.OK(t, err)
		memory := block.Bytes()

		t.Run("shmem", func(t *testing.T) { farInAHeap(t, heap, block) })
		t.Run("qp", func(t *testing.T) { farThroughQP(t, qpLayer.open(t, on(a), on(b)), memory) })
		t.Run("messages", func(t *testing.T) { farThroughMessages(t, messageLayer.open(t, on(a), on(b)), memory) })
		t.Run("group", func(t *testing.T) { farThroughALink(t, g, memory) })
		if string(memory[:1<<20]) != string(make([]byte, 1<<20)) {
			t.Error("something landed at the start of the region")
		}
	})
}

func farInAHeap(t *testing.T, heap *shmem.Heap, block shmem.Block) {
	ctx, got := testbed.Context(t), make([]byte, probeSize)
	for seed, at := range []int{far - probeSize/2, far + 1000} {
		place := block.Slice(at, at+probeSize)
		expect.OK(t, errors.Join(heap.StartPut(ctx, 0, place, testbed.Pattern(probeSize, uint64(seed))), heap.Quiet(ctx), heap.Get(ctx, 0, place, got)))
		testbed.Check(t, block.Bytes()[at:][:probeSize], uint64(seed))
		testbed.Check(t, got, uint64(seed))
	}
	word := block.Word(far/8 + 1000)
	if _, err := heap.Add(ctx, 0, word, 7); err != nil || shmem.View[uint64](word)[0] != 7 {
		t.Errorf("an atomic add left %x: %v", word.Bytes(), err)
	}
}

func farThroughQP(t *testing.T, p *pipe, memory []byte) {
	const at = far + 10_000
	ctx, got, client, server := testbed.Context(t), make([]byte, probeSize), p.sender.(*qp.Conn), p.reader.(*qp.Conn)
	region, err := server.PD().Register(memory, fullAccess)
	expect.OK(t, err)
	remote := region.Remote().Slice(at, len(memory))
	expect.OK(t, errors.Join(client.Write(ctx, remote, testbed.Pattern(probeSize, 2)), client.Read(ctx, remote, got)))
	testbed.Check(t, memory[at:][:probeSize], 2)
	testbed.Check(t, got, 2)

	testbed.Fill(memory[at:][:probeSize], 3)
	expect.OK(t, server.Send(ctx, memory[at:][:probeSize]))
	_, err = client.Recv(ctx, got)
	expect.OK(t, err)
	testbed.Check(t, got, 3)
	expect.Error(t, server.Send(ctx, memory[:far+probeSize]), uverbs.ErrInvalid)
}

func farThroughMessages(t *testing.T, p *pipe, memory []byte) {
	sender, data := p.sender.(*socket.Sender), memory[far+20_000:][:probeSize]
	expect.OK(t, sender.Register(memory))
	testbed.Fill(data, 4)
	p.send = func(data []byte) error { return sender.Send(1, data) }
	expect.OK(t, p.carry(t, data))
	expect.Text(t, sender.Send(2, memory[:far+probeSize]), "larger than the peer's buffers")
}

func farThroughALink(t *testing.T, g *group.Group, memory []byte) {
	const from, written, received = far + 30_000, far + 31_000, far + 32_000
	region, err := g.PD().Register(memory, fullAccess)
	expect.OK(t, err)
	defer region.Close()
	done := make(chan error, 1)
	kind, err := g.NewMessageType("far", group.Handlers{Recv: func(c group.Completion) { done <- c.Err }})
	expect.OK(t, err)
	link, err := g.Connect(testbed.Context(t), 0, group.LinkConfig{})
	expect.OK(t, err)
	testbed.Fill(memory[from:][:probeSize], 5)
	expect.OK(t, errors.Join(
		link.PostRecv(group.Recv{Type: kind, Region: region, Offset: received, Len: probeSize}),
		link.PostWrite(group.Write{Type: kind, Region: region, Offset: from, Len: probeSize, Remote: region.Remote(), RemoteOffset: written}),
		link.PostSend(group.Send{Type: kind, Region: region, Offset: from, Len: probeSize})))
	expect.OK(t, <-done)
	testbed.Check(t, memory[written:][:probeSize], 5)
	testbed.Check(t, memory[received:][:probeSize], 5)
	expect.Error(t, link.PostSend(group.Send{Type: kind, Region: region, Len: far + probeSize}), uverbs.ErrInvalid)
}
