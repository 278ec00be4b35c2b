//go:build kernel

package bench

import (
	"bytes"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// poolBlocks is the size of each side's memory. A longer lap goes over it several times.
const poolBlocks = 1024

// newTransferSide builds every batch anew in each lap. No two blocks are adjacent on both sides, so none is merged.
func newTransferSide(t testing.TB, node *testbed.Node, op work.Op, load traffic) side {
	ctx, count := t.Context(), load.batches*load.blocks
	newEngine := func(name string) (*transfer.Engine, *transfer.Segment) {
		// Pings are a cost for each second and not for each block, and the clock of an idle guest jumps.
		engine, err := transfer.New(transfer.Config{Devices: []*uverbs.Device{node.Device}, Timeout: time.Hour})
		expect.OK(t, err)
		t.Cleanup(func() { expect.OK(t, engine.Close()) })
		segment, err := engine.Alloc(name, poolBlocks*blockSize, transfer.AnyNode, uverbs.RemoteRead|uverbs.RemoteWrite)
		expect.OK(t, err)
		return engine, segment
	}
	client, near := newEngine("")
	server, far := newEngine("far")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	go server.Serve(listener) //nolint:errcheck // it ends with the engine

	batches, remotes := make([]*transfer.Batch, load.batches), make([]*transfer.RemoteSegment, load.batches)
	var peers []*transfer.Peer
	for first := range load.peers {
		peer, err := client.Dial(ctx, listener.Addr().String())
		expect.OK(t, err)
		remote, err := peer.Open(ctx, "far")
		expect.OK(t, err)
		peers = append(peers, peer)
		for i := first; i < load.batches; i += load.peers {
			batches[i], remotes[i] = peer.NewBatch(), remote
		}
	}
	order, here, there := rand.New(rand.NewPCG(1, 0)).Perm(poolBlocks), make([]int, count), make([]int, count)
	for i := range count {
		here[i], there[i] = order[i%poolBlocks], poolBlocks-1-i%poolBlocks
	}
	testbed.Fill(map[work.Op]*transfer.Segment{work.OpWrite: near, work.OpRead: far}[op].Bytes(), 1)

	build := func(b *transfer.Batch, remote *transfer.RemoteSegment, here, there []int) {
		switch {
		case load.paged:
			b.WritePages(remote.Slice(0, remote.Len()), there, near.Slice(0, near.Len()), here, blockSize)
		case op == work.OpRead:
			for i, block := range here {
				b.Read(near.Slice(block*blockSize, (block+1)*blockSize), remote.Slice(there[i]*blockSize, (there[i]+1)*blockSize))
			}
		default:
			for i, block := range here {
				b.Write(remote.Slice(there[i]*blockSize, (there[i]+1)*blockSize), near.Slice(block*blockSize, (block+1)*blockSize))
			}
		}
	}
	run := func() error {
		for i, b := range batches {
			if err := b.Reset(); err != nil {
				return err
			}
			build(b, remotes[i], here[i*load.blocks:][:load.blocks], there[i*load.blocks:][:load.blocks])
			if err := b.Submit(); err != nil {
				return err
			}
		}
		for _, b := range batches {
			if err := b.Wait(ctx); err != nil {
				return err
			}
		}
		return nil
	}
	return &callSide{count: count, run: run, check: func(t testing.TB, laps int) {
		var moved uint64
		for _, peer := range peers {
			moved += peer.Rails()[0].Bytes
		}
		if want := uint64(laps * count * blockSize); moved != want {
			t.Errorf("the rails have moved %d bytes, want %d", moved, want)
		}
		for i := range poolBlocks {
			if !bytes.Equal(near.Bytes()[here[i]*blockSize:][:blockSize], far.Bytes()[there[i]*blockSize:][:blockSize]) {
				t.Fatalf("block %d has not arrived", i)
			}
		}
	}}
}
