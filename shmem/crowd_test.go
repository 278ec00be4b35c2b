//go:build !race

package shmem_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// crowd is only for builds without the race detector, which takes half a minute over 4,096 connections.
func crowd(t *testing.T, count int) []*testbed.Node {
	if testbed.Real() {
		t.Skip("this is about in-process devices, and runs outside guests")
	}
	return testbed.InProcess(t, count)
}

// Above 64 members, the largest short block grows with their number.
func TestSixtySevenMembers(t *testing.T) {
	const most = 20_000
	run(t, crowd(t, 67), 1, 1<<16, func(m member) {
		counter := m.alloc(8)
		value(m.Add(m.ctx, 0, counter, uint64(m.rank)))
		checkCollectives(t, m, []int{130}, []int{5000})
		total := value(m.Fetch(m.ctx, 0, counter))
		insist(total == 66*67/2, "the ranks add up to %d", total)
		newScript(m, 1, most).run(24)
		m.barrier()
	})
}

func TestTrafficOfSixtyFourMembers(t *testing.T) { checkTraffic(t, crowd(t, 64)) }
