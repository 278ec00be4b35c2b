// Package numa runs code on the processors and memory of one NUMA node, and tells where memory and PCI devices are.
package numa

import (
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"
)

// ErrNoMemory says that a node has no memory, or none for this process.
var ErrNoMemory = errors.New("no memory that this process may use")

// A Node is a NUMA node.
type Node struct {
	ID   int
	CPUs []int // those that the process may use; none on a node that has only memory

	only bool // the machine has no other, so there is nothing to pin
}

func wholeMachine() []Node {
	node := Node{only: true}
	for cpu := range runtime.NumCPU() {
		node.CPUs = append(node.CPUs, cpu)
	}
	return []Node{node}
}

// Run calls f on a thread that uses only the node's processors and takes new
// pages only from the node. f gets size bytes there, valid until it returns.
// Goroutines that f starts are not confined.
func (n Node) Run(size int, f func(memory []byte) error) error {
	if n.only {
		return f(make([]byte, size))
	}
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // never undone, so that the thread and its settings end here
		result <- n.runPinned(size, f)
	}()
	return <-result
}

// parseList parses the kernel's notation for sets, such as "0-3,8".
func parseList(text string) ([]int, error) {
	var list []int
	for span := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == '\n' }) {
		from, to, isRange := strings.Cut(span, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.ParseUint(from, 10, 16)
		last, err2 := strconv.ParseUint(to, 10, 16)
		if err1 != nil || err2 != nil {
			return nil, fmt.Errorf("%q is not a list of numbers", text)
		}
		for i := first; i <= last; i++ {
			list = append(list, int(i))
		}
	}
	return list, nil
}
