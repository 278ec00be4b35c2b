//go:build kernel && efa

package perftest

import "testing"

// Debian's perftest only sends and reads on SRD.
func TestSRDAgainstStock(t *testing.T) {
	const srd = " -c SRD -x 0"
	bothRoles(t, "send_bw -n 40"+srd, "8928 40")
	bothRoles(t, "read_bw -n 40 -q 2 -l 4"+srd, "65536 80")
	bothRoles(t, "send_lat -n 12"+srd, "2 12")
	bothRoles(t, "read_lat -n 12"+srd, "2 12")
	if !testing.Short() {
		bothRoles(t, "send_bw -a -b -n 6"+srd, "8192 6")
		bothRoles(t, "send_bw -n 40 -c UD -x 0 -Q 1", "4096 40")
	}
}
