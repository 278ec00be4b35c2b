//go:build kernel

package bench

import (
	"context"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// BenchmarkWake reports the median time from a post until a goroutine that has long
// been in Wait returns. It needs two CPUs, and so the wall clock.
func BenchmarkWake(b *testing.B) {
	procs := runtime.GOMAXPROCS(0)
	defer runtime.GOMAXPROCS(procs)
	for _, waiter := range []struct {
		name string
		spin time.Duration
	}{{"parked", 0}, {"polling", math.MaxInt64}} {
		for _, others := range []struct {
			name        string
			busy, procs int
		}{{"idle", 0, procs}, {"every-P-busy", procs, procs}, {"one-P-spare", procs, procs + 1}} {
			b.Run(waiter.name+"/"+others.name, func(b *testing.B) {
				runtime.GOMAXPROCS(others.procs)
				b.ReportMetric(timeWakes(b, waiter.spin, others.busy)/1000, "µs/wake")
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}

// timeWakes posts from a goroutine that is one of the busy ones, if there are any.
func timeWakes(b *testing.B, spin time.Duration, busy int) float64 {
	const samples, gap = 15, 3 * time.Millisecond
	device := testbed.One(b).Device
	pd, err := device.NewPD()
	expect.OK(b, err)
	cq, err := device.NewCQ(uverbs.CQConfig{Spin: spin})
	expect.OK(b, err)
	queue := newPair(b, pd, uverbs.QPConfig{SendCQ: cq}, false).sender

	var (
		running sync.WaitGroup
		over    atomic.Bool
		wokeAt  atomic.Pointer[time.Time]
	)
	ctx, cancel := context.WithCancel(b.Context())
	defer running.Wait()
	defer over.Store(true)
	defer cancel()
	for range busy - 1 {
		running.Go(func() {
			for !over.Load() {
			}
		})
	}
	running.Go(func() {
		for done := make([]work.Completion, 1); ; wokeAt.Store(new(time.Now())) {
			if _, err := cq.Wait(ctx, done); err != nil {
				return
			}
		}
	})
	until := func(happened func() bool) {
		for !happened() {
			if busy == 0 {
				time.Sleep(time.Millisecond)
			}
		}
	}

	var delays []float64
	for b.Loop() {
		for range samples {
			start := time.Now()
			until(func() bool { return time.Since(start) > gap })
			wokeAt.Store(nil)
			start = time.Now()
			_, err := queue.PostSend(work.Send{Op: work.OpWrite})
			expect.OK(b, err)
			until(func() bool { return wokeAt.Load() != nil })
			delays = append(delays, float64(wokeAt.Load().Sub(start)))
		}
	}
	return median(delays)
}
