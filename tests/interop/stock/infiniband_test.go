//go:build kernel && mlx5

package stock

import (
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/subnet"
)

// needInfiniBand gives both ports the default partition as limited members, partition 1
// as full members, and partition 2 as one of each.
func needInfiniBand(t *testing.T) {
	if !infiniBand() || !twoCards() {
		t.Skip("needs --infiniband and --cards 2")
	}
	subnet.Partition(t, 0, 0x7fff, 0x8001, 0x8002)
	subnet.Partition(t, 1, 0x7fff, 0x8001, 0x0002)
}

func TestInfiniBandWithoutAddresses(t *testing.T) {
	needInfiniBand(t)
	for program, pkeys := range map[string][2]uint16{
		"ib_write_bw --pkey_index 1": {0x8001, 0x8001},
		"ib_read_bw --pkey_index 2":  {0x8002, 0x0002},
	} {
		program += " -F -x 0 -n 20 -S 6"
		a, b := pathsOf(t, program+" -d mlx5_0", program+" -d mlx5_1 localhost", tcpListens)
		if [2]uint16{a.PKey, b.PKey} != pkeys || a.ServiceLevel != 6 || a.DestinationLID != 6 || b.DestinationLID != 5 || a.Source != b.Destination {
			t.Errorf("%s took the paths %+v and %+v", program, a, b)
		}
	}
	// The ping-pongs take the first partition.
	expectRefusal(t, "ibv_rc_pingpong -e -g 0 -d mlx5_0", "ibv_rc_pingpong -e -g 0 -d mlx5_1 localhost", tcpListens, retriesExceeded)
	subnet.Partition(t, 0, 0xffff)
	const options = " -e -c -n 20 -g 0"
	for _, program := range []string{"ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong"} {
		runPair(t, program+options+" -d mlx5_0", program+options+" -d mlx5_1 localhost", tcpListens)
	}
}

func TestInfiniBandWithIPoIB(t *testing.T) {
	needInfiniBand(t)
	subnet.IPoIB(t, `for card in 0 1; do
		ip address add 10.80.0.$((card + 1))/24 dev ib$card
		ip link set ib$card up
		ip link add link ib$card name ib$card.8001 up type ipoib pkey 0x8001
		ip address add 10.81.0.$((card + 1))/24 dev ib$card.8001
	done`, "ib0", "ib0.8001", "ib1.8001")
	a, b := pathsOf(t, "rping -s -a 10.81.0.2 -V -C 5", "rping -c -I 10.81.0.1 -a 10.81.0.2 -V -C 5", cmListens)
	if a.Card != 0 || b.Card != 1 || a.PKey != 0x8001 || b.PKey != 0x8001 || a.DestinationLID != 6 || a.ServiceLevel != b.ServiceLevel {
		t.Errorf("rping took the paths %+v and %+v", a, b)
	}
	runPair(t, "udaddy -b 10.81.0.1", "udaddy -b 10.81.0.2 -s 10.81.0.1", cmListens)
	// Two limited members get no path, even where they are one port.
	expectRefusal(t, "rping -s -a 10.80.0.1", "rping -c -a 10.80.0.1", cmListens, "RDMA_CM_EVENT_ROUTE_ERROR")
}
