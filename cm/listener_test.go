package cm_test

import (
	"context"
	"errors"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestPortInUse(t *testing.T) {
	n := testbed.One(t)
	config := cm.Config{Device: n.Device}
	first := listen(t, n)
	for _, addr := range []netip.Addr{n.Addr, netip.IPv6Unspecified()} {
		_, err := cm.Listen(at(addr, first.Addr().Port()), config)
		expect.Error(t, err, syscall.EADDRINUSE, "is taken")
	}
	expect.OK(t, first.Close())
	listenOn(t, at(netip.IPv6Unspecified(), first.Addr().Port()), config)
	_, err := cm.Listen(first.Addr().String(), config)
	expect.Error(t, err, syscall.EADDRINUSE, "is taken")
}

func TestCloseAndCancelWakeNext(t *testing.T) {
	listener := listen(t, testbed.One(t))
	ctx, cancel := context.WithCancel(t.Context())
	results := make(chan error)
	for _, ctx := range []context.Context{ctx, t.Context(), t.Context()} {
		go func() {
			_, err := listener.Next(ctx)
			results <- err
		}()
	}
	cancel()
	expect.Error(t, <-results, context.Canceled)
	expect.OK(t, listener.Close())
	expect.Error(t, <-results, uverbs.ErrClosed)
	expect.Error(t, <-results, uverbs.ErrClosed)
}

func TestNeglectedListener(t *testing.T) {
	a, b := testbed.Pair(t)
	neglected := listenOn(t, at(b.Addr, 0), cm.Config{Device: b.Device, Backlog: 2})
	results := make(chan error, 3)
	for range cap(results) {
		client := resolve(t, a.Device, neglected.Addr().String())
		go func() { results <- client.Connect(t.Context(), client.qp, cm.Params{}) }()
	}
	expect.Error(t, <-results, uverbs.ErrRejected, "backlog")

	client, server := connect(t, a, b)
	if len(results) > 0 {
		t.Fatalf("a request within the backlog ended: %v", <-results)
	}
	expect.OK(t, neglected.Close())
	expect.Error(t, <-results, uverbs.ErrRejected)
	expect.Error(t, <-results, uverbs.ErrRejected)
	converse(t, client, server)
}

func TestConnectionsOutliveTheirListener(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b)
	client := resolve(t, a.Device, listener.Addr().String())
	connected := client.start(testbed.Context(t), cm.Params{})
	server := next(t, b.Device, listener)
	expect.OK(t, listener.Close())
	expect.OK(t, server.Accept(testbed.Context(t), server.qp, cm.Params{}))
	expect.OK(t, <-connected)
	converse(t, client, server)
}

// connectMany makes count connections, several at a time, and returns both ends of each.
func connectMany(t testing.TB, a, b *testbed.Node, count int) (clients, servers []*cm.Conn) {
	t.Helper()
	ctx, cancel := context.WithCancelCause(testbed.Context(t))
	defer cancel(nil)
	listener, err := cm.Listen(at(b.Addr, 0), cm.Config{Device: b.Device})
	expect.OK(t, err)
	defer listener.Close()
	var group sync.WaitGroup
	side := func(n *testbed.Node, open func() (*cm.Conn, error), finish func(*cm.Conn, context.Context, *uverbs.QP, cm.Params) error) []*cm.Conn {
		const workers = 8
		pd, err := n.Device.NewPD()
		expect.OK(t, err)
		cq, err := n.Device.NewCQ(uverbs.CQConfig{})
		expect.OK(t, err)
		conns := make([]*cm.Conn, count)
		t.Cleanup(func() { closeAll(t, conns) })
		for worker := range workers {
			group.Go(func() {
				for i := worker; i < count && ctx.Err() == nil; i += workers {
					qp, err := pd.NewQP(uverbs.QPConfig{SendCQ: cq, SendDepth: 1, RecvDepth: 1})
					if err == nil {
						conns[i], err = open()
					}
					if err == nil {
						err = finish(conns[i], ctx, qp, cm.Params{})
					}
					if err != nil {
						cancel(err)
					}
				}
			})
		}
		return conns
	}
	servers = side(b, func() (*cm.Conn, error) { return listener.Next(ctx) }, (*cm.Conn).Accept)
	clients = side(a, func() (*cm.Conn, error) {
		return cm.Resolve(ctx, listener.Addr().String(), cm.Config{Device: a.Device})
	}, (*cm.Conn).Connect)
	group.Wait()
	expect.OK(t, context.Cause(ctx))
	return clients, servers
}

func closeAll(t testing.TB, conns []*cm.Conn) {
	t.Helper()
	for _, conn := range conns {
		if conn != nil {
			expect.OK(t, conn.Close())
		}
	}
}

// held counts the goroutines or descriptors whose description has text.
func held(text string) (count int) {
	for _, resource := range testbed.Resources() {
		if strings.Contains(resource, text) {
			count++
		}
	}
	return count
}

func TestManyConnectionsShareOneChannel(t *testing.T) {
	count, machines, descriptors := 2000, 2, 0
	if testbed.Real() {
		count, machines, descriptors = 48, 1, 1
	}
	a, b := testbed.Pair(t)
	before := runtime.NumGoroutine()
	clients, servers := connectMany(t, a, b, count)
	testbed.Await(t, "one goroutine for each machine", func() bool { return runtime.NumGoroutine() <= before+machines })
	if got := held("/rdma_cm"); got != descriptors {
		t.Errorf("%d descriptors, want %d", got, descriptors)
	}
	closeAll(t, clients)
	for _, server := range servers {
		expect.Error(t, ended(t, server), cm.ErrDisconnected)
	}
	testbed.Await(t, "the channel to close", func() bool { return held("/rdma_cm")+held("pureverbs/cm.") == 0 })
}

// The kernel gives a closed connection's number to the next one at once.
func TestCloseRacesWithSetup(t *testing.T) {
	rounds := 300
	if testbed.Real() {
		rounds = 10
	}
	a, b := testbed.Pair(t)
	ctx, listener := testbed.Context(t), listen(t, b)
	bystander, itsServer := connect(t, a, b)
	for round := range rounds {
		client := resolve(t, a.Device, listener.Addr().String())
		connected := client.start(ctx, cm.Params{})
		server := next(t, b.Device, listener)
		closed := make(chan error)
		go func() { closed <- []*end{client, server}[round%2].Close() }()
		accepted := server.Accept(ctx, server.qp, cm.Params{})
		expect.OK(t, <-closed)
		for e, err := range map[*end]error{server: accepted, client: <-connected} {
			if err != nil && !errors.Is(err, uverbs.ErrClosed) && !errors.Is(err, uverbs.ErrRejected) && !errors.Is(err, syscall.ECONNABORTED) {
				t.Fatal(err)
			}
			if cause := ended(t, e.Conn); e.query(t).State == uverbs.StateReadyToSend {
				t.Fatalf("the queue pair can still send after: %v", cause)
			}
		}
	}
	converse(t, bystander, itsServer)
}

func BenchmarkConnect(b *testing.B) {
	from, to := testbed.Pair(b)
	connectMany(b, from, to, b.N)
}
