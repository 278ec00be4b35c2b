//go:build kernel && mlx5

package perftest

import "testing"

func TestDCAgainstStock(t *testing.T) {
	cases := [][2]string{
		{"write_bw -n 12", "65536 12"}, {"send_lat -n 12", "2 12"}, {"read_bw -b -q 2 -n 12", "65536 24"},
		{"write_lat -n 12", "2 12"}, {"send_bw -n 12", "65536 12"}, {"atomic_lat -n 12", "8 12"},
	}
	if testing.Short() {
		cases = cases[:1]
	}
	for _, c := range cases {
		bothRoles(t, c[0]+" -c DC", c[1])
	}
}
