package session

import (
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func sendsProbes(t *testing.T, stream *net.TCPConn) bool {
	t.Helper()
	raw, err := stream.SyscallConn()
	expect.OK(t, err)
	var on int
	expect.OK(t, raw.Control(func(fd uintptr) { on, err = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_KEEPALIVE) }))
	expect.OK(t, err)
	return on != 0
}

func TestDialerProbesTheListenersHostOnlyDuringTheHandshake(t *testing.T) {
	nodes, ctx := testbed.InProcess(t, 2), testbed.Context(t)
	config := greeter(nodes[1])
	config.Meeting = MeetAlways
	listener, err := Listen(anyPort(nodes[1]), config)
	closeLater(t, listener, err)

	reached, err := reachOverTCP(ctx, listener.Addr(), greeter(nodes[0]))
	expect.OK(t, err)
	stream := reached.(*tcpContact).tcp
	if !sendsProbes(t, stream) {
		t.Error("the dial would wait for ever for a host that has died")
	}
	c, err := reached.finish(ctx)
	closeLater(t, c, err)
	if sendsProbes(t, stream) {
		t.Error("losing the management network would end the connection")
	}
}
