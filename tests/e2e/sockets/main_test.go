package sockets

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func anyPort(n *testbed.Node) string { return netip.AddrPortFrom(n.Addr, 0).String() }

func listen(t testing.TB, node *testbed.Node, network string) net.Listener {
	t.Helper()
	listener, err := (&socket.ListenConfig{Device: node.Device}).Listen(t.Context(), network, anyPort(node))
	expect.OK(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener
}

func connect(t testing.TB, node *testbed.Node, network string, listener net.Listener) (client, server *socket.Conn) {
	t.Helper()
	keep := func(conn net.Conn, err error) *socket.Conn {
		expect.OK(t, err)
		t.Cleanup(func() { conn.Close() })
		expect.OK(t, conn.SetDeadline(time.Now().Add(5*time.Minute)))
		return conn.(*socket.Conn)
	}
	dialer := socket.Dialer{Device: node.Device, FallbackDelay: time.Minute}
	return keep(dialer.Dial(network, listener.Addr().String())), keep(listener.Accept())
}
