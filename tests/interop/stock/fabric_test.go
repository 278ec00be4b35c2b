//go:build kernel && mlx5

package stock

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
)

// The runner promises what it was asked to give the guest: the devices, and on Ethernet their addresses.
func twoCards() bool   { return strings.Contains(os.Getenv("PUREVERBS_TEST_DEVICES"), "mlx5_1") }
func infiniBand() bool { return os.Getenv("PUREVERBS_TEST_ADDRS") == "" }

// pathsOf returns the paths of the two queue pairs that a pair of programs connects, card 0's first.
func pathsOf(t *testing.T, serverLine, clientLine string, listening func(*testing.T) bool) (a, b control.Path) {
	t.Helper()
	_, err := control.TakePaths()
	expect.OK(t, err)
	runPair(t, serverLine, clientLine, listening)
	paths, err := control.TakePaths()
	expect.OK(t, err)
	if len(paths) != 2 {
		t.Fatalf("the programs connected %+v, want two queue pairs", paths)
	}
	slices.SortFunc(paths, func(a, b control.Path) int { return a.Card - b.Card })
	return paths[0], paths[1]
}

// expectRefusal runs a pair of programs whose client must fail, saying why.
func expectRefusal(t *testing.T, serverLine, clientLine string, listening func(*testing.T) bool, why string) {
	t.Helper()
	server := startServer(t, serverLine, listening)
	client := start(t, clientLine)
	<-client.ended
	server.kill()
	if client.err == nil || !strings.Contains(client.output.String(), why) {
		t.Errorf("%s: %v, want a failure with %q\n%s", clientLine, client.err, why, &client.output)
	}
}

const retriesExceeded = "transport retry counter exceeded"

func TestTwoEthernetCards(t *testing.T) {
	if !twoCards() || infiniBand() {
		t.Skip("needs --cards 2")
	}
	for _, pair := range [][4]string{
		{"10.78.0.1", "10.78.0.2", "rping -s -a 10.78.0.2 -V -C 5", "rping -c -I 10.78.0.1 -a 10.78.0.2 -V -C 5"},
		{"fd78::1", "fd78::2", "rping -s -a fd78::1 -V -C 5", "rping -c -I fd78::2 -a fd78::1 -V -C 5"},
	} {
		a, b := pathsOf(t, pair[2], pair[3], cmListens)
		if a.Card != 0 || b.Card != 1 || a.Source.String() != pair[0] || a.Destination.String() != pair[1] || b.Source != a.Destination {
			t.Errorf("%s took the paths %+v and %+v", pair[3], a, b)
		}
	}
	for _, program := range []string{"ibv_rc_pingpong -g 3 -c -n 20", "ibv_uc_pingpong -g 5 -c -n 20", "ibv_ud_pingpong -g 0 -c -n 20"} {
		runPair(t, program+" -e -d mlx5_0", program+" -e -d mlx5_1 localhost", tcpListens)
	}
	// The same link-local address, as RoCE v1 at one end and v2 at the other.
	expectRefusal(t, "ibv_rc_pingpong -e -d mlx5_0 -g 0", "ibv_rc_pingpong -e -d mlx5_1 -g 1 localhost", tcpListens, retriesExceeded)
}

func TestConnectionManagerOnAVLAN(t *testing.T) {
	if infiniBand() {
		t.Skip("needs an Ethernet port")
	}
	testbed.Configure(t, `ip link add link eth0 name eth0.100 mtu 1500 up type vlan id 100 egress-qos-map 0:5
		ip address add 10.79.0.1/24 dev eth0.100`, "ip link del eth0.100")
	testbed.Await(t, "the VLAN's GIDs", func() bool {
		entries := 0
		for i := range 16 {
			text, _ := os.ReadFile(fmt.Sprint("/sys/class/infiniband/mlx5_0/ports/1/gids/", i)) // it may be changing
			entries += strings.Count(string(text), ":ffff:0a4f:0001")
		}
		return entries == 2
	})
	a, _ := pathsOf(t, "rping -s -a 10.79.0.1 -V -C 5", "rping -c -a 10.79.0.1 -V -C 5", cmListens)
	if a.VLAN != 100 || a.Priority != 5 || a.MTU != 1024 || a.Source != netip.MustParseAddr("10.79.0.1") {
		t.Errorf("rping took the path %+v, want VLAN 100, priority 5 and an MTU of 1024", a)
	}
}

func TestPathShowsWhatAProgramAskedFor(t *testing.T) {
	if infiniBand() {
		t.Skip("needs an Ethernet port")
	}
	const program = "ib_write_bw -F -d mlx5_0 -x 3 -n 5 -s 64 -m 512 -u 17 --tclass 106"
	a, b := pathsOf(t, program, program+" localhost", tcpListens)
	if a.RetryCount == 0 { // the server only receives, and so sets no timers; either side may connect first
		a = b
	}
	if a.SourceIndex != 3 || !a.RoCEv2 || a.DSCP != 26 || a.MTU != 512 || a.AckTimeout != 4096<<17 || a.RetryCount != 7 {
		t.Errorf("%s took the path %+v", program, a)
	}
}

// Unless it is told not to, perftest asks for relaxed ordering where the device has it.
func TestRelaxedOrderingShows(t *testing.T) {
	for flag, want := range map[string]bool{"": true, "--disable_pcie_relaxed": false} {
		const size = 1 << 20
		server := startServer(t, fmt.Sprint("ib_write_bw -F -d mlx5_0 -D 600 -t 1 -s ", size, " ", flag), tcpListens)
		client := start(t, fmt.Sprint("ib_write_bw -F -d mlx5_0 -D 600 -t 1 -s ", size, " ", flag, " localhost"))
		var buffers []control.Region
		testbed.Await(t, "both buffers", func() bool {
			regions, err := control.Regions()
			expect.OK(t, err)
			buffers = slices.DeleteFunc(regions, func(r control.Region) bool { return r.Length < size })
			return len(buffers) == 2
		})
		got, err := control.RelaxedOrdering(buffers[0].Key)
		client.kill()
		server.kill()
		if err != nil || got != want {
			t.Errorf("with %q, relaxed ordering is %t, %v", flag, got, err)
		}
	}
}
