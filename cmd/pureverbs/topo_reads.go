package main

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/internal/numa"
	"github.com/pureverbs/pureverbs/internal/progress"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	topoProbeMemory = 4 << 10
	topoLoadRead    = 256 << 10
	topoLoadDepth   = 4
)

// A selfReader reads from the first half of some memory to the second, over a
// queue pair that is connected to itself.
type selfReader struct {
	qp   *uverbs.QP
	cq   *uverbs.CQ
	read work.Send
}

// newSelfReader returns a reader of size bytes. Closing pd and cq closes it.
func newSelfReader(pd *uverbs.PD, cq *uverbs.CQ, memory []byte, size int) (*selfReader, error) {
	region, err := pd.Register(memory, uverbs.LocalWrite|uverbs.RemoteRead)
	if err != nil {
		return nil, err
	}
	qp, err := pd.NewQP(uverbs.QPConfig{SendCQ: cq, SendDepth: topoLoadDepth, RecvDepth: 1})
	if err != nil {
		return nil, err
	}
	half := len(memory) / 2
	read := work.Send{Op: work.OpRead, Local: []work.SGE{region.Slice(half, half+size)}, Remote: region.Remote()}
	return &selfReader{qp, cq, read}, qp.Connect(qp.Endpoint(), uverbs.ConnectConfig{})
}

// timeRead polls and never parks, since waking up would cost more than a read.
func (r *selfReader) timeRead(ctx context.Context) (time.Duration, error) {
	const pollsPerLook = 1024
	var done [1]work.Completion
	start := time.Now()
	_, err := r.qp.PostSend(r.read)
	for polls := 1; err == nil; polls++ {
		var n int
		n, err = r.cq.Poll(done[:])
		if n > 0 {
			return time.Since(start), cmp.Or(done[0].Err(), context.Cause(ctx))
		}
		if polls%pollsPerLook == 0 && err == nil {
			err = context.Cause(ctx)
		}
	}
	return 0, err
}

// startLoad keeps the queue full, and calls fail if it cannot. It returns once
// data is moving. stop ends it, and gives the bytes that were read.
func (r *selfReader) startLoad(ctx context.Context, fail func(error)) (stop func() int64) {
	ctx, cancel := context.WithCancel(ctx)
	var (
		bytes int64
		err   error
		done  [1]work.Completion
	)
	replaceOne := func() {
		if _, err = r.cq.Wait(ctx, done[:]); err == nil {
			err = cmp.Or(done[0].Err(), ctx.Err())
		}
		if err == nil {
			bytes += topoLoadRead
			_, err = r.qp.PostSend(r.read)
		}
	}
	if _, err = r.qp.PostSend(slices.Repeat([]work.Send{r.read}, topoLoadDepth)...); err == nil {
		replaceOne()
	}
	total := make(chan int64)
	go func() {
		for err == nil {
			replaceOne()
		}
		if ctx.Err() == nil {
			fail(err)
		}
		total <- bytes
	}()
	return func() int64 { cancel(); return <-total }
}

// measure makes its queues on the node too, so that their rings are there.
func (l *nodeLatency) measure(ctx context.Context, dev *uverbs.Device, node numa.Node, options topoOptions, bar *progress.Bar) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	return node.Run(topoProbeMemory+2*topoLoadRead, func(memory []byte) (err error) {
		pd, err := dev.NewPD()
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, pd.Close()) }() // before the memory goes
		// The CQs are small, and go with the device.
		reader := func(memory []byte, size int) (*selfReader, error) {
			cq, err := dev.NewCQ(uverbs.CQConfig{Size: 2 * topoLoadDepth, Spin: -1})
			if err != nil {
				return nil, err
			}
			return newSelfReader(pd, cq, memory, size)
		}
		probe, err := reader(memory[:topoProbeMemory], 1)
		if err != nil {
			return err
		}
		if options.load {
			load, err := reader(memory[topoProbeMemory:], topoLoadRead)
			if err != nil {
				return err
			}
			stop := load.startLoad(ctx, fail)
			defer func() { l.LoadBytes = stop() }()
		}
		times := make([]time.Duration, options.reads)
		warmUp := min(options.reads/10+1, 100)
		for i := -warmUp; i < len(times); i++ {
			elapsed, err := probe.timeRead(ctx)
			if err != nil {
				return err
			}
			if i >= 0 {
				times[i] = elapsed
				bar.Add(1)
			}
		}
		l.summarize(times)
		return nil
	})
}
