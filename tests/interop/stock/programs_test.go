//go:build kernel && mlx5

package stock

import (
	"strconv"
	"strings"
	"testing"
)

// GID 1 is RoCE v2 on the link-local address, 3 on IPv4 and 5 on IPv6. GID 0 is RoCE v1.
func TestPairsOverTCP(t *testing.T) {
	for _, pair := range [][2]string{
		{"rc", "ibv_rc_pingpong -g 3 -c -n 20"},
		{"rc-events", "ibv_rc_pingpong -g 5 -c -e -s 16 -n 100"},
		{"rc-large", "ibv_rc_pingpong -g 3 -c -e -s 3000000 -n 10"},
		{"rc-new-api", "ibv_rc_pingpong -g 1 -c -N -t -n 20"},
		{"uc", "ibv_uc_pingpong -g 3 -c -e -n 50"},
		{"ud", "ibv_ud_pingpong -g 0 -c -e -n 50"},
		{"srq", "ibv_srq_pingpong -g 3 -c -e -q 4 -n 100"},
		{"write", "ib_write_bw -F -x 3 -n 200"},
		{"read", "ib_read_bw -F -x 3 -n 200"},
		{"send", "ib_send_bw -F -x 3 -n 200"},
		{"dc-write", "ib_write_bw -c DC -F -x 3 -n 200"},
		{"dc-read", "ib_read_lat -c DC -F -x 3 -n 50"},
		{"dc-send", "ib_send_bw -c DC -F -x 3 -n 200"},
		{"compare-swap", "ib_atomic_lat -F -x 3 -n 50 -A CMP_AND_SWAP"},
	} {
		t.Run(pair[0], func(t *testing.T) { runPair(t, pair[1], pair[1]+" 10.78.0.1", tcpListens) })
	}
}

func TestPairsOverTheConnectionManager(t *testing.T) {
	for _, pair := range [][3]string{
		{"rping", "rping -s -a 10.78.0.1 -V -C 20", "rping -c -a 10.78.0.1 -V -C 20"},
		{"rping-ipv6", "rping -s -a fd78::1 -V -C 5", "rping -c -a fd78::1 -V -C 5"},
		{"ucmatose", "ucmatose -b 10.78.0.1", "ucmatose -s 10.78.0.1"},
		{"udaddy", "udaddy -b 10.78.0.1", "udaddy -s 10.78.0.1"},
	} {
		t.Run(pair[0], func(t *testing.T) { runPair(t, pair[1], pair[2], cmListens) })
	}
}

func TestExact(t *testing.T) {
	t.Run("plain", func(t *testing.T) { run(t, "exact 1000") })
	t.Run("dc", func(t *testing.T) { run(t, "dc_exact 400") })
	t.Run("wide-cqe", func(t *testing.T) { run(t, "env MLX5_CQE_SIZE=128 exact 300") })
	t.Run("plain-doorbells", func(t *testing.T) { run(t, "env MLX5_SHUT_UP_BF=1 exact 300") })
	t.Run("delayed", func(t *testing.T) {
		delay(t)
		run(t, "exact 200")
	})
}

func TestFeatures(t *testing.T) {
	for name := range strings.FieldsSeq("resize overrun srq-events windows reregister multicast send-error timestamps") {
		t.Run(name, func(t *testing.T) { run(t, "features "+name) })
	}
	if !testing.Short() {
		t.Run("huge", func(t *testing.T) { run(t, "features huge") })
		t.Run("many", func(t *testing.T) { run(t, "features many") })
	}
}

func TestCountersCount(t *testing.T) {
	value := func(name string) int {
		n, err := strconv.Atoi(read(t, "/sys/class/infiniband/mlx5_0/ports/1/"+name))
		if err != nil {
			t.Fatal(err)
		}
		return n
	}
	before := map[string]int{}
	for name := range strings.FieldsSeq(`counters/port_xmit_data counters/port_rcv_packets hw_counters/rx_write_requests
		hw_counters/out_of_buffer hw_counters/local_ack_timeout_err hw_counters/req_remote_access_errors`) {
		before[name] = value(name)
	}
	run(t, "exact 50")
	for name, old := range before {
		if value(name) <= old {
			t.Errorf("%s stayed at %d", name, old)
		}
	}
}

func TestPortFollowsTheInterface(t *testing.T) {
	// Loaded while the link is up, as by an earlier test, mlx5_ib takes the port
	// for down, and raises no event when it does go down.
	run(t, "ip link set eth0 down")
	run(t, "mlx5-up")
	run(t, "features port-down")
}

// The kernel destroys the queues while their program still rings them, which is no misuse.
func TestReloadUnderTraffic(t *testing.T) {
	_, _, _, wait := converse(t, "unplugged")
	run(t, "modprobe -r mlx5_ib mlx5_core")
	wait()
	run(t, "mlx5-up")
	run(t, "exact 50")
}
