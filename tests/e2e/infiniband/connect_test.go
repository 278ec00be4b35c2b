//go:build kernel && infiniband

package infiniband

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/layers"
	"github.com/pureverbs/pureverbs/tests/internal/subnet"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// subnetLevel is the service level that the guest's subnet manager gives every path.
const subnetLevel = 3

// cards gives the two cards partition tables, and returns settings for each.
func cards(t *testing.T, first, second []uint16) (a, b layers.Settings) {
	t.Helper()
	subnet.Partition(t, 0, first...)
	subnet.Partition(t, 1, second...)
	_, err := control.TakePaths()
	expect.OK(t, err)
	nodeA, nodeB := testbed.Pair(t)
	return layers.Settings{Device: nodeA.Device}, layers.Settings{Device: nodeB.Device}
}

var limitedFirst = []uint16{0x7fff, 0x8001}

// wantPaths checks the queue pairs that have been connected between the two cards since the last call.
func wantPaths(t *testing.T, partition uint16, level uint8) {
	t.Helper()
	paths, err := control.TakePaths()
	expect.OK(t, err)
	paths = slices.DeleteFunc(paths, func(p control.Path) bool { return p.QPN == p.RemoteQPN })
	if len(paths) < 2 || slices.ContainsFunc(paths, func(p control.Path) bool { return p.PKey|0x8000 != partition || p.ServiceLevel != level }) {
		t.Errorf("want the partition %#x and the level %d, got %+v", partition, level, paths)
	}
}

func visit(t *testing.T, listenHost string, server, client layers.Settings) {
	t.Helper()
	port := layers.Ports(layers.ServerPorts)
	wait := layers.Serve(t, listenHost, port, server)
	layers.Visit(t, "localhost", port, client)
	wait()
}

func formGroup(t *testing.T, hosts []string, settings ...layers.Settings) (devices []string) {
	t.Helper()
	members, errs := map[int]string{}, make([]error, len(hosts))
	for rank, host := range hosts {
		members[rank] = fmt.Sprint(host, ":", layers.Ports(1))
	}
	devices = make([]string, len(hosts))
	var all sync.WaitGroup
	for rank, s := range settings {
		all.Go(func() {
			devices[rank], errs[rank] = layers.Member(testbed.Context(t), group.Config{Rank: rank, Members: members, Lanes: 2, Device: s.Device, QP: s.QP})
		})
	}
	all.Wait()
	expect.OK(t, errors.Join(errs...))
	return devices
}

var localhosts = []string{"localhost", "localhost"}

func TestEveryLayerWithoutAnIPAddress(t *testing.T) {
	a, b := cards(t, limitedFirst, limitedFirst)
	visit(t, "localhost", a, b)
	formGroup(t, localhosts, a, b)
	wantPaths(t, 0x8001, subnetLevel)

	visit(t, "localhost", layers.Settings{}, layers.Settings{})
	formGroup(t, localhosts, layers.Settings{}, layers.Settings{})
	wantPaths(t, 0x8001, subnetLevel)

	conn, err := qp.Loopback(qp.Config{})
	expect.OK(t, err)
	defer conn.Close()
	expect.OK(t, conn.Send(testbed.Context(t), []byte("to itself")))
}

func TestCastWithoutAnIPAddress(t *testing.T) {
	cards(t, limitedFirst, limitedFirst)
	dir, data := t.TempDir(), testbed.Pattern(1<<20+17, 7)
	expect.OK(t, os.WriteFile(filepath.Join(dir, "0"), data, 0o600))
	port := layers.Ports(3)
	testbed.Shell(t, fmt.Sprintf(`
		cd %s
		printf 'localhost:%%d\n' %d %d %d >members
		cast="pureverbs cast --members members --rank"
		$cast 1 --device mlx5_1 1 & second=$!
		$cast 2 2 & third=$!
		$cast 0 0
		wait $second
		wait $third
		cmp 0 1
		cmp 0 2`, dir, port, port+1, port+2))
	wantPaths(t, 0x8001, subnetLevel)
}

func TestPeersAgreeOnAPartition(t *testing.T) {
	for name, c := range map[string]struct {
		first, second []uint16
		asked, want   uint16
	}{
		"the one that both have":           {[]uint16{0x7fff, 0x8001, 0x8002}, []uint16{0x7fff, 0x8003, 0x8002}, 0, 0x8002},
		"a limited member with a full one": {[]uint16{0x7fff, 0x8001}, []uint16{0xffff, 0x8003}, 0, 0xffff},
		"the one that the dialer asks for": {[]uint16{0xffff, 0x8001}, []uint16{0xffff, 0x8001}, 0x0001, 0x8001},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := cards(t, c.first, c.second)
			b.QP.Path.PKey = c.asked
			visit(t, "localhost", a, b)
			formGroup(t, localhosts, a, b)
			wantPaths(t, c.want, subnetLevel)
		})
	}
}

func TestPeersWithoutACommonPartitionAreTold(t *testing.T) {
	a, b := cards(t, limitedFirst, []uint16{0x7fff, 0x8002})
	listener, err := qp.Listen("localhost:0", qp.Config{Device: a.Device})
	expect.OK(t, err)
	defer listener.Close()
	_, err = qp.Dial(testbed.Context(t), listener.Addr().String(), qp.Config{Device: b.Device})
	expect.Error(t, err, syscall.ENETUNREACH, "{0x7fff, 0x8001}", "{0x7fff, 0x8002}", "full member")
	_, err = qp.Loopback(qp.Config{Device: b.Device, QP: uverbs.ConnectConfig{Path: uverbs.Path{PKey: 0x8001}}})
	expect.Error(t, err, uverbs.ErrInvalid, "0x8001", "{0x7fff, 0x8002}")
}

func TestLevelOfOneSideHoldsForBoth(t *testing.T) {
	a, b := cards(t, limitedFirst, limitedFirst)
	b.QP.Path.ServiceLevel = 9
	visit(t, "localhost", a, b)
	formGroup(t, localhosts, a, b)
	wantPaths(t, 0x8001, 9)
}

// The kernel refuses to ask the subnet manager for a while after any event of the port.
func TestLevelHoldsJustAfterAnEvent(t *testing.T) {
	from, to := cards(t, limitedFirst, limitedFirst)
	gid := func(card layers.Settings) netip.Addr {
		gids, err := card.Device.GIDs(1)
		expect.OK(t, err)
		return gids[0].Addr
	}
	query := kernel.PathQuery{Source: gid(from), Peer: gid(to), PKey: 0x8001}
	subnet.Announce(t, from.Device, uverbs.EventPKeyChange, func() error { return control.SetPartitions(0, limitedFirst...) })
	if path, err := kernel.QueryPath(testbed.Context(t), kernel.Host(), query); err != nil || path.SL != subnetLevel {
		t.Errorf("the path has the level %d: %v", path.SL, err)
	}
}

func TestAPortThatIsDownIsNotOffered(t *testing.T) {
	cards(t, limitedFirst, limitedFirst)
	subnet.Unplug(t, 0)
	if devices := formGroup(t, localhosts, layers.Settings{}, layers.Settings{}); !slices.Equal(devices, []string{"mlx5_1", "mlx5_1"}) {
		t.Errorf("the members use %v", devices)
	}
}

func TestIPoIBLeadsToItsCard(t *testing.T) {
	a, b := cards(t, []uint16{0xffff, 0x8001, 0x8002}, []uint16{0xffff, 0x8001, 0x8002})
	subnet.IPoIB(t, `
		for flag in /proc/sys/net/ipv4/conf/*/accept_local; do echo 1 >$flag; done
		for card in 0 1; do
			ip link set ib$card up
			ip link add link ib$card name part$card up type ipoib pkey 0x8002
			ip address add 10.79.0.$((card + 1))/24 dev part$card
		done
		ip link property add dev part1 altname the-second-cards-partition`, "part0", "part1")
	wantDevice := func(want string) func(*uverbs.Device, error) {
		return func(device *uverbs.Device, err error) {
			t.Helper()
			expect.OK(t, err)
			defer device.Close()
			if device.Name() != want {
				t.Errorf("got %s, want %s", device.Name(), want)
			}
		}
	}
	for _, name := range strings.Fields("ib1 part1 the-second-cards-partition") {
		wantDevice("mlx5_1")(uverbs.Open(name))
	}
	wantDevice("mlx5_1")(uverbs.OpenFor(netip.MustParseAddr("10.79.0.2")))
	wantDevice("mlx5_0")(uverbs.OpenFor(netip.MustParseAddr("10.79.0.77")))

	// Both ports are in one subnet, and each side leaves by its own.
	formGroup(t, []string{"10.79.0.1", "10.79.0.2"}, a, b)
	wantPaths(t, 0x8002, subnetLevel)
	if devices := formGroup(t, []string{"10.79.0.2", "10.79.0.1"}, layers.Settings{}, layers.Settings{}); !slices.Equal(devices, []string{"mlx5_1", "mlx5_0"}) {
		t.Errorf("the members use %v", devices)
	}
	visit(t, "", layers.Settings{}, layers.Settings{})

	port := layers.Ports(layers.ServerPorts)
	wait := layers.Serve(t, "10.79.0.2", port, layers.Settings{})
	dialed, shaken := layers.Visit(t, "10.79.0.2", port, layers.Settings{})
	wait()
	if dialed.Device != "mlx5_1" || shaken.Device != "mlx5_1" || dialed.QP.Path.PKey != 0x8002 {
		t.Errorf("Dial took %s and the partition %#x, and Handshake %s", dialed.Device, dialed.QP.Path.PKey, shaken.Device)
	}
	_, err := qp.Dial(testbed.Context(t), fmt.Sprint("10.79.0.2:", port), qp.Config{QP: uverbs.ConnectConfig{Path: uverbs.Path{PKey: 0x8001}}})
	expect.Error(t, err, uverbs.ErrInvalid, "is in the partition 0x8002")
}
