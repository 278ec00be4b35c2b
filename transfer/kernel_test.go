//go:build kernel

package transfer_test

import (
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

// writeInto registers memory at one host, and has another write a pattern across the given offset.
func writeInto(t *testing.T, memory []byte, offset int) {
	const size = 200_000
	bed := newBed(t, kernelDevices)
	a, b := bed.newHost(1, transfer.Config{}), bed.newHost(1, transfer.Config{})
	segment, err := b.Register("far", memory, uverbs.RemoteWrite)
	expect.OK(t, err)
	defer segment.Close()
	peer, source := bed.dial(a, b), bed.alloc(a, "", size)
	testbed.Fill(source.Bytes(), 1)
	batch := peer.NewBatch()
	batch.Write(bed.open(peer, "far").Slice(offset-size/2, offset+size/2), source.Slice(0, size))
	expect.OK(t, bed.run(batch))
	testbed.Check(t, memory[offset-size/2:][:size], 1)
}

func TestHugePages(t *testing.T) {
	const hugePage, pool = 2 << 20, "/proc/sys/vm/nr_hugepages"
	testbed.Configure(t, "echo 2 >"+pool, "echo 0 >"+pool)
	writeInto(t, mapMemory(t, -1, 2*hugePage, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_HUGETLB), hugePage)
}

// The segment is the same few pages over and over, so that the guest needs no gigabyte of its own.
func TestASegmentBeyondTheLargestRegionOfSoftRoCE(t *testing.T) {
	const piece, size = 4 << 20, 1<<30 + 8<<20
	if testing.Short() {
		t.Skip("pinning it takes seconds")
	}
	fd, err := unix.MemfdCreate("piece", unix.MFD_CLOEXEC)
	expect.OK(t, err)
	defer unix.Close(fd)
	expect.OK(t, unix.Ftruncate(fd, piece))
	memory := mapMemory(t, -1, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	for at := 0; at < size; at += piece {
		_, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&memory[at]), piece, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
		expect.OK(t, err)
	}
	writeInto(t, memory, 1<<30)
}

func TestMemoryThatTheKernelCannotPinLeavesNothingBehind(t *testing.T) {
	const region = 64 << 10
	r := newBed(t, kernelDevices).newRig(100_000, transfer.WithRegionsOf(smallWindow, 16))
	memory := mapMemory(t, -1, 3*region, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	testbed.Fill(memory, 5)
	expect.OK(t, unix.Mprotect(memory[2*region:], unix.PROT_READ))
	before := testbed.Resources()
	r.refuses(func() (*transfer.Segment, error) { return r.b.Register("big", memory, everyRight) }, unix.EFAULT, "on "+r.b.devices[0].Name(), "writ")
	testbed.Check(t, memory, 5)

	r.refuses(func() (*transfer.Segment, error) { return r.b.RegisterDMABuf("big", 1<<20, 0, region, everyRight) }, uverbs.ErrInvalid, "is not open")
	fd, err := unix.MemfdCreate("no dma-buf", unix.MFD_CLOEXEC)
	expect.OK(t, err)
	_, err = r.b.RegisterDMABuf("big", fd, 0, region, everyRight)
	expect.Text(t, err, `register segment "big"`, "dma-buf")
	expect.OK(t, unix.Close(fd))
	if after := testbed.Resources(); len(after) > len(before) {
		t.Errorf("the process had %q, and now has %q", before, after)
	}
}
