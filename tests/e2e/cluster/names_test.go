//go:build kernel && cluster

package cluster

import (
	"fmt"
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
			_, err := dialFirst(t, c, server[0], server[1], qp.Config{})
			expect.OK(t, err)
		}
	})
	t.Run("own name on loopback", func(t *testing.T) {
		c := testbed.JoinCluster(t)
		takeDebianName(t, c)
		formGroup(t, c, debianName, group.Config{}, "rxe0")
		formGroup(t, c, func(rank int) string { return debianName(rank) + ".rail" }, group.Config{}, "rxe1")
		visitFirst(t, c, debianName(0), debianName(0), layers.Settings{}, from(t, "10.77.0.2"))
	})
}
