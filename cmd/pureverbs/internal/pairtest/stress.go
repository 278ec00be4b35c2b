package pairtest

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/work"
)

// The tests in this file look for races between processors and the device, which no model or emulator has.

const (
	// stressLanes is half of the 16 queue pairs that get a BlueFlame register, since a lone host holds both ends.
	stressLanes    = 8
	threadsPerLane = 2
)

// manyThreads has threads post small requests at the same moment, one to a doorbell, so that mlx5 copies
// each through a BlueFlame register. A copy that is torn, or mixed with another thread's, arrives as wrong data.
func (r *rail) manyThreads(s *stage) error {
	lanes := make([]*lane, stressLanes)
	for i := range lanes {
		var err error
		if lanes[i], err = r.openLane(s, laneConfig{transport: r.reliable, depth: shallowDepth, area: shallowDepth * strideFor(inlineLimit)}); err != nil {
			return err
		}
	}
	return s.repeat(func() error {
		batches := make([]*batch, len(lanes))
		for i, l := range lanes {
			batches[i] = l.blueFlameBatch()
			if err := batches[i].prepare(l); err != nil {
				return err
			}
		}
		each := func(step func(*batch) error) error {
			for _, b := range batches {
				if err := step(b); err != nil {
					return err
				}
			}
			return nil
		}
		return inTurn(s.sync, func() error { return postTogether(batches) },
			func() error { return each((*batch).collect) }, s.sync, func() error { return each((*batch).verify) })
	})
}

// blueFlameBatch has requests of one to four blocks of 64 bytes, which is the most that a register takes.
func (l *lane) blueFlameBatch() *batch {
	const step = 7
	b := &batch{shuffled: true}
	for i := range l.depth {
		size := 1 + i*step
		b.requests = append(b.requests, request{op: work.OpSendImm, size: size, inline: size <= int(l.limits[work.OpSendImm].Inline)})
	}
	return b
}

func postTogether(batches []*batch) error {
	var (
		threads sync.WaitGroup
		ready   atomic.Int64
		errs    = make([]error, len(batches)*threadsPerLane)
	)
	for i := range errs {
		b, part := batches[i/threadsPerLane], i%threadsPerLane
		share := len(b.sends) / threadsPerLane
		threads.Go(func() {
			// A goroutine takes longer to wake than to post its share, so all spin until the last has started.
			ready.Add(1)
			for ready.Load() < int64(len(errs)) {
				runtime.Gosched()
			}
			errs[i] = b.postEach(b.sends[part*share:][:share])
		})
	}
	threads.Wait()
	return errors.Join(errs...)
}

// wholeAtCompletion moves large messages into memory with relaxed ordering. Every batch compares a
// message the moment that its completion is seen, and these take long enough for a late byte to show.
func (r *rail) wholeAtCompletion(s *stage) error {
	l, err := r.openLane(s, laneConfig{transport: r.reliable, depth: shallowDepth, area: fullArea, relaxed: true})
	if err != nil {
		return err
	}
	return s.repeat(func() error {
		for _, op := range []work.Op{work.OpSend, work.OpWriteImm, work.OpRead} {
			if !r.supports(l.transport, op) {
				continue
			}
			size := int(min(l.limits[op].Bytes, largeSize))
			if err := l.exchange(&batch{requests: []request{{op: op, size: size / 16}, {op: op, size: size/4 + 1}, {op: op, size: size - 1}}}); err != nil {
				return err
			}
		}
		return nil
	})
}
