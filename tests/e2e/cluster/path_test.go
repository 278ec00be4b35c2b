//go:build kernel && cluster

package cluster

import (
	"encoding/binary"
	"fmt"
	"maps"
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/tests/internal/layers"
	"github.com/pureverbs/pureverbs/uverbs"
)

// captureDSCP returns a function that counts by DSCP the packets of connections that have arrived on an interface since.
func captureDSCP(t *testing.T, netdev string) func() map[uint8]int {
	nic, err := net.InterfaceByName(netdev)
	expect.OK(t, err)
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	expect.OK(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	expect.OK(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
	expect.OK(t, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: uint16(abi.ToBE16(unix.ETH_P_IP)), Ifindex: nic.Index}))
	return func() map[uint8]int {
		const udpPort, opcode, firstUnreliableOpcode = 22, 28, 0x20
		counts, header := map[uint8]int{}, make([]byte, opcode+1)
		for {
			if _, err := unix.Read(fd, header); err != nil {
				return counts
			}
			if header[9] == unix.IPPROTO_UDP && binary.BigEndian.Uint16(header[udpPort:]) == 4791 && header[opcode] < firstUnreliableOpcode {
				counts[header[1]>>2]++
			}
		}
	}
}

func TestEveryQueuePairTakesTheKernelsTrafficClass(t *testing.T) {
	c := testbed.JoinCluster(t)
	const port = "/sys/kernel/config/rdma_cm/rxe0/ports/1"
	testbed.Configure(t, `
		modprobe configfs
		mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
		mkdir /sys/kernel/config/rdma_cm/rxe0
		echo 106 >`+port+`/default_roce_tos`, `
		echo 0 >`+port+`/default_roce_tos
		rmdir /sys/kernel/config/rdma_cm/rxe0`)
	captured := captureDSCP(t, "rail0")
	wantOnly := func(what string, dscp uint8) {
		t.Helper()
		if got := captured(); got[dscp] == 0 || !maps.Equal(got, map[uint8]int{dscp: got[dscp]}) {
			t.Errorf("%s: got these packets for each DSCP: %v; want only %d", what, got, dscp)
		}
		c.Barrier(what)
	}
	formGroup(t, c, func(rank int) string { return c.RailName(rank, 0) }, group.Config{}, "rxe0")
	wantOnly("a group on the rail's names", 26)
	formGroup(t, c, c.Name, group.Config{Lanes: 2}, "rxe0")
	visitFirst(t, c, c.Name(0), c.Name(0), layers.Settings{}, from(t, "10.77.0.2"))
	wantOnly("all that meets over TCP", 26)
	formGroup(t, c, c.Name, group.Config{QP: uverbs.ConnectConfig{Path: uverbs.Path{TrafficClass: 160}}}, "rxe0")
	wantOnly("a group with a class of its own", 40)
}

// routeRail turns rail 0 into a routed fabric, on which host r is 10.88.r.1, and takes the other addresses off the rails.
// The routes go into the given table.
func routeRail(t *testing.T, c *testbed.Cluster, table string) {
	script := fmt.Sprintf("ip -4 address flush dev rail0\nip -4 address flush dev rail1\nip address add 10.88.%d.1/32 dev rail0\n", c.Rank)
	for rank := range c.Size {
		if rank != c.Rank {
			script += fmt.Sprintf("ip route add 10.88.%d.0/24 via 10.88.%[1]d.1 dev rail0 onlink table %s\n", rank, table)
		}
	}
	testbed.Configure(t, script, fmt.Sprintf("ip -4 address flush dev rail0\nip address add %v/24 dev rail0\nip address add %v/24 dev rail1",
		c.RailAddr(c.Rank, 0), c.RailAddr(c.Rank, 1)))
}

func TestRoutedIPv4FabricWithIPv6Management(t *testing.T) {
	c := testbed.JoinCluster(t)
	routeRail(t, c, "main")
	testbed.Configure(t, fmt.Sprintf("ip address add fd76::%d/64 dev mgmt nodad", c.Rank+1), "ip -6 address flush dev mgmt scope global")
	visitFirst(t, c, "fd76::1", "fd76::1", layers.Settings{}, from(t, "10.88.1.1"))
	formGroup(t, c, func(rank int) string { return fmt.Sprint("fd76::", rank+1) }, group.Config{}, "rxe0")
}

func TestFabricRoutedByRulesOnTheSource(t *testing.T) {
	c := testbed.JoinCluster(t)
	routeRail(t, c, "88")
	testbed.Configure(t, fmt.Sprintf(`
		ip rule add from 10.88.%d.1 table 88
		ip route add default via 10.88.9.9 dev rail0 onlink table 88
		ip route add default via 10.76.0.254`, c.Rank), `
		ip rule del table 88
		ip route del default`)
	visitFirst(t, c, c.Name(0), c.Name(0), layers.Settings{}, from(t, "10.88.1.1"))
	formGroup(t, c, c.Name, group.Config{}, "rxe0")
	formGroup(t, c, func(rank int) string { return fmt.Sprintf("10.88.%d.1", rank) }, group.Config{}, "rxe0")
	conn, err := dialFirst(t, c, "10.88.0.1", "10.88.0.1", qp.Config{})
	if c.Rank == 1 {
		expect.OK(t, err)
		from(t, "10.88.1.1")(conn.Info())
	}
}

func TestVLANWithASmallerMTUThanItsPort(t *testing.T) {
	c := testbed.JoinCluster(t)
	testbed.Configure(t, fmt.Sprintf(`
		ip link add link rail1 name storage mtu 1500 up type vlan id 5
		ip address add 10.5.0.%d/24 dev storage`, c.Rank+1), "ip link del storage")
	testbed.Await(t, "the VLAN's GID", func() bool {
		device, err := uverbs.Open("storage")
		expect.OK(t, err)
		defer device.Close()
		gid, _, err := device.Source(0, uverbs.GID{Netdev: "storage"}, c.RailAddr(0, 0))
		return err == nil && gid.Addr.Is4()
	})
	visitFirst(t, c, "10.5.0.1", "10.5.0.1", layers.Settings{}, func(info qp.Info) {
		from(t, "10.5.0.2")(info)
		if info.QP.MTU != 1024 {
			t.Errorf("packets carry %d bytes", info.QP.MTU)
		}
	})
	formGroup(t, c, func(rank int) string { return fmt.Sprint("10.5.0.", rank+1) }, group.Config{}, "rxe1")
}
