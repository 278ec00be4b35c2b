package numa

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// The flags of get_mempolicy(2) and mbind(2).
const (
	nodeOfAddress = 1 | 2 // MPOL_F_NODE | MPOL_F_ADDR
	movePages     = 2     // MPOL_MF_MOVE
)

// NodeOf returns the node of the first page of memory, or -1 if that is unknown.
func NodeOf(memory []byte) int {
	node := int32(-1)
	if len(memory) > 0 {
		_, _, _ = unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&node)), 0, 0, uintptr(unsafe.Pointer(&memory[0])), nodeOfAddress, 0)
	}
	return int(node)
}

// Place puts whole pages of zeroes on a node, as far as that has room.
func Place(pages []byte, node int) error {
	nodes, err := Nodes()
	switch {
	case err != nil:
		return err
	case !slices.ContainsFunc(nodes, func(n Node) bool { return n.ID == node }):
		return fault.Invalid("the machine has no NUMA node %d", node)
	case len(nodes) == 1:
		return nil
	}
	var only, none unix.CPUSet
	only.Set(node)
	if err := mbind(pages, unix.MPOL_PREFERRED, &only, movePages); errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("NUMA node %d has %w", node, ErrNoMemory)
	} else if err != nil {
		return fmt.Errorf("take memory from NUMA node %d: %w: a sandbox must allow mbind", node, err)
	}
	// The kernel cannot move a part of a huge page of which another part is pinned, but it can drop that part.
	_ = unix.Madvise(pages, unix.MADV_DONTNEED) // which it refuses for locked pages, and those have been moved if they can be
	for at := 0; at < len(pages); at += os.Getpagesize() {
		pages[at] = 0
	}
	// The pages stay, and whatever uses these addresses next does not inherit the policy.
	return mbind(pages, unix.MPOL_DEFAULT, &none, 0)
}

func mbind(pages []byte, mode uintptr, nodes *unix.CPUSet, flags uintptr) error {
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&pages[0])), uintptr(len(pages)), mode, uintptr(unsafe.Pointer(nodes)), 8*unsafe.Sizeof(*nodes), flags)
	if errno != 0 {
		return errno
	}
	return nil
}
