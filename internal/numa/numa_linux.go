package numa

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

func readList(path string) ([]int, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return parseList(string(text))
}

// Nodes lists the machine's nodes. Without NUMA support it counts as one.
func Nodes() ([]Node, error) {
	ids, err := readList(sysNodes + "/online")
	if errors.Is(err, fs.ErrNotExist) {
		return wholeMachine(), nil
	}
	if err != nil {
		return nil, fmt.Errorf("list NUMA nodes: %w", err)
	}
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, fmt.Errorf("list this process's processors: %w", err)
	}
	nodes := make([]Node, len(ids))
	for i, id := range ids {
		cpus, err := readList(fmt.Sprintf("%s/node%d/cpulist", sysNodes, id))
		if err != nil {
			return nil, fmt.Errorf("list the processors of NUMA node %d: %w", id, err)
		}
		nodes[i] = Node{ID: id, CPUs: slices.DeleteFunc(cpus, func(cpu int) bool { return !allowed.IsSet(cpu) }), only: len(ids) == 1}
	}
	return nodes, nil
}

func (n Node) runPinned(size int, f func([]byte) error) error {
	var cpus, nodes unix.CPUSet
	for _, cpu := range n.CPUs {
		cpus.Set(cpu)
	}
	if err := unix.SchedSetaffinity(0, &cpus); err != nil {
		return fmt.Errorf("move to the processors of NUMA node %d: %w", n.ID, err)
	}
	nodes.Set(n.ID)
	switch err := unix.SetMemPolicy(unix.MPOL_BIND, &nodes); {
	case errors.Is(err, unix.EINVAL):
		return fmt.Errorf("NUMA node %d has %w", n.ID, ErrNoMemory)
	case err != nil:
		return fmt.Errorf("take memory from NUMA node %d: %w: a sandbox must allow set_mempolicy", n.ID, err)
	}
	// Go's heap will not do: its pages may have been placed long ago.
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		return fmt.Errorf("take %d bytes from NUMA node %d: %w", size, n.ID, err)
	}
	return errors.Join(f(memory), unix.Munmap(memory))
}
