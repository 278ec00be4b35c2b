//go:build kernel && cluster

package cluster

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

// doctorAndDial has host 1 listen on target, and host 0 both diagnose and dial that. Both must
// end as works says, and the report must have each of findings; see testbed.WantFindings.
func doctorAndDial(t *testing.T, c *testbed.Cluster, target string, works bool, findings ...string) {
	t.Helper()
	const size = 20_000 // several packets
	var listener *qp.Listener
	port := uint16(7471)
	if c.Rank == 1 {
		var err error
		listener, err = qp.Listen(net.JoinHostPort(target, "0"), qp.Config{})
		if err == nil {
			defer listener.Close()
			port = listener.Addr().Port()
		} else if works {
			t.Fatal(err)
		}
	}
	port = testbed.Swap(c, port)[1]
	ctx := testbed.Context(t)
	switch {
	case c.Rank == 0:
		dialed := make(chan error, 1)
		go func() {
			ctx := ctx
			if !works {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, 5*time.Second)
				defer cancel()
			}
			conn, err := qp.Dial(ctx, net.JoinHostPort(target, fmt.Sprint(port)), qp.Config{})
			if err == nil {
				t.Cleanup(func() { conn.Close() })
				err = conn.Send(ctx, testbed.Pattern(size, 1))
			}
			dialed <- err
		}()
		report := uverbs.DiagnoseHost(ctx, target)
		if err := <-dialed; (err == nil) != works {
			t.Errorf("dial %s: %v; the report is %v", target, err, report.Findings)
		}
		testbed.WantFindings(t, report, works, findings...)
	case c.Rank == 1 && works:
		conn, err := listener.Accept(ctx)
		expect.OK(t, err)
		defer conn.Close()
		buffer := make([]byte, size)
		_, err = conn.Recv(ctx, buffer)
		expect.OK(t, err)
		testbed.Check(t, buffer, 1)
	}
	c.Barrier("diagnosed " + target)
}

func TestDoctorOnTheManagementNetwork(t *testing.T) {
	c := testbed.JoinCluster(t)
	doctorAndDial(t, c, c.RailName(1, c.Rails-1), true, fmt.Sprintf("ok peer of rxe%d: answered a request", c.Rails-1), "ok cm: connected to it")
	doctorAndDial(t, c, c.Name(1), true, "warning route: on mgmt, which has no usable RDMA device. Programs meet there over TCP", "ok peer: answers over TCP")
	doctorAndDial(t, c, "10.76.0.99", false, "failure neighbor: 10.76.0.99 on mgmt")
	if c.Rank == 0 {
		if out := testbed.Shell(t, "pureverbs doctor "+c.Name(1)); !strings.Contains(out, "RDMA works on rxe0") || strings.Contains(out, "link add") {
			t.Errorf("doctor must pass, and not advise Soft-RoCE:\n%s", out)
		}
	}
}

func TestDoctorTakesNames(t *testing.T) {
	c := testbed.JoinCluster(t)
	takeDebianName(t, c)
	doctorAndDial(t, c, "both1", true, fmt.Sprintf("ok peer of rxe%d: %v", c.Rails-1, c.RailAddr(1, c.Rails-1)))
	testbed.WantFindings(t, uverbs.DiagnoseHost(t.Context(), debianName(c.Rank)), true, "ok route: 127.0.1.1 stands for this host", "ok cm of rxe0: connected")
	testbed.WantFindings(t, uverbs.DiagnoseHost(t.Context(), "no..such"), false, "failure name: no..such")
}

// Each network is on a VLAN of its own, and host 1 has the address that ends in 2.
func TestDoctorOnRebuiltNetworks(t *testing.T) {
	for _, network := range []struct {
		name, script, undo, target string
		fails                      bool
		findings                   []string
	}{
		{
			name: "a smaller MTU", target: "10.90.0.2", findings: []string{"warning mtu: 1024 bytes of a possible 4096, because doc has MTU 1500"},
			script: "ip link set doc mtu 1500; ip address add 10.90.0.$own/24 dev doc",
		},
		{
			name: "routed", target: "10.90.2.2", findings: []string{"ok gid: 10.90.1.1"},
			script: "ip address add 10.90.$own.$own/24 dev doc; ip route add 10.90.0.0/16 via 10.90.$other.$other dev doc onlink",
		},
		{
			name: "routed by source", target: "10.90.2.2", findings: []string{"ok route: from 10.90.1.1 on doc"},
			script: `ip address add 10.90.$own.$own/24 dev doc; ip rule add from 10.90.$own.$own table 90
				ip route add 10.90.0.0/16 via 10.90.$other.$other dev doc onlink table 90`,
			undo: "ip rule del table 90",
		},
		{
			name: "in a VRF", target: "10.90.0.2", fails: true, findings: []string{"ok route: from 10.90.0.1 on doc", "failure loopback: ip link set doc nomaster"},
			script: "ip link add docvrf up type vrf table 91; ip link set doc master docvrf; ip address add 10.90.0.$own/24 dev doc",
			undo:   "ip link del docvrf",
		},
	} {
		t.Run(network.name, func(t *testing.T) {
			c := testbed.JoinCluster(t)
			testbed.Configure(t, fmt.Sprintf("own=%d other=%d\nip link add link rail0 name doc up type vlan id 90\n%s", c.Rank+1, 1+(c.Rank+1)%2, network.script),
				"ip link del doc\n"+network.undo)
			testbed.Await(t, "the GID", func() bool { return strings.Contains(doctorGIDs(t), "10.90.") })
			doctorAndDial(t, c, network.target, !network.fails, network.findings...)
			if !network.fails {
				testbed.WantFindings(t, uverbs.Diagnose(t.Context(), netip.Addr{}), true, "ok cm of rxe0: on doc, and connected")
			}
		})
	}
}

func doctorGIDs(t *testing.T) string {
	device, err := uverbs.Open("rxe0")
	expect.OK(t, err)
	defer device.Close()
	gids, err := device.GIDs(1)
	expect.OK(t, err)
	return fmt.Sprint(gids)
}

func TestDoctorNoticesAFirewall(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == 1 {
		testbed.Configure(t, `tc qdisc add dev rail0 ingress
			tc filter add dev rail0 ingress protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff action drop`, "tc qdisc del dev rail0 ingress")
	}
	doctorAndDial(t, c, c.RailName(1, 0), false, "ok neighbor of rxe0: link-layer", "failure peer of rxe0: got no answer", "failure peer: UDP port 4791")
}

// The default route leaves by a rail, and leads to an address that none of host 1's devices has.
func TestDoctorBehindADefaultRoute(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == 1 {
		testbed.Configure(t, "ip address add 10.91.0.2/32 dev mgmt", "ip address del 10.91.0.2/32 dev mgmt")
	} else {
		testbed.Configure(t, fmt.Sprint("ip route add default via ", c.RailAddr(1, 0)), "ip route del default")
	}
	doctorAndDial(t, c, "10.91.0.2", true, "warning peer of rxe0: programs then meet there over TCP", "ok peer: answers over TCP")
}
