//go:build kernel

package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

const (
	messageSize = 8
	warmUp      = 320 // writes, which go round every ring more than once
)

// A network is connections on one device, whose two ends share a Domain.
// Keep-alive is off, since it is a cost for each second and not for each message.
type network struct {
	config   qp.Config
	listener *qp.Listener
	target   *uverbs.MR
	conns    []*qp.Conn
}

func newNetwork(t testing.TB, node *testbed.Node) *network {
	domain, err := qp.NewDomain(node.Device, qp.DomainConfig{})
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, domain.Close()) })
	n := &network{config: qp.Config{Domain: domain, KeepAlive: -1}}
	n.listener, err = qp.Listen(anyPort(node), n.config)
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

// timeWrites returns the nanoseconds for each blocking write, going round conns.
func (n *network) timeWrites(t testing.TB, conns []*qp.Conn, writes int) float64 {
	ctx, remote, source := t.Context(), n.target.Remote(), testbed.Pattern(messageSize, 1)
	write := func(count int) {
		for i := range count {
			if err := conns[i%len(conns)].Write(ctx, remote, source); err != nil {
				t.Fatal(err)
			}
		}
	}
	settle()
	write(warmUp)
	clear(n.target.Bytes())
	start := time.Now()
	write(writes)
	elapsed := time.Since(start)
	testbed.Check(t, n.target.Bytes(), 1)
	return float64(elapsed) / float64(writes)
}

// BenchmarkScale goes round ever more connections, and reports costs relative to the first step's.
func BenchmarkScale(b *testing.B) {
	n := newNetwork(b, testbed.One(b))
	n.growTo(b, 2)
	const writes = 2000
	one := n.timeWrites(b, n.conns[:1], writes)
	var firstSetUp float64
	for _, count := range []int{20, 200, 2000} {
		setUp := n.growTo(b, count)
		if firstSetUp == 0 {
			firstSetUp = setUp
		}
		b.Run(fmt.Sprintf("connections=%d", count), func(b *testing.B) {
			var each []float64
			for b.Loop() {
				each = append(each, n.timeWrites(b, n.conns, writes))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(each), "ns/msg")
			b.ReportMetric(median(each)/one, "msg/one-conn")
			b.ReportMetric(setUp, "ns/set-up")
			b.ReportMetric(setUp/firstSetUp, "set-up/first")
		})
	}
}

func TestWritesGoRoundConnections(t *testing.T) {
	n := newNetwork(t, testbed.One(t))
	n.growTo(t, 2)
	n.timeWrites(t, n.conns, 16)
}
