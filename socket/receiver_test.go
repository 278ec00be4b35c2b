package socket_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestAFloodDoesNotShutOutOthers(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newMessageRig(t, network, socket.Config{Buffers: 4, BufferSize: 64})
		flooder, _ := r.connect(socket.Config{BufferSize: 64, Linger: -1})
		modest, peer := r.connect(socket.Config{BufferSize: 64})
		flooding, stop := context.WithCancel(r.ctx)
		defer inBackground(t, func() (err error) {
			for err == nil && flooding.Err() == nil {
				err = sendCopy(flooding, flooder, nil)
			}
			return nil
		})()
		defer stop()
		r.expectData(nil)
		for range 10 {
			expect.OK(t, sendCopy(r.ctx, modest, []byte("me too")))
			for from := (*socket.Peer)(nil); from != peer; {
				m := r.expect(socket.Received)
				from = m.From
				m.Release()
			}
		}
	})
}

func TestAWildcardReceiverServesEveryDevice(t *testing.T) {
	skipInShortGuest(t)
	if !testbed.Guest() {
		t.Skip("only a guest may listen on all of its machine's devices")
	}
	nodes := testbed.Nodes(t, 2)
	receiver, err := socket.ListenMessages("rdma", ":0", socket.Config{Buffers: 2})
	expect.OK(t, err)
	defer func() { expect.OK(t, receiver.Close()) }()
	r := &messageRig{Receiver: receiver, t: t, ctx: testbed.Context(t)}
	for i, node := range nodes {
		addr := netip.AddrPortFrom(node.Addr, uint16(receiver.Addr().(*net.TCPAddr).Port))
		sender, err := socket.DialSender(r.ctx, "rdma", addr.String(), socket.Config{Device: nodes[1-i].Device, Buffers: 1})
		expect.OK(t, err)
		r.expect(socket.Connected)
		r.checkCarries(sender)
		expect.OK(t, errors.Join(sender.Close(), r.expect(socket.Left).Err))
	}
}

func TestMessageSocketsExplainALackOfLockedMemory(t *testing.T) {
	skipInShortGuest(t)
	nodes := testbed.InProcess(t, 2)
	limited := nodes[0]
	limited.System.(*sim.Device).SetLockLimit(1 << 20)
	_, err := socket.ListenMessages("rdma", anyPort(limited), socket.Config{Device: limited.Device})
	wantOpError(t, err, uverbs.ErrMemlock, "32 receive buffers of 65536 bytes")

	receiver, err := socket.ListenMessages("rdma", anyPort(nodes[1]), socket.Config{Device: nodes[1].Device})
	expect.OK(t, err)
	defer receiver.Close()
	_, err = socket.DialSender(testbed.Context(t), "rdma", receiver.Addr().String(), socket.Config{Device: limited.Device})
	wantOpError(t, err, uverbs.ErrMemlock, "32 buffers of 65536 bytes")
}
