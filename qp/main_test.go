package qp_test

import (
	"errors"
	"flag"
	"net"
	"net/netip"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

var thousands = flag.Bool("thousands", false, "open 2,000 idle connections in place of 100, which takes minutes in an emulated guest")

const everyRight = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic

// on places a connection on a node, unless its Domain does.
func on(node *testbed.Node, config qp.Config) qp.Config {
	if config.Domain == nil {
		config.Device = node.Device
	}
	return config
}

func listen(t testing.TB, node *testbed.Node, config qp.Config) *qp.Listener {
	t.Helper()
	listener, err := qp.Listen(netip.AddrPortFrom(node.Addr, 0).String(), on(node, config))
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, listener.Close()) })
	return listener
}

func keep(t testing.TB, conn *qp.Conn, err error) *qp.Conn {
	t.Helper()
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, conn.Close()) })
	return conn
}

func dial(t testing.TB, node *testbed.Node, listener *qp.Listener, config qp.Config) (client, server *qp.Conn) {
	t.Helper()
	ctx := testbed.Context(t)
	client, err := qp.Dial(ctx, listener.Addr().String(), on(node, config))
	keep(t, client, err)
	server, err = listener.Accept(ctx)
	return client, keep(t, server, err)
}

// pair returns the two ends of a dialled connection.
func pair(t testing.TB, clientConfig, serverConfig qp.Config) (client, server *qp.Conn) {
	t.Helper()
	a, b := testbed.Pair(t)
	return dial(t, a, listen(t, b, serverConfig), clientConfig)
}

type outcome struct {
	conn *qp.Conn
	err  error
}

// shake runs Handshake at both ends of a pipe, which it returns as well.
func shake(t testing.TB, a, b *testbed.Node, configA, configB qp.Config) (outcomes [2]outcome, ends [2]net.Conn) {
	t.Helper()
	ctx := testbed.Context(t)
	ends[0], ends[1] = net.Pipe()
	t.Cleanup(func() { expect.OK(t, errors.Join(ends[0].Close(), ends[1].Close())) })
	second := make(chan outcome)
	go func() {
		conn, err := qp.Handshake(ctx, ends[1], on(b, configB))
		second <- outcome{conn, err}
	}()
	outcomes[0].conn, outcomes[0].err = qp.Handshake(ctx, ends[0], on(a, configA))
	outcomes[1] = <-second
	for _, o := range outcomes {
		if o.err == nil {
			keep(t, o.conn, nil)
		}
	}
	return outcomes, ends
}

func alloc(t testing.TB, pd *uverbs.PD, size int, access uverbs.Access) *uverbs.MR {
	t.Helper()
	mr, err := pd.Alloc(size, access)
	expect.OK(t, err)
	return mr
}

func newDomain(t testing.TB, node *testbed.Node, config qp.DomainConfig) *qp.Domain {
	t.Helper()
	domain, err := qp.NewDomain(node.Device, config)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, domain.Close()) })
	return domain
}

// background runs call in a goroutine, and returns the function that waits for its error.
func background(call func() error) func() error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return func() error { return <-done }
}

func wantText(t testing.TB, conn *qp.Conn, want string) {
	t.Helper()
	buf := make([]byte, 128)
	message, err := conn.Recv(testbed.Context(t), buf)
	if err != nil || string(buf[:message.Len]) != want {
		t.Fatalf("Recv = %q, %v; want %q", buf[:message.Len], err, want)
	}
}

func awaitEnd(t testing.TB, conn *qp.Conn) error {
	t.Helper()
	select {
	case <-conn.Done():
	case <-testbed.Context(t).Done():
		t.Fatal("the connection did not end")
	}
	return conn.Err()
}
