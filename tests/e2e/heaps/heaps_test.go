//go:build kernel

// Package heaps runs the examples of package shmem with a process for each member.
package heaps

import (
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// answer runs a process on each node, and returns what rank 0 prints.
func answer(t *testing.T, nodes []*testbed.Node, command ...string) string {
	t.Helper()
	addrs, ranks, outputs := make([]string, len(nodes)), make([]int, len(nodes)), make([][]byte, len(nodes))
	for rank, config := range testgroup.Configs(nodes, group.Config{}) {
		addrs[rank], ranks[rank] = config.Members[rank], rank
	}
	testgroup.Each(t, ranks, func(rank int) (err error) {
		args := append([]string{"-members", strings.Join(addrs, ","), "-rank", strconv.Itoa(rank)}, command[1:]...)
		if outputs[rank], err = exec.CommandContext(testbed.Context(t), command[0], args...).CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, outputs[rank])
		}
		return nil
	})
	return string(outputs[0])
}

func TestManyProcessesAgreeWithOne(t *testing.T) {
	nodes := testbed.Nodes(t, 4)
	for phrase, command := range map[string][]string{"checksum": {"halo", "-steps", "20"}, "2262 primes": {"counter", "-below", "20000"}} {
		one, many := answer(t, nodes[:1], command...), answer(t, nodes, command...)
		if many != one || !strings.Contains(one, phrase) {
			t.Errorf("%s: one process prints %q, and four %q", command[0], one, many)
		}
	}
}
