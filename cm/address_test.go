package cm_test

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
)

// ipv6Pair returns two devices that have both kinds of IPv6 address.
func ipv6Pair(t *testing.T) (a, b *uverbs.Device) {
	t.Helper()
	if testbed.Guest() {
		a, b := testbed.Pair(t)
		return a.Device, b.Device
	}
	fabric := rdmatest.NewFabric(t)
	return fabric.NewDevice(netip.MustParseAddr("fd00::1")), fabric.NewDevice(netip.MustParseAddr("fd00::2"))
}

func ipv6Of(t *testing.T, device *uverbs.Device, linkLocal bool) uverbs.GID {
	t.Helper()
	gids, err := device.GIDs(0)
	expect.OK(t, err)
	for _, gid := range gids {
		if gid.Addr.Is6() && gid.Addr.IsLinkLocalUnicast() == linkLocal {
			return gid
		}
	}
	t.Fatalf("%s has only %v", device.Name(), gids)
	return uverbs.GID{}
}

func TestWildcard(t *testing.T) {
	a, b := testbed.Pair(t)
	for _, addr := range []string{":0", "[::]:0", " 0.0.0.0:0\r\n"} {
		listener := listenOn(t, addr, cm.Config{Device: b.Device})
		port := listener.Addr().Port()
		if !listener.Addr().Addr().IsUnspecified() || port == 0 {
			t.Fatalf("%q listens on %v", addr, listener.Addr())
		}
		server := join(t, resolve(t, a.Device, at(b.Addr, port)), b.Device, listener)
		if server.LocalAddr() != netip.AddrPortFrom(b.Addr, port) {
			t.Errorf("%q accepted on %v", addr, server.LocalAddr())
		}
	}
}

func TestIPv6(t *testing.T) {
	a, b := ipv6Pair(t)
	listener := listenOn(t, ":0", cm.Config{Device: b})
	client := resolve(t, a, at(ipv6Of(t, b, false).Addr, listener.Addr().Port()))
	client.qp.Endpoint() // settles on IPv4 where there is any, which the connection must override
	server := join(t, client, b, listener)
	if want := ipv6Of(t, a, false).Addr; server.RemoteAddr().Addr() != want || client.query(t).Source.Addr != want {
		t.Errorf("the request came from %v and the data from %v, want %v", server.RemoteAddr(), client.query(t).Source, want)
	}
	converse(t, client, server)
}

func TestZones(t *testing.T) {
	a, b := ipv6Pair(t)
	near, far := ipv6Of(t, a, true), ipv6Of(t, b, true)
	_, err := cm.Listen(at(far.Addr, 0), cm.Config{Device: b})
	expect.Error(t, err, uverbs.ErrInvalid, "needs a zone")
	listener := listenOn(t, at(far.Addr.WithZone(fmt.Sprint(far.Ifindex)), 0), cm.Config{Device: b})
	port := listener.Addr().Port()
	_, err = cm.Resolve(t.Context(), at(far.Addr, port), cm.Config{Device: a})
	expect.Error(t, err, uverbs.ErrInvalid, "needs a zone")

	client := resolve(t, a, at(far.Addr.WithZone(near.Netdev), port))
	server := join(t, client, b, listener)
	got := [...]netip.Addr{listener.Addr().Addr(), client.LocalAddr().Addr(), client.RemoteAddr().Addr(), server.LocalAddr().Addr(), server.RemoteAddr().Addr()}
	want := [...]netip.Addr{
		far.Addr.WithZone(far.Netdev), near.Addr.WithZone(near.Netdev), far.Addr.WithZone(near.Netdev),
		far.Addr.WithZone(far.Netdev), near.Addr.WithZone(far.Netdev),
	}
	if got != want {
		t.Errorf("got addresses %v, want %v", got, want)
	}
	converse(t, client, server)
}

func TestLocalhostIsTheDevice(t *testing.T) {
	n := testbed.One(t)
	listener := listenOn(t, ":0", cm.Config{Device: n.Device})
	for _, host := range []string{"localhost", ""} {
		client := resolve(t, n.Device, fmt.Sprint(host, ":", listener.Addr().Port()))
		if client.RemoteAddr().Addr() != n.Addr {
			t.Errorf("%q resolved to %v", host, client.RemoteAddr())
		}
		converse(t, client, join(t, client, n.Device, listener))
	}
}

func TestLocalAddr(t *testing.T) {
	a, b := testbed.Pair(t)
	spare := listen(t, a)
	local := spare.Addr()
	for _, given := range []netip.Addr{a.Addr, {}} {
		_, err := cm.Resolve(t.Context(), at(b.Addr, 7471), cm.Config{Device: a.Device, LocalAddr: netip.AddrPortFrom(given, local.Port())})
		expect.Error(t, err, syscall.EADDRINUSE)
	}
	expect.OK(t, spare.Close())
	conn, err := cm.Resolve(t.Context(), at(b.Addr, 7471), cm.Config{Device: a.Device, LocalAddr: local})
	expect.OK(t, err)
	expect.OK(t, conn.Close())
	if conn.LocalAddr() != local {
		t.Errorf("connects from %v, want %v", conn.LocalAddr(), local)
	}
	_, err = cm.Resolve(t.Context(), "[fd00::9]:7471", cm.Config{Device: a.Device, LocalAddr: local})
	expect.Error(t, err, uverbs.ErrInvalid, "same IP version")
}

func TestBadAddresses(t *testing.T) {
	config := cm.Config{Device: testbed.One(t).Device}
	for addr, text := range map[string]string{
		"": "host:port", "10.0.0.1": "host:port", "fd00::1:80": "host:port", "10.0.0.1:65536": "65535", "10.0.0.1:\x1b": `"\x1b"`,
		"239.0.0.1:80": "multicast", "[fe80::1%nosuch]:80": `zone "nosuch"`,
	} {
		_, err := cm.Resolve(t.Context(), addr, config)
		expect.Error(t, err, uverbs.ErrInvalid, text)
		_, err = cm.Listen(addr, config)
		expect.Error(t, err, uverbs.ErrInvalid, text)
	}
	_, err := cm.Resolve(t.Context(), "10.0.0.1:0", config)
	expect.Error(t, err, uverbs.ErrInvalid, "port 0")
	_, err = cm.Listen("127.0.0.1:0", config)
	expect.Error(t, err, uverbs.ErrNoDevice, "no loopback")
	_, err = cm.Listen("192.0.2.1:0", config)
	expect.Error(t, err, syscall.EADDRNOTAVAIL, "not an address of this machine")
	_, err = cm.Listen(":0", cm.Config{Device: config.Device, Backlog: -1})
	expect.Error(t, err, uverbs.ErrInvalid, "Backlog")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = cm.Resolve(ctx, ":7471", config)
	expect.Error(t, err, context.Canceled)
}

func TestNoRoute(t *testing.T) {
	config := cm.Config{Device: testbed.InProcess(t, 1)[0].Device}
	_, err := cm.Resolve(t.Context(), "192.0.2.1:7471", config)
	expect.Error(t, err, syscall.ENETUNREACH, "192.0.2.1", "route")
	_, err = cm.Resolve(t.Context(), "[fd00::9]:7471", config)
	expect.Error(t, err, syscall.ENETUNREACH, "sim0 has no address")
}
