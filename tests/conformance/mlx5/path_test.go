//go:build kernel && mlx5

package mlx5

import (
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/layers"
	"github.com/pureverbs/pureverbs/uverbs"
)

func awaitGID(t *testing.T, addr string) {
	device := testbed.One(t).Device
	testbed.Await(t, "the GID "+addr, func() bool {
		gids, err := device.GIDs(0)
		return err == nil && slices.ContainsFunc(gids, func(g uverbs.GID) bool { return g.Addr.String() == addr && g.Type == uverbs.GIDRoCEv2 })
	})
}

// pathsOfEveryLayer connects in each way at host, and returns the paths of all queue pairs but those to themselves.
func pathsOfEveryLayer(t *testing.T, host string, s layers.Settings) []control.Path {
	t.Helper()
	_, err := control.TakePaths()
	expect.OK(t, err)
	port := layers.Ports(layers.ServerPorts + 2)
	wait := layers.Serve(t, host, port+2, s)
	layers.Visit(t, host, port+2, s)
	wait()
	var all sync.WaitGroup
	var errs [2]error
	for rank := range errs {
		members := map[int]string{0: fmt.Sprint(host, ":", port), 1: fmt.Sprint(host, ":", port+1)}
		all.Go(func() {
			_, errs[rank] = layers.Member(testbed.Context(t), group.Config{Rank: rank, Members: members, QP: s.QP})
		})
	}
	all.Wait()
	paths, err := control.TakePaths()
	expect.OK(t, errors.Join(err, errs[0], errs[1]))
	paths = slices.DeleteFunc(paths, func(p control.Path) bool { return p.QPN == p.RemoteQPN })
	const ends = 2 * (layers.ServerPorts + 2) // with a lane and a link
	if len(paths) < ends {
		t.Fatalf("only %d queue pairs were connected", len(paths))
	}
	return paths
}

func TestTrafficClassSelectsThePriorityOfAVLAN(t *testing.T) {
	// The kernel gives class 106 the socket priority 2.
	testbed.Configure(t, `
		ip link add link eth0 name lossless mtu 1500 up type vlan id 9 egress-qos-map 0:1 2:3
		ip address add 10.9.0.1/24 dev lossless`, "ip link del lossless")
	awaitGID(t, "10.9.0.1")
	for _, c := range []struct {
		path     uverbs.Path
		priority uint8
	}{{uverbs.Path{}, 1}, {uverbs.Path{TrafficClass: 106}, 3}, {uverbs.Path{TrafficClass: 106, ServiceLevel: 5}, 5}} {
		for _, got := range pathsOfEveryLayer(t, "10.9.0.1", layers.Settings{QP: uverbs.ConnectConfig{Path: c.path}}) {
			if got.VLAN != 9 || got.Priority != c.priority || got.DSCP != c.path.TrafficClass>>2 || got.MTU != 1024 {
				t.Errorf("with %+v, want the priority %d on VLAN 9 and an MTU of 1024, got %+v", c.path, c.priority, got)
			}
		}
	}
}

func TestHardwareRetriesForAsLongAsTheKernel(t *testing.T) {
	const kernels = 17 * time.Second // on Linux 6.1; later ones take half
	for _, host := range []string{"10.78.0.1", "localhost"} {
		for _, got := range pathsOfEveryLayer(t, host, layers.Settings{}) {
			if total := got.AckTimeout * time.Duration(got.RetryCount+1); total < kernels {
				t.Errorf("at %s, a queue pair gives up after %v", host, total)
			}
		}
	}
}

func TestOnlyTheLibrarysOwnBuffersAreRelaxed(t *testing.T) {
	groups := testgroup.Join(t, testbed.Nodes(t, 1), group.Config{})
	const heapSize = 3 << 20
	heap, err := shmem.New(testbed.Context(t), groups[0], heapSize)
	expect.OK(t, err)
	defer heap.Close()
	conn, err := qp.Loopback(qp.Config{})
	expect.OK(t, err)
	defer conn.Close()
	expect.OK(t, conn.Send(testbed.Context(t), make([]byte, 10_000)))

	regions, err := control.Regions()
	expect.OK(t, err)
	var own, heaps int
	for _, region := range regions {
		isHeap := region.Length >= heapSize
		if isHeap {
			heaps++
		} else {
			own++
		}
		if region.RelaxedOrdering == isHeap {
			t.Errorf("got %+v", region)
		}
	}
	if heaps != 1 || own < 3 {
		t.Errorf("there are %d heaps and %d other regions", heaps, own)
	}
}

func wantSource(t *testing.T, want string) {
	t.Helper()
	conn, err := qp.Loopback(qp.Config{})
	expect.OK(t, err)
	defer conn.Close()
	if got := conn.Info().QP.Source.Addr.String(); got != want {
		t.Errorf("a connection leaves from %s, want %s", got, want)
	}
}

func TestPodSendsFromItsOwnAddress(t *testing.T) {
	if testbed.Role() == "pod" {
		device, err := uverbs.Open("net1")
		expect.OK(t, err)
		defer device.Close()
		wantSource(t, "10.78.0.50")
		for _, host := range []string{"10.78.0.50", "localhost"} {
			for _, got := range pathsOfEveryLayer(t, host, layers.Settings{}) {
				if got.Source.String() != "10.78.0.50" {
					t.Errorf("at %s, got %+v", host, got)
				}
			}
		}
		return
	}
	testbed.Configure(t, `
		ip netns add pod
		ip link add link eth0 name net1 netns pod type macvlan mode bridge
		ip -n pod -batch - <<-LINKS
			link set lo up
			link set net1 up
			address add 10.78.0.50/24 dev net1
		LINKS`, "ip -n pod link del net1; ip netns del pod")
	awaitGID(t, "10.78.0.50")
	child := testbed.Child(t, "pod")
	inPod := exec.CommandContext(t.Context(), "nsenter", append([]string{"--net=/run/netns/pod"}, child.Args...)...)
	inPod.Env = child.Env
	if output, err := inPod.CombinedOutput(); err != nil {
		t.Errorf("in the pod: %v\n%s", err, output)
	}

	// The host, for its part, never takes the pod's address, even if it has none of that IP version.
	testbed.Configure(t, "ip address del 10.78.0.1/24 dev eth0", "mlx5-up")
	wantSource(t, "fd78::1")
}

func TestSourceFollowsRoutesZonesAndVRFs(t *testing.T) {
	testbed.Configure(t, `
		ip link add blue up type vrf table 70
		ip link add link eth0 name blue0 master blue up type vlan id 70
		ip address add 10.70.0.1/24 dev blue0
		ip route add 10.71.0.0/16 via 10.70.0.254 table 70
		ip link add link eth0 name zoned type vlan id 71
		ip link set zoned addrgenmode none up
		ip address add fe80::71/64 dev zoned nodad
		ip address add 169.254.7.1/16 dev zoned
		ip link property add dev zoned altname another-name-of-the-vlan
		ip address add 10.72.0.1/32 dev eth0
		ip route add 10.73.0.0/16 via 10.78.0.254 table 72
		ip rule add from 10.72.0.1 table 72`, `
		ip rule del table 72
		ip route flush table 72
		ip address del 10.72.0.1/32 dev eth0
		ip link del zoned
		ip link del blue0
		ip link del blue`)
	for _, addr := range []string{"10.70.0.1", "fe80::71", "169.254.7.1", "10.72.0.1"} {
		awaitGID(t, addr)
	}
	for _, name := range []string{"blue0", "blue", "another-name-of-the-vlan"} {
		device, err := uverbs.Open(name)
		expect.OK(t, err)
		expect.OK(t, device.Close())
	}
	for peer, want := range map[string]string{
		"10.78.0.9": "10.78.0.1", "10.70.0.9": "10.70.0.1", "10.71.3.3": "10.70.0.1", "10.70.0.1": "10.70.0.1",
		"10.73.0.9": "10.72.0.1", "fe80::9%zoned": "fe80::71", "fd78::9": "fd78::1",
	} {
		device, err := uverbs.OpenFor(netip.MustParseAddr(peer))
		expect.OK(t, err)
		source, _, err := device.Source(0, uverbs.GID{}, netip.MustParseAddr(peer))
		expect.OK(t, errors.Join(err, device.Close()))
		if source.Addr.String() != want {
			t.Errorf("%s is reached from %v, want %s", peer, source, want)
		}
	}
	source, _, err := testbed.One(t).Device.Source(0, uverbs.GID{}, netip.MustParseAddr("2001:db8::1"))
	if err != nil || !source.Addr.Is4() || source.Addr.IsLinkLocalUnicast() {
		t.Errorf("for an address on another network, got %v and %v", source, err)
	}
}
