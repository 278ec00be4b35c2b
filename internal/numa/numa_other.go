//go:build !linux

package numa

import (
	"errors"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// Nodes lists the machine's nodes. Outside Linux it counts as one.
func Nodes() ([]Node, error) { return wholeMachine(), nil }

func (Node) runPinned(int, func([]byte) error) error { return errors.ErrUnsupported }

// NodeOf returns the node of the first page of memory, or -1 if that is unknown.
func NodeOf([]byte) int { return -1 }

// Place puts whole pages of zeroes on a node, of which there is only one.
func Place(_ []byte, node int) error {
	if node != 0 {
		return fault.Invalid("the machine has no NUMA node %d", node)
	}
	return nil
}
