package cm_test

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

// joinAtSecondAttempt is join for a client whose packets are too large. The first Accept must fail with the texts.
func joinAtSecondAttempt(t *testing.T, client *end, device *uverbs.Device, listener *cm.Listener, params cm.Params, texts ...string) (server *end) {
	t.Helper()
	ctx := testbed.Context(t)
	connected := client.start(ctx, cm.Params{})
	first := next(t, device, listener)
	expect.Error(t, first.Accept(ctx, first.qp, params), syscall.EMSGSIZE, texts...)
	first.wantState(t, uverbs.StateInit)
	server = next(t, device, listener)
	expect.OK(t, server.Accept(ctx, server.qp, params))
	expect.OK(t, <-connected)
	return server
}

func wantMTU(t *testing.T, want int, client, server *end) {
	t.Helper()
	if ours, theirs := client.query(t).MTU, server.query(t).MTU; ours != want || theirs != want {
		t.Errorf("the queue pairs have the MTUs %d and %d, want %d", ours, theirs, want)
	}
	if client.LocalAddr() != server.RemoteAddr() {
		t.Errorf("the client is at %v, and the server sees %v", client.LocalAddr(), server.RemoteAddr())
	}
	converse(t, client, server)
}

func TestClientAsksAgainWithTheServersMTU(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b)
	for _, port := range []uint16{0, 7001} {
		conn, err := cm.Resolve(testbed.Context(t), listener.Addr().String(), cm.Config{Device: a.Device, LocalAddr: netip.AddrPortFrom(netip.Addr{}, port)})
		expect.OK(t, err)
		t.Cleanup(func() { expect.OK(t, conn.Close()) })
		client := newEnd(t, a.Device, conn)
		wantMTU(t, 512, client, joinAtSecondAttempt(t, client, b.Device, listener, cm.Params{QP: uverbs.ConnectConfig{MTU: 512}}, "512"))
		if got := client.LocalAddr().Port(); port != 0 && got != port {
			t.Errorf("the client has moved from port %d to %d", port, got)
		}
	}
}

func TestRequestCarriesThePath(t *testing.T) {
	a, b := testbed.Pair(t)
	gids, err := a.Device.GIDs(0)
	expect.OK(t, err)
	hosts, err := b.Device.GIDs(0)
	expect.OK(t, err)
	ctx, listener := testbed.Context(t), listenOn(t, ":0", cm.Config{Device: b.Device})
	path := uverbs.Path{TrafficClass: 104, FlowLabel: 0xabcde}
	for _, host := range []netip.Addr{b.Addr, hosts[0].Addr.WithZone(gids[0].Netdev)} { // the latter is link-local
		client := resolve(t, a.Device, at(host, listener.Addr().Port()))
		connected := client.start(ctx, cm.Params{QP: uverbs.ConnectConfig{MTU: 256, Path: path}})
		server := next(t, b.Device, listener)
		expect.OK(t, server.Accept(ctx, server.qp, cm.Params{}))
		expect.OK(t, <-connected)
		for _, e := range []*end{client, server} {
			if got := e.query(t); got.Path.TrafficClass != path.TrafficClass || got.Path.FlowLabel != path.FlowLabel || got.MTU != 256 {
				t.Errorf("through %v, a queue pair has the MTU %d and %+v", host, got.MTU, got.Path)
			}
		}
		converse(t, client, server)
	}
}
