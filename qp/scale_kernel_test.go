//go:build kernel && !race

package qp_test

import (
	"context"
	"runtime"
	"runtime/pprof"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

type footprint struct {
	heap                uint64
	goroutines, threads int
}

func measure() footprint {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return footprint{stats.HeapAlloc, runtime.NumGoroutine(), pprof.Lookup("threadcreate").Count()}
}

func cpuTime(t *testing.T) time.Duration {
	var usage syscall.Rusage
	expect.OK(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// This needs a kernel: the rings of in-process devices are on the heap that it measures.
func TestThousandsOfIdleConnections(t *testing.T) {
	count := 100
	if *thousands {
		count = 2000
	}
	node := testbed.One(t)
	// Both ends are in the one domain, whose buffers do not grow. Probes are off, so that whatever CPU time is left is waste.
	config := qp.Config{Domain: newDomain(t, node, qp.DomainConfig{RecvBuffers: 64}), KeepAlive: -1}
	listener := listen(t, node, config)
	dial(t, node, listener, config)

	before := measure()
	conns := make([]*qp.Conn, 0, count)
	for len(conns) < count {
		client, err := qp.Dial(t.Context(), listener.Addr().String(), config)
		expect.OK(t, err)
		server, err := listener.Accept(t.Context())
		expect.OK(t, err)
		conns = append(conns, client, server)
	}
	after := measure()
	const idleFor = 500 * time.Millisecond
	cpuBefore := cpuTime(t)
	time.Sleep(idleFor)
	busy := cpuTime(t) - cpuBefore

	heapEach := (after.heap - before.heap) / uint64(count)
	t.Logf("%d connections: %d bytes of heap each, %d more goroutines, %d more threads, %v of CPU in %v",
		count, heapEach, after.goroutines-before.goroutines, after.threads-before.threads, busy, idleFor)
	if heapEach > 32<<10 {
		t.Errorf("each takes %d bytes of heap", heapEach)
	}
	const spareGoroutines, spareThreads = 8, 16
	if after.goroutines-before.goroutines > count+spareGoroutines || after.threads-before.threads > spareThreads {
		t.Errorf("from %+v to %+v", before, after)
	}
	if busy > idleFor/2 {
		t.Errorf("idle for %v, they took %v of CPU", idleFor, busy)
	}
	for _, i := range []int{0, count / 2, count - 2} {
		expect.OK(t, conns[i].Send(testbed.Context(t), []byte("awake")))
		wantText(t, conns[i+1], "awake")
	}
}

// A waiter that a probe's completion sent back to polling for good would take a whole CPU.
func TestProbesLeaveWaitersParked(t *testing.T) {
	const conns, interval, idleFor = 2, 250 * time.Millisecond, time.Second
	a, b := testbed.Pair(t)
	config := qp.Config{KeepAlive: interval}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	listener := listen(t, b, config)
	var receives []func() error
	for range conns {
		client, server := dial(t, a, listener, config)
		for _, conn := range []*qp.Conn{client, server} {
			receives = append(receives, background(func() error { _, err := conn.Recv(ctx, nil); return err }))
		}
	}
	runtime.GC()
	before := cpuTime(t)
	time.Sleep(idleFor)
	busy := cpuTime(t) - before
	if t.Logf("%v of CPU in %v", busy, idleFor); busy > idleFor/2 {
		t.Error("that is too much for idle connections")
	}
	cancel()
	for _, received := range receives {
		expect.Error(t, received(), context.Canceled)
	}
}

func TestDefaultsFitAnUnprivilegedProcess(t *testing.T) {
	testbed.InChild(t, func() {
		const limit, nobody = 8 << 20, 65534
		a, b := testbed.Pair(t)
		expect.OK(t, syscall.Setrlimit(unix.RLIMIT_MEMLOCK, &syscall.Rlimit{Cur: limit, Max: limit}))
		expect.OK(t, syscall.Setuid(nobody))
		listener := listen(t, b, qp.Config{})
		// This process pays for both ends of the eight.
		for range 8 {
			client, server := dial(t, a, listener, qp.Config{})
			remote := alloc(t, server.PD(), 4096, everyRight).Remote()
			expect.OK(t, client.Send(testbed.Context(t), make([]byte, 20_000)))
			expect.OK(t, client.Read(testbed.Context(t), remote, make([]byte, 4096)))
		}
		_, err := qp.Loopback(on(a, qp.Config{MaxMessage: 1 << 20}))
		expect.Error(t, err, uverbs.ErrMemlock, "receive buffers", "ulimit -l")
	})
}
