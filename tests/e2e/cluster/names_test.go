//go:build kernel && cluster

package cluster

import (
	"fmt"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/tests/internal/layers"
)

func TestNames(t *testing.T) {
	c := testbed.JoinCluster(t)
	testbed.Configure(t, fmt.Sprintf("ip address add fd77::%d/64 dev rail0 nodad", c.Rank+1), "ip -6 address flush dev rail0 scope global")
	var hosts strings.Builder
	for rank := range c.Size {
		fmt.Fprintf(&hosts, "%v both%d\n%v both%[2]d\n", c.Addr(rank), rank, c.RailAddr(rank, 1))
		fmt.Fprintf(&hosts, "fd77::%d dual%d\n%v dual%[2]d\n", rank+1, rank, c.RailAddr(rank, 0))
		fmt.Fprintf(&hosts, "10.77.0.99 stale%d\n%v stale%[1]d\n", rank, c.RailAddr(rank, 0))
		// Debian's installer writes this line for a host's own name.
		if rank == c.Rank {
			fmt.Fprintf(&hosts, "127.0.1.1 %s %[1]s.rail\n", c.Name(rank))
		} else {
			fmt.Fprintf(&hosts, "%v %s\n%v %[2]s.rail\n", c.Addr(rank), c.Name(rank), c.RailAddr(rank, 1))
		}
	}
	testbed.SetHosts(t, hosts.String())

	t.Run("management address first", func(t *testing.T) {
		c := testbed.JoinCluster(t)
		formGroup(t, c, func(rank int) string { return fmt.Sprint("both", rank) }, group.Config{}, "rxe1")
		if transport, fallback := autoStream(t, c, "both0"); fallback != nil || c.Rank == 1 && transport != "rdma" {
			t.Errorf("auto gave %q, because of %v", transport, fallback)
		}
	})
	t.Run("server on one of the addresses", func(t *testing.T) {
		c := testbed.JoinCluster(t)
		for _, server := range [][2]string{{"0.0.0.0", "dual0"}, {"10.77.0.1", "dual0"}, {"fd77::1", "dual0"}, {"10.76.0.1", "both0"}, {"10.77.0.1", "stale0"}} {
			_, err := dialFirst(t, c, server[0], server[1], qp.Config{}, qp.Config{})
			expect.OK(t, err)
		}
	})
	t.Run("own name on loopback", func(t *testing.T) {
		c := testbed.JoinCluster(t)
		formGroup(t, c, c.Name, group.Config{}, "rxe0")
		formGroup(t, c, func(rank int) string { return c.Name(rank) + ".rail" }, group.Config{}, "rxe1")
		visitFirst(t, c, c.Name(0), c.Name(0), layers.Settings{}, from(t, "10.77.0.2"))
	})
}
