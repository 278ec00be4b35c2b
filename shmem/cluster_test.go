//go:build kernel && cluster

package shmem_test

import (
	"fmt"
	"net"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/shmem"
)

func TestCollectivesBetweenHosts(t *testing.T) {
	const port, most, manySteps = 19_000, 40_000, 200_001
	c := testbed.JoinCluster(t)
	members := map[int]string{}
	for rank := range c.Size {
		members[rank] = net.JoinHostPort(c.Name(rank), fmt.Sprint(port))
	}
	g, err := group.Join(testbed.Context(t), group.Config{Rank: c.Rank, Members: members, Lanes: 2})
	expect.OK(t, err)
	defer g.Close()
	runIn(t, []*group.Group{g}, scriptHeapSize(most)+8*manySteps+64, func(m member) {
		newScript(m, 1, most).run(48)
		checkReduction(m, manySteps, shmem.Sum, func(a, b float64) float64 { return a + b })
		m.barrier()
	})
	c.Barrier("done")
}
