//go:build kernel && cluster

package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/tests/internal/layers"
	"github.com/pureverbs/pureverbs/uverbs"
)

// sharedPorts returns the first of count unused ports, the same on every host.
func sharedPorts(c *testbed.Cluster, count int) int { return testbed.Swap(c, layers.Ports(count))[0] }

// visitFirst has the second host connect to the first in each way. The first listens on listenHost.
// check is called on the second host with the connections of qp.Dial and qp.Handshake.
func visitFirst(t *testing.T, c *testbed.Cluster, listenHost, dialHost string, s layers.Settings, check func(qp.Info)) {
	t.Helper()
	port, wait := sharedPorts(c, layers.ServerPorts), func() {}
	if c.Rank == 0 {
		wait = layers.Serve(t, listenHost, port, s)
	}
	c.Barrier("listening")
	if c.Rank == 1 {
		dialed, shaken := layers.Visit(t, dialHost, port, s)
		check(dialed)
		check(shaken)
	}
	wait()
	c.Barrier("visited")
}

func from(t *testing.T, want string) func(qp.Info) {
	return func(info qp.Info) {
		t.Helper()
		if got := info.QP.Source.Addr.String(); got != want {
			t.Errorf("the connection leaves from %s on %s, want %s", got, info.Device, want)
		}
	}
}

func membersAt(c *testbed.Cluster, host func(rank int) string) map[int]string {
	port, members := sharedPorts(c, 1), map[int]string{}
	for rank := range c.Size {
		members[rank] = net.JoinHostPort(host(rank), fmt.Sprint(port))
	}
	return members
}

// formGroup has all hosts pass data through a group, and fails unless this one uses the given device.
func formGroup(t *testing.T, c *testbed.Cluster, host func(rank int) string, config group.Config, wantDevice string) {
	t.Helper()
	config.Rank, config.Members = c.Rank, membersAt(c, host)
	device, err := layers.Member(testbed.Context(t), config)
	expect.OK(t, err)
	if device != wantDevice {
		t.Errorf("the group is on %s, want %s", device, wantDevice)
	}
	c.Barrier("left")
}

func TestManagementNames(t *testing.T) {
	c := testbed.JoinCluster(t)
	visitFirst(t, c, c.Name(0), c.Name(0), layers.Settings{}, from(t, "10.77.0.2"))
	formGroup(t, c, c.Name, group.Config{Lanes: 2}, "rxe0")
}

func TestDeviceNarrowsTheOffer(t *testing.T) {
	c := testbed.JoinCluster(t)
	var s layers.Settings
	if c.Rank == 1 {
		device, err := uverbs.Open("rail1")
		expect.OK(t, err)
		defer device.Close()
		s.Device = device
	}
	visitFirst(t, c, c.Name(0), c.Name(0), s, from(t, "10.77.1.2"))
	formGroup(t, c, c.Name, group.Config{Device: s.Device}, "rxe1")
}

func TestCastAmongManagementNames(t *testing.T) {
	c := testbed.JoinCluster(t)
	path, data := filepath.Join(t.TempDir(), "weights"), testbed.Pattern(1<<20+17, 7)
	if c.Rank == 0 {
		expect.OK(t, os.WriteFile(path, data, 0o600))
	}
	names := make([]string, c.Size)
	for rank := range names {
		names[rank] = c.Name(rank)
	}
	expect.OK(t, os.WriteFile(path+".members", []byte(strings.Join(names, "\n")), 0o600))
	testbed.Shell(t, fmt.Sprintf("pureverbs cast --members %s.members --rank %d %[1]s", path, c.Rank))
	got, err := os.ReadFile(path)
	expect.OK(t, err)
	if len(got) != len(data) {
		t.Fatalf("the copy has %d bytes, want %d", len(got), len(data))
	}
	testbed.Check(t, got, 7)
}

func TestFirstDevicesOnDifferentRails(t *testing.T) {
	c := testbed.JoinCluster(t)
	device := "rxe0"
	if c.Rank == 1 {
		device = "rxe9"
		testbed.Configure(t, "rdma dev set rxe0 name rxe9", "rdma dev set rxe9 name rxe0")
	}
	formGroup(t, c, c.Name, group.Config{}, device)
	visitFirst(t, c, c.Name(0), c.Name(0), layers.Settings{}, func(info qp.Info) {
		if own, peer := info.QP.Source.Addr.As4(), info.QP.Remote.GID.As4(); own[2] != peer[2] {
			t.Errorf("the connection is between %v and %v", own, peer)
		}
	})
}

func TestGroupTakesTheRailThatAllHave(t *testing.T) {
	c := testbed.JoinCluster(t)
	if addr := c.RailAddr(c.Rank, 0); c.Rank == c.Size-1 {
		testbed.Configure(t, fmt.Sprintf("ip address del %v/24 dev rail0", addr), fmt.Sprintf("ip address add %v/24 dev rail0", addr))
	}
	formGroup(t, c, c.Name, group.Config{}, "rxe1")
}

// dropRoCE makes an interface lose its RDMA packets, and nothing else.
func dropRoCE(t *testing.T, netdev string) {
	testbed.Configure(t, fmt.Sprintf(`
		tc qdisc add dev %[1]s ingress
		tc filter add dev %[1]s ingress protocol ip u32 match ip dport 4791 0xffff action drop`, netdev), "tc qdisc del dev "+netdev+" ingress")
}

// dialFirst has the second host dial a listener of the first, and returns its outcome. On the others it returns nil and nil.
func dialFirst(t *testing.T, c *testbed.Cluster, listenHost, dialHost string, listening qp.Config) (conn *qp.Conn, err error) {
	t.Helper()
	port := fmt.Sprint(sharedPorts(c, 1))
	if c.Rank == 0 {
		listener, err := qp.Listen(net.JoinHostPort(listenHost, port), listening)
		expect.OK(t, err)
		t.Cleanup(func() { expect.OK(t, listener.Close()) })
	}
	c.Barrier("listening")
	if c.Rank == 1 {
		if conn, err = qp.Dial(testbed.Context(t), net.JoinHostPort(dialHost, port), qp.Config{}); err == nil {
			t.Cleanup(func() { expect.OK(t, conn.Close()) })
		}
	}
	c.Barrier("dialed")
	return conn, err
}

func TestAPairThatCarriesNothingIsPassedOver(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == 0 {
		dropRoCE(t, "rail0")
	}
	conn, err := dialFirst(t, c, c.Name(0), c.Name(0), qp.Config{})
	if c.Rank == 1 {
		expect.OK(t, err)
		from(t, "10.77.1.2")(conn.Info())
	}
	c.Barrier("checked")
	if c.Rank == 0 {
		dropRoCE(t, "rail1")
	}
	_, err = dialFirst(t, c, c.Name(0), c.Name(0), qp.Config{})
	if c.Rank == 1 && (err == nil || strings.Count(err.Error(), "no packet got through") != 2 || strings.Contains(err.Error(), "died")) {
		t.Errorf("with both rails cut, got %v", err)
	}
}

func TestWildcardListenerMeetsOnlyIfAsked(t *testing.T) {
	c := testbed.JoinCluster(t)
	_, err := dialFirst(t, c, "", c.Name(0), qp.Config{})
	if c.Rank == 1 {
		expect.Error(t, err, syscall.ECONNREFUSED, "MeetOverTCP")
	}
	for _, host := range []string{c.Name(0), c.RailName(0, 1)} {
		_, err = dialFirst(t, c, "", host, qp.Config{MeetOverTCP: true})
		expect.OK(t, err)
	}
}

func TestListenerOnOneDeviceSaysSo(t *testing.T) {
	c := testbed.JoinCluster(t)
	device, err := uverbs.Open("rxe0")
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, device.Close()) })
	_, err = dialFirst(t, c, "", c.RailName(0, 1), qp.Config{Device: device})
	if c.Rank == 1 {
		expect.Error(t, err, uverbs.ErrRejected, "limited to the device rxe0", "came through rxe1")
	}
}

// The dialer's management interface can do RDMA, and the listener's cannot.
func TestOnlyOneManagementInterfaceHasRDMA(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == 1 {
		testbed.Configure(t, "rdma link add rxe7 type rxe netdev mgmt", "rdma link del rxe7")
	}
	conn, err := dialFirst(t, c, c.Name(0), c.Name(0), qp.Config{})
	if c.Rank == 1 {
		expect.OK(t, err)
		from(t, "10.77.0.2")(conn.Info())
	}
}

// autoStream has the second host dial the first with the network "auto" on both sides, and returns both ends' view.
func autoStream(t *testing.T, c *testbed.Cluster, host string) (transport string, fallback error) {
	t.Helper()
	ctx, addr := testbed.Context(t), net.JoinHostPort(host, fmt.Sprint(sharedPorts(c, 1)))
	if c.Rank == 0 {
		listener, err := new(socket.ListenConfig).Listen(ctx, "auto", addr)
		expect.OK(t, err)
		defer listener.Close()
		fallback = listener.(*socket.Listener).Fallback()
	}
	c.Barrier("listening")
	defer c.Barrier("dialed")
	if c.Rank != 1 {
		return "", fallback
	}
	conn, err := (&socket.Dialer{FallbackDelay: time.Minute}).DialContext(ctx, "auto", addr)
	expect.OK(t, err)
	defer conn.Close()
	return conn.(*socket.Conn).Transport(), conn.(*socket.Conn).Fallback()
}

func TestAutoStaysOnTCPAndSaysHowToGetRDMA(t *testing.T) {
	c := testbed.JoinCluster(t)
	transport, fallback := autoStream(t, c, c.Name(0))
	if c.Rank < 2 {
		expect.Error(t, fallback, uverbs.ErrNoDevice, `network "rdma" at both ends`)
	}
	if c.Rank == 1 && transport != "tcp" {
		t.Errorf("the stream uses %s", transport)
	}
}

func TestJoinNamesTheMemberThatIsMissing(t *testing.T) {
	c := testbed.JoinCluster(t)
	members := membersAt(c, c.Name)
	members[c.Size] = net.JoinHostPort(c.Name(0), "1")
	// The lowest rank must outlast the others, who learn from it whom it waits for.
	limit := 4 * time.Second
	if c.Rank == 0 {
		limit = 6 * time.Second
	}
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	_, err := group.Join(ctx, group.Config{Rank: c.Rank, Members: members})
	if missing, is := errors.AsType[*group.MemberError](err); !is || missing.Rank != c.Size {
		t.Errorf("got %v, want an error about member %d", err, c.Size)
	}
}
