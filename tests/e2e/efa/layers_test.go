//go:build kernel && efa

package efa

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// hostAddress gives the guest an ordinary interface, as an instance has beside its EFAs, and returns its address.
func hostAddress(t *testing.T) string {
	testbed.Configure(t, "ip link add ens5 type veth peer name other; ip address add 10.76.0.1/24 dev ens5; ip link set ens5 up; ip link set other up", "ip link del ens5")
	return "10.76.0.1"
}

func failure[T any](_ T, err error) error { return err }

// Package shmem needs a group, so the refusal of Join is its refusal too.
func TestOrderedLayersPointToTransfer(t *testing.T) {
	ctx, host := testbed.Context(t), hostAddress(t)
	addr := host + ":7471"
	for name, device := range map[string]*uverbs.Device{"by default": nil, "with a device": testbed.One(t).Device} {
		for call, try := range map[string]func() error{
			"qp.Listen":             func() error { return failure(qp.Listen(addr, qp.Config{Device: device})) },
			"qp.Listen on any":      func() error { return failure(qp.Listen(":7471", qp.Config{Device: device})) },
			"qp.Dial":               func() error { return failure(qp.Dial(ctx, addr, qp.Config{Device: device})) },
			"qp.Loopback":           func() error { return failure(qp.Loopback(qp.Config{Device: device})) },
			"socket.Listen":         func() error { return failure((&socket.ListenConfig{Device: device}).Listen(ctx, "rdma", addr)) },
			"socket.Dial":           func() error { return failure((&socket.Dialer{Device: device}).DialContext(ctx, "rdma", addr)) },
			"socket.ListenMessages": func() error { return failure(socket.ListenMessages("rdma", addr, socket.Config{Device: device})) },
			"socket.DialSender":     func() error { return failure(socket.DialSender(ctx, "rdma", addr, socket.Config{Device: device})) },
			"group.Join": func() error {
				return failure(group.Join(ctx, group.Config{Members: map[int]string{0: addr, 1: host + ":7472"}, Device: device}))
			},
		} {
			t.Run(call+" "+name, func(t *testing.T) { expect.Error(t, try(), uverbs.ErrUnsupported, "package transfer") })
		}
	}
}

// A dial that waited for RDMA would outlast the test.
func TestAutoUsesTCPAtOnce(t *testing.T) {
	ctx, host := testbed.Context(t), hostAddress(t)
	for name, device := range map[string]*uverbs.Device{"by default": nil, "with a device": testbed.One(t).Device} {
		t.Run(name, func(t *testing.T) {
			listener, err := (&socket.ListenConfig{Device: device}).Listen(ctx, "auto", host+":0")
			expect.OK(t, err)
			defer listener.Close()
			expect.Error(t, listener.(*socket.Listener).Fallback(), uverbs.ErrUnsupported, "package transfer")
			client, err := (&socket.Dialer{Device: device, FallbackDelay: time.Hour}).DialContext(ctx, "auto", listener.Addr().String())
			expect.OK(t, err)
			defer client.Close()
			expect.Error(t, client.(*socket.Conn).Fallback(), uverbs.ErrUnsupported, "package transfer")
			server, err := listener.Accept()
			expect.OK(t, err)
			defer server.Close()
			carry(t, client, server)
		})
	}
}

func carry(t *testing.T, from, to net.Conn) {
	expect.OK(t, failure(from.Write(testbed.Pattern(100, 1))))
	got := make([]byte, 100)
	expect.OK(t, failure(io.ReadFull(to, got)))
	testbed.Check(t, got, 1)
}
