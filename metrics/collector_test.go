package metrics_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/metrics"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const size = 10_000

// series maps names such as "qp_errors_total/timeout" to values.
type series map[string]float64

func gather(t *testing.T, registry prometheus.Gatherer) (all series, isCounter map[string]bool) {
	families, err := registry.Gather()
	if err != nil {
		t.Error(err)
	}
	all, isCounter = series{}, map[string]bool{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			name := strings.TrimPrefix(family.GetName(), "pureverbs_")
			for _, label := range metric.GetLabel() {
				name += "/" + label.GetValue()
			}
			all[name], isCounter[name] = metric.GetCounter().GetValue()+metric.GetGauge().GetValue(), metric.GetCounter() != nil
		}
	}
	return all, isCounter
}

// observe runs traffic beside a scraper, which must never see a counter fall. The traffic calls rose
// to check by how much some series have changed. Afterwards every gauge must be back where it was.
func observe(t *testing.T, traffic func(t *testing.T, rose func(series))) {
	collector, registry := metrics.NewCollector(), prometheus.NewPedanticRegistry()
	expect.OK(t, registry.Register(collector))
	before, isCounter := gather(t, registry)

	var scraper sync.WaitGroup
	done := make(chan struct{})
	scraper.Go(func() {
		for last, ended := before, false; !ended; {
			select {
			case <-done:
				ended = true
			default:
			}
			now, _ := gather(t, registry)
			for name, old := range last {
				if now[name] < old && strings.Contains(name, "_total") {
					t.Errorf("%s fell from %v to %v", name, old, now[name])
				}
			}
			last = now
		}
	})
	t.Run("traffic", func(t *testing.T) {
		traffic(t, func(want series) {
			t.Helper()
			now, _ := gather(t, registry)
			for name, change := range want {
				if got, exists := now[name]; !exists || got-before[name] != change {
					t.Errorf("%s went from %v to %v, want a change of %v", name, before[name], got, change)
				}
			}
		})
	})
	close(done)
	scraper.Wait()

	after, _ := gather(t, registry)
	for name, old := range before {
		if !isCounter[name] && after[name] != old {
			t.Errorf("everything is closed, but %s went from %v to %v", name, old, after[name])
		}
	}
	problems, err := testutil.CollectAndLint(collector)
	if len(problems) > 0 || err != nil {
		t.Errorf("the linter finds %v, %v", problems, err)
	}
}

func closeLater(t *testing.T, c io.Closer, err error) {
	t.Helper()
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, c.Close()) })
}

func TestQP(t *testing.T) {
	observe(t, func(t *testing.T, rose func(series)) {
		ctx, data := testbed.Context(t), make([]byte, size)
		a, b := testbed.Pair(t)
		listener, err := qp.Listen(b.Addr.String()+":0", qp.Config{Device: b.Device})
		closeLater(t, listener, err)
		sender, err := qp.Dial(ctx, listener.Addr().String(), qp.Config{Device: a.Device})
		closeLater(t, sender, err)
		receiver, err := listener.Accept(ctx)
		closeLater(t, receiver, err)
		expect.OK(t, sender.Send(ctx, data))
		_, err = receiver.Recv(ctx, data)
		expect.OK(t, err)
		expect.Error(t, sender.Send(ctx, make([]byte, 1<<20)), uverbs.ErrInvalid)
		rose(series{"qp_connections": 2, "qp_sends_total": 1, "qp_sent_bytes_total": size, "qp_received_bytes_total": size, "qp_errors_total/invalid": 1})
		expect.OK(t, testutil.CollectAndCompare(metrics.NewCollector(), strings.NewReader(fmt.Sprintf(`
# HELP pureverbs_qp_errors_total Operations that failed.
# TYPE pureverbs_qp_errors_total counter
pureverbs_qp_errors_total{cause="invalid"} %d
pureverbs_qp_errors_total{cause="other"} 0
`, qp.TotalStats().Errors["invalid"])), "pureverbs_qp_errors_total"))
	})
}

func TestSocket(t *testing.T) {
	observe(t, func(t *testing.T, rose func(series)) {
		ctx, data := testbed.Context(t), make([]byte, size)
		a, b := testbed.Pair(t)
		listener, err := (&socket.ListenConfig{Device: b.Device}).Listen(ctx, "rdma", b.Addr.String()+":0")
		closeLater(t, listener, err)
		writer, err := (&socket.Dialer{Device: a.Device}).DialContext(ctx, "rdma", listener.Addr().String())
		closeLater(t, writer, err)
		reader, err := listener.Accept()
		closeLater(t, reader, err)
		_, err = writer.Write(data)
		expect.OK(t, err)
		_, err = io.ReadFull(reader, data)
		expect.OK(t, err)

		plain, err := net.Listen("tcp", "127.0.0.1:0")
		closeLater(t, plain, err)
		fallen, err := new(socket.Dialer).DialContext(ctx, "auto", plain.Addr().String())
		closeLater(t, fallen, err)
		rose(series{
			"socket_connections": 3, "socket_rdma_connections_total": 2, "socket_tcp_connections_total": 1,
			"socket_sent_bytes_total": size, "socket_received_bytes_total": size, "socket_fallbacks_total/loopback": 1, "qp_sends_total": 0,
		})
	})
}

func TestGroup(t *testing.T) {
	observe(t, func(t *testing.T, rose func(series)) {
		ctx := testbed.Context(t)
		members := testgroup.Join(t, testbed.Nodes(t, 2), group.Config{})
		testgroup.Each(t, members, func(g *group.Group) error { return g.Barrier(ctx) })
		sends := max(members[0].Stats().Sends+members[1].Stats().Sends, 2) // each has told the other
		rose(series{"group_members": 4, "group_sends_total": float64(sends), "group_failed_members_total": 0, "qp_connections": 0})
	})
}

func TestTransfer(t *testing.T) {
	observe(t, func(t *testing.T, rose func(series)) {
		ctx := testbed.Context(t)
		a, b := testbed.Pair(t)
		client, err := transfer.New(transfer.Config{Devices: []*uverbs.Device{a.Device}})
		closeLater(t, client, err)
		server, err := transfer.New(transfer.Config{Devices: []*uverbs.Device{b.Device}})
		closeLater(t, server, err)
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		expect.OK(t, err)
		go server.Serve(listener) //nolint:errcheck // it ends with the engine
		_, err = server.Alloc("far", size, transfer.AnyNode, uverbs.RemoteWrite)
		expect.OK(t, err)
		near, err := client.Alloc("", size, transfer.AnyNode, 0)
		expect.OK(t, err)
		peer, err := client.Dial(ctx, listener.Addr().String())
		expect.OK(t, err)
		far, err := peer.Open(ctx, "far")
		expect.OK(t, err)
		batch := peer.NewBatch()
		batch.Write(far.Slice(0, size), near.Slice(0, size))
		batch.Notify(nil)
		expect.OK(t, errors.Join(batch.Submit(), batch.Wait(ctx)))
		_, err = peer.Open(ctx, "absent")
		expect.Error(t, err, transfer.ErrNoSegment)
		rose(series{
			"transfer_peers": 2, "transfer_rails": 1, "transfer_batches_total": 1, "transfer_written_bytes_total": size,
			"transfer_received_notifications_total": 1, "transfer_errors_total/no_segment": 1, "transfer_rail_failures_total/other": 0,
		})
	})
}

func TestS3(t *testing.T) {
	observe(t, func(t *testing.T, rose func(series)) {
		nodes := testbed.Offering(t, uverbs.DCI, 2)
		server, err := s3rdma.NewServer(s3rdma.Config{Device: nodes[0].Device})
		closeLater(t, server, err)
		client, err := s3rdma.NewClient(s3rdma.Config{Device: nodes[1].Device})
		closeLater(t, client, err)
		buffer, err := client.Register(make([]byte, size))
		expect.OK(t, err)
		handler := server.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = w.Write(make([]byte, size)) // the metrics show what has moved
		}))
		for _, token := range []s3rdma.Token{buffer.Token(), buffer.Slice(0, size-1).Token()} {
			request := httptest.NewRequestWithContext(testbed.Context(t), http.MethodGet, "/bucket/key", nil)
			request.Header.Set(s3rdma.TokenHeader, token.String())
			handler.ServeHTTP(httptest.NewRecorder(), request)
		}
		rose(series{"s3rdma_gets_total": 1, "s3rdma_sent_bytes_total": size, "s3rdma_copied_bytes_total": size, "s3rdma_fallbacks_total/too_large": 1})
	})
}
