//go:build kernel

package bench

import (
	"context"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	messageSize = 8
	warmUp      = 320 // writes, which go round every ring more than once
)

// A network is connections on one device, whose two ends share a Domain, as the queue pairs of request_bench.c share a CQ.
type network struct {
	config   qp.Config
	listener *qp.Listener
	target   *uverbs.MR
	conns    []*qp.Conn
}

func newNetwork(t testing.TB, node *testbed.Node, keepAlive time.Duration) *network {
	domain, err := qp.NewDomain(node.Device, qp.DomainConfig{})
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, domain.Close()) })
	n := &network{config: qp.Config{Domain: domain, KeepAlive: keepAlive}}
	n.listener, err = qp.Listen(netip.AddrPortFrom(node.Addr, 0).String(), n.config)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, n.listener.Close()) })
	n.target, err = domain.PD().Alloc(messageSize, uverbs.RemoteWrite)
	expect.OK(t, err)
	return n
}

// growTo returns the nanoseconds that each new connection took.
func (n *network) growTo(t testing.TB, count int) float64 {
	start, before := time.Now(), len(n.conns)
	for len(n.conns) < count {
		client, err := qp.Dial(t.Context(), n.listener.Addr().String(), n.config)
		expect.OK(t, err)
		server, err := n.listener.Accept(t.Context())
		expect.OK(t, err)
		n.conns = append(n.conns, client, server)
	}
	return float64(time.Since(start)) / float64(count-before)
}

// interrupting makes a call give way to the other goroutines. On one CPU, and with a device that
// completes inside the doorbell, calls would otherwise begin to overlap only when a time slice ends.
type interrupting struct{ context.Context }

func (c interrupting) Err() error {
	runtime.Gosched()
	return c.Context.Err()
}

// timeWrites returns the nanoseconds for each blocking write, with the goroutines going round conns. They
// run from the start of the warm-up until after the last timed write, as the goroutines of a server would.
func (n *network) timeWrites(t testing.TB, conns []*qp.Conn, goroutines, writes int) float64 {
	ctx, remote, source := t.Context(), n.target.Remote(), testbed.Pattern(messageSize, 1)
	var (
		writers    sync.WaitGroup
		written    atomic.Int64
		start, end time.Time
	)
	first, last := int64(warmUp), int64(warmUp+writes)
	settle()
	for range goroutines {
		writers.Go(func() {
			if err := conns[0].Write(interrupting{ctx}, remote, source); err != nil {
				t.Error(err)
			}
			for i, count := 0, int64(0); count < last; i++ {
				if i == len(conns) {
					i = 0
				}
				if err := conns[i].Write(ctx, remote, source); err != nil {
					t.Error(err)
					return
				}
				switch count = written.Add(1); count {
				case first:
					clear(n.target.Bytes())
					start = time.Now()
				case last:
					end = time.Now()
				}
			}
		})
	}
	writers.Wait()
	testbed.Check(t, n.target.Bytes(), 1)
	return float64(end.Sub(start)) / float64(writes)
}

// A connSide makes the writes of a plan as blocking calls.
type connSide struct {
	ctx    context.Context
	conn   *qp.Conn
	target *uverbs.MR
	writes []connWrite
}

type connWrite struct {
	remote work.Remote
	source []byte
	at     int // in the target
}

func newConnSide(t testing.TB, node *testbed.Node, p *plan, _ bool) side {
	n := newNetwork(t, node, 0)
	n.growTo(t, 2)
	size, _ := p.offsets(p.slots)
	target, err := n.config.Domain.PD().Alloc(size, uverbs.RemoteWrite)
	expect.OK(t, err)
	c := &connSide{ctx: t.Context(), conn: n.conns[0], target: target}
	for _, r := range p.requests() {
		if r.op != work.OpWrite {
			t.Fatalf("the benchmark has no blocking form of a %v", r.op)
		}
		_, at := p.offsets(r.slot)
		c.writes = append(c.writes, connWrite{target.Remote().Slice(at, at+r.size), testbed.Pattern(r.size, uint64(r.slot)), at})
	}
	return c
}

func (c *connSide) lap() error {
	for i := range c.writes {
		w := &c.writes[i]
		if err := c.conn.Write(c.ctx, w.remote, w.source); err != nil {
			return err
		}
	}
	return nil
}

func (c *connSide) finish(t testing.TB, _ int) {
	for slot, w := range c.writes {
		testbed.Check(t, c.target.Bytes()[w.at:][:len(w.source)], uint64(slot))
	}
	expect.OK(t, c.conn.Close())
}

// BenchmarkCrowd sets the blocking writes of 64 goroutines against C's lone write. Their cost depends
// on how the scheduler interleaves them, so it is a mean over many time slices, and has no record.
func BenchmarkCrowd(b *testing.B) {
	const goroutines, writes = 64, 8000
	node := testbed.One(b)
	n := newNetwork(b, node, 0)
	n.growTo(b, 2)
	var each []float64
	for b.Loop() {
		each = append(each, n.timeWrites(b, n.conns[:1], goroutines, writes))
	}
	p := blockingWrite.load.plan(0)
	inC := fastest(startTwin(b, node).run(b, p)).least() / float64(p.slots)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(each), "Go-ns/msg")
	b.ReportMetric(inC, "C-ns/msg")
	b.ReportMetric(median(each)/inC, "Go/C")
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// BenchmarkScale goes round ever more connections, and reports costs relative to the first step's.
// Keep-alive is off, since it is a cost for each second and not for each message.
func BenchmarkScale(b *testing.B) {
	n := newNetwork(b, testbed.One(b), -1)
	n.growTo(b, 2)
	const writes = 2000
	one := n.timeWrites(b, n.conns[:1], 1, writes)
	var firstSetUp float64
	for _, count := range []int{20, 200, 2000} {
		setUp := n.growTo(b, count)
		if firstSetUp == 0 {
			firstSetUp = setUp
		}
		b.Run(fmt.Sprintf("connections=%d", count), func(b *testing.B) {
			var each []float64
			for b.Loop() {
				each = append(each, n.timeWrites(b, n.conns, 1, writes))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(each), "ns/msg")
			b.ReportMetric(median(each)/one, "msg/one-conn")
			b.ReportMetric(setUp, "ns/set-up")
			b.ReportMetric(setUp/firstSetUp, "set-up/first")
		})
	}
}

func TestBlockingWritesRun(t *testing.T) {
	n := newNetwork(t, testbed.One(t), 0)
	n.growTo(t, 2)
	n.timeWrites(t, n.conns, 4, 16)
}
