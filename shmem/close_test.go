package shmem_test

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A watched context reports when a call first parks on it.
type watched struct {
	context.Context
	looks   int
	waiting chan struct{}
}

func (w *watched) Done() <-chan struct{} {
	w.looks++
	if w.looks == 1 {
		close(w.waiting)
	}
	return nil
}

func TestCloseWakesACollective(t *testing.T) {
	run(t, testbed.Nodes(t, 2), 1, 64, func(m member) {
		heap := value(shmem.New(m.ctx, m.group, 64))
		ctx, ended := &watched{Context: context.WithoutCancel(m.ctx), waiting: make(chan struct{})}, make(chan error, 1)
		if m.rank == 0 {
			go func() { ended <- heap.Barrier(ctx) }()
			<-ctx.waiting
			must(heap.Close())
			select {
			case err := <-ended:
				expectError(err, uverbs.ErrClosed, "barrier: the heap is closed")
			case <-m.ctx.Done():
				must(errors.New("the barrier still waits"))
			}
		}
		m.barrier()
		must(heap.Close())
	})
}

func TestCloseAmidTransfersLeavesTheGroupWhole(t *testing.T) {
	const size = 128 << 10
	run(t, testbed.Nodes(t, 1), 1, 64, func(m member) {
		for range 5 {
			heap := value(shmem.New(m.ctx, m.group, size))
			block := value(heap.Alloc(m.ctx, size))
			var busy sync.WaitGroup
			busy.Add(2)
			ended := make(chan error, 2)
			for i, put := range []func(context.Context, int, shmem.Block, []byte) error{heap.Put, heap.StartPut} {
				go func() {
					half, data := block.Slice(i*size/2, (i+1)*size/2), make([]byte, size/2)
					err := put(m.ctx, 0, half, data)
					for busy.Done(); err == nil; {
						err = put(m.ctx, 0, half, data)
					}
					ended <- err
				}()
			}
			busy.Wait()
			must(heap.Close())
			expectError(<-ended, uverbs.ErrClosed, "the heap is closed")
			expectError(<-ended, uverbs.ErrClosed, "the heap is closed")
			must(m.group.Err())
		}
	})
}
