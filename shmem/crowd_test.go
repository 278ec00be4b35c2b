//go:build !race

package shmem_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// The race detector takes half a minute over 4,096 connections.
func TestSixtyFourMembers(t *testing.T) {
	if testbed.Real() {
		t.Skip("this is about in-process devices, and runs outside guests")
	}
	run(t, testbed.InProcess(t, 64), 1, 1<<16, func(m member) {
		counter := m.alloc(8)
		value(m.Add(m.ctx, 0, counter, uint64(m.rank)))
		checkCollectives(t, m, []int{130}, []int{5000})
		total := value(m.Fetch(m.ctx, 0, counter))
		insist(total == 63*64/2, "the ranks add up to %d", total)
		m.barrier()
	})
}
