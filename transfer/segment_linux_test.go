package transfer_test

import (
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/numa"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
)

func mapMemory(t testing.TB, fd, size, protection, flags int) []byte {
	memory, err := unix.Mmap(fd, 0, size, protection, flags)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, unix.Munmap(memory)) })
	return memory
}

func TestFromAReadOnlyFileToDeviceMemory(t *testing.T) {
	onEveryDevice(t, func(t *bed) {
		const size = 256 << 10
		path := filepath.Join(t.TempDir(), "weights")
		expect.OK(t, os.WriteFile(path, testbed.Pattern(size, 1), 0o600))
		file, err := os.Open(path)
		expect.OK(t, err)
		defer file.Close()
		weights := mapMemory(t, int(file.Fd()), size, unix.PROT_READ, unix.MAP_PRIVATE)
		device := mapMemory(t, -1, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)

		r := t.newRig(1, transfer.WithRegionsOf(transfer.Config{}, 16))
		source, err := r.a.Register("", weights, 0)
		expect.OK(t, err)
		target, err := r.b.RegisterDeviceMemory("gpu", uintptr(unsafe.Pointer(&device[0])), size, everyRight)
		expect.OK(t, err)
		if target.Bytes() != nil {
			t.Error("device memory has Bytes")
		}
		if t.kind == kernelDevices { // whose devices keep the pages, as they would a GPU's
			expect.OK(t, unix.Mprotect(device, unix.PROT_NONE))
		}
		b := r.peer.NewBatch()
		b.Write(t.open(r.peer, "gpu").Slice(0, size), source.Slice(0, size))
		expect.OK(t, t.run(b))
		expect.OK(t, unix.Mprotect(device, unix.PROT_READ))
		testbed.Check(t, device, 1)
	})
}

func TestAllocPlacesMemoryOnItsNode(t *testing.T) {
	nodes, err := numa.Nodes()
	expect.OK(t, err)
	if !testbed.Guest() || len(nodes) < 2 {
		t.Skip("it needs a guest with two NUMA nodes")
	}
	h := newBed(t, kernelDevices).newHost(1, transfer.Config{})
	for _, node := range nodes {
		for _, size := range []int{100, 5 << 20} {
			s, err := h.Alloc("", size, node.ID, 0)
			expect.OK(t, err)
			if first, last := numa.NodeOf(s.Bytes()), numa.NodeOf(s.Bytes()[size-1:]); first != node.ID || last != node.ID {
				t.Errorf("%d bytes for node %d reach from node %d to node %d", size, node.ID, first, last)
			}
		}
	}
}
