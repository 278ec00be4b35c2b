package conformance

import (
	"errors"
	"math"
	"os"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// mapAnonymous returns memory that is unmapped after the devices that the test opens later are closed.
func mapAnonymous(t *testing.T, size, protection int) []byte {
	memory := must(unix.Mmap(-1, 0, size, protection, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE))(t)
	t.Cleanup(func() { expect.OK(t, unix.Munmap(memory)) })
	return memory
}

func TestReadOnlyMappingGetsNoRightToWrite(t *testing.T) {
	memory := mapAnonymous(t, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE)
	testbed.Fill(memory, 1)
	expect.OK(t, unix.Mprotect(memory, unix.PROT_READ))
	a, b := connected(t, uverbs.QPConfig{})

	mr := must(b.pd.Register(memory, uverbs.RemoteRead))(t)
	equal(t, "the access", mr.Access(), uverbs.RemoteRead)
	a.do(work.Send{Op: work.OpRead, Local: a.local(0, len(memory)), Remote: mr.Remote()})
	testbed.Check(t, a.buf[:len(memory)], 1)
	a.refused(b, work.OpWrite, mr.Remote())

	writable, err := b.pd.Register(memory, uverbs.RemoteWrite)
	if testbed.Real() {
		expect.Error(t, err, syscall.EFAULT, "read-only", "map it writable")
		return
	}
	// An in-process device finds out only when it writes.
	expect.OK(t, err)
	_ = a.fail(work.Send{Op: work.OpWrite, Local: a.local(0, 100), Remote: writable.Remote()}, work.StatusLocalProtection)
}

// The region is one small file mapped over and over, and then a tail of its own
// that starts at 4 GiB, where a truncated offset would be 0.
func TestRegionOver4GiB(t *testing.T) {
	const piece, tailSize = 16 << 20, 1 << 20
	if math.MaxInt == math.MaxInt32 || testing.Short() {
		t.Skip("pins a million pages of a 64-bit address space")
	}
	tailAt := min(4<<30, math.MaxInt-tailSize)
	memory := mapAnonymous(t, tailAt+tailSize, unix.PROT_READ|unix.PROT_WRITE)
	file := os.NewFile(uintptr(must(unix.MemfdCreate("piece", unix.MFD_CLOEXEC))(t)), "piece")
	defer file.Close()
	expect.OK(t, file.Truncate(piece))
	for at := 0; at < tailAt; at += piece {
		must(unix.MmapPtr(int(file.Fd()), 0, unsafe.Pointer(&memory[at]), piece, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED))(t)
	}
	testbed.Fill(memory[:100], 1)
	testbed.Fill(memory[tailAt-100:][:200], 2)

	a, b := connected(t, uverbs.QPConfig{})
	mr, err := b.pd.Register(memory, uverbs.RemoteRead)
	if errors.Is(err, uverbs.ErrMemlock) && !testbed.Guest() {
		t.Skip(err)
	}
	if errors.Is(err, uverbs.ErrUnsupported) && testbed.Real() && isSoftware(b.Node) {
		expect.Text(t, err, "1 GiB", "several regions") // and a guest fails if its kernel warned
		return
	}
	expect.OK(t, err)
	equal(t, "the region's length", mr.Remote().Len, uint64(len(memory)))
	a.do(work.Send{Op: work.OpRead, Local: a.local(0, 200), Remote: mr.Remote().Slice(tailAt-100, len(memory))})
	testbed.Check(t, a.buf[:200], 2)

	testbed.Fill(memory[tailAt:][:100], 3)
	a.do(work.Send{Op: work.OpRead, Local: a.local(0, 100), Remote: mr.Remote().Slice(tailAt, len(memory))})
	b.do(work.Send{Op: work.OpWrite, Local: sges(mr, tailAt, tailAt+100), Remote: a.remote(100, 200)})
	testbed.Check(t, a.buf[:100], 3)
	testbed.Check(t, a.buf[100:200], 3)
	expect.Error(t, failure(b.qp.PostSend(work.Send{Local: sges(mr, 0, tailAt+8)})), uverbs.ErrInvalid, "over 2 GiB")
}

func TestRegionThatWouldMakeRxeWarnIsRefused(t *testing.T) {
	const most = 1 << 30
	if os.Getpagesize() != 4096 {
		t.Skip("larger pages raise the limit out of reach")
	}
	memory, machine := mapAnonymous(t, most+1, unix.PROT_READ), testbed.InProcess(t, 1)[0].System
	for release, warns := range map[kernel.Release]bool{
		{Major: 6, Minor: 1, Patch: 195}: false, {Major: 6, Minor: 12, Patch: 122}: true, {Major: 7, Minor: 3}: true,
	} {
		pd := must(testbed.Open(t, otherLinux{System: machine, release: release}, "").Device.NewPD())(t)
		must(pd.Register(memory[:most], 0))(t)
		if _, err := pd.Register(memory[1:], 0); warns { // as many bytes, in one page more
			expect.Error(t, err, uverbs.ErrUnsupported, "1 GiB", "several regions")
		} else {
			expect.OK(t, err)
		}
	}
}
