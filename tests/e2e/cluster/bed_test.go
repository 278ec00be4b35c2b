//go:build kernel && cluster

package cluster

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
)

func bedBootID(t *testing.T) string {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	expect.OK(t, err)
	return string(id)
}

func TestBedHasSeparateHosts(t *testing.T) {
	c := testbed.JoinCluster(t)
	ids := testbed.Swap(c, bedBootID(t))
	if distinct := slices.Compact(slices.Sorted(slices.Values(ids))); len(distinct) != c.Size {
		t.Errorf("%d hosts have the boot IDs %q", c.Size, ids)
	}
	name, err := os.Hostname()
	expect.OK(t, err)
	for rank, name := range testbed.Swap(c, name) {
		addrs, err := net.LookupHost(name)
		if err != nil || name != c.Name(rank) || !slices.Equal(addrs, []string{c.Addr(rank).String()}) {
			t.Errorf("rank %d is %s at %v (%v)", rank, name, addrs, err)
		}
	}
	if links := testbed.Shell(t, "rdma link"); strings.Contains(links, "mgmt") || strings.Count(links, "ACTIVE") != c.Rails {
		t.Errorf("want %d active rails and no RDMA on mgmt, got:\n%s", c.Rails, links)
	}
}

// bedRing connects each host to the next, at the address that listenAddr gives for a rank.
func bedRing(t *testing.T, c *testbed.Cluster, listenAddr func(rank int) string) (next, previous *qp.Conn) {
	ctx := testbed.Context(t)
	listener, err := qp.Listen(net.JoinHostPort(listenAddr(c.Rank), "0"), qp.Config{})
	expect.OK(t, err)
	defer listener.Close()
	ports, to := testbed.Swap(c, listener.Addr().Port()), (c.Rank+1)%c.Size
	next, err = qp.Dial(ctx, net.JoinHostPort(listenAddr(to), fmt.Sprint(ports[to])), qp.Config{})
	expect.OK(t, err)
	t.Cleanup(func() { next.Close() })
	previous, err = listener.Accept(ctx)
	expect.OK(t, err)
	t.Cleanup(func() { previous.Close() })
	c.Barrier("connected")
	return next, previous
}

func TestBedCarriesRDMAOnEachRail(t *testing.T) {
	c := testbed.JoinCluster(t)
	for rail := range c.Rails {
		next, previous := bedRing(t, c, func(rank int) string { return c.RailName(rank, rail) })
		if got := next.LocalAddr().Addr(); got != c.RailAddr(c.Rank, rail) {
			t.Errorf("rail %d: connected from %v", rail, got)
		}
		ctx, buffer := testbed.Context(t), make([]byte, 30_000)
		expect.OK(t, next.Send(ctx, testbed.Pattern(len(buffer), uint64(c.Rank))))
		_, err := previous.Recv(ctx, buffer)
		expect.OK(t, err)
		testbed.Check(t, buffer, uint64((c.Rank+c.Size-1)%c.Size))
		c.Barrier("received")
	}
}

// Tests rebuild the network, so the switches must carry what they build, and barriers must need none of it.
func TestBedCarriesAReconfiguredNetwork(t *testing.T) {
	c := testbed.JoinCluster(t)
	testbed.Configure(t, fmt.Sprintf(`
		ip link set mgmt down
		ip link add link rail0 name bed.7 up type vlan id 7
		ip link add link bed.7 name bed.pod up type macvlan
		ip address add fd07::%d/64 dev bed.pod nodad`, c.Rank+1), `
		ip link del bed.7
		ip link set mgmt up`)
	listener, err := net.Listen("tcp", ":0")
	expect.OK(t, err)
	defer listener.Close()
	port := testbed.Swap(c, listener.Addr().(*net.TCPAddr).Port)[0]
	conn, err := new(net.Dialer).DialContext(testbed.Context(t), "tcp", fmt.Sprint("pod0:", port))
	expect.OK(t, err)
	defer conn.Close()
	if got := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr(); got != netip.MustParseAddr("fd07::1") {
		t.Errorf("reached %v", got)
	}
	c.Barrier("connected")
}

func TestBedCutsPower(t *testing.T) {
	var before []string
	t.Run("the peer hears nothing", func(t *testing.T) {
		c := testbed.JoinCluster(t)
		before = testbed.Swap(c, bedBootID(t))
		next, _ := bedRing(t, c, func(rank int) string { return c.RailName(rank, 0) })
		c.CutPower(1)
		if alive := testbed.Swap(c, true); alive[1] || !alive[0] {
			t.Errorf("the hosts that still meet are %v", alive)
		}
		if c.Rank == 0 {
			ctx := testbed.Context(t)
			_, err := next.Recv(ctx, nil)
			if err == nil || errors.Is(err, qp.ErrPeerClosed) || ctx.Err() != nil {
				t.Errorf("got %v, want a connection that has died without a goodbye", err)
			}
		}
		c.Barrier("noticed")
	})
	t.Run("the host comes back", func(t *testing.T) {
		c := testbed.JoinCluster(t)
		after := testbed.Swap(c, bedBootID(t))
		for rank := range before {
			if rebooted := after[rank] != before[rank]; rebooted != (rank == 1) {
				t.Errorf("%s has booted again: %v", c.Name(rank), rebooted)
			}
		}
		bedRing(t, c, func(rank int) string { return c.RailName(rank, 0) })
	})
}
