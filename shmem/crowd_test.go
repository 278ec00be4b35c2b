//go:build !race

package shmem_test

import (
	"flag"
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

var seeds = flag.Uint64("seeds", 3, "how many random scripts of collectives to run for each number of members")

func TestMoreScriptsMatchPlainGo(t *testing.T) {
	if testbed.Real() {
		t.Skip("it runs in process, on the host")
	}
	checkScripts(t, *seeds, 2, 3, 4, 5, 6, 7, 8, 11)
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
