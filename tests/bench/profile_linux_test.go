//go:build kernel

package bench

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

const (
	// samplePeriod is in nanoseconds, and so in instructions. The kernel allows none below 10,000.
	// A prime keeps the samples from falling on the same places of a loop.
	samplePeriod = 10_007
	sampleSize   = 16 // a header and an address
	mostSamples  = 100_000
	sampleBytes  = 4 * mib // with room for the lap that passes mostSamples
)

// sample returns where the guest's one CPU was at regular intervals of some laps. Go's own
// profiler takes a sample every 10 million instructions, for which the model would need minutes.
func sample(t testing.TB, s side, count int) (addresses []uint64) {
	attr := unix.PerfEventAttr{
		Type: unix.PERF_TYPE_SOFTWARE, Config: unix.PERF_COUNT_SW_CPU_CLOCK, Size: uint32(unsafe.Sizeof(unix.PerfEventAttr{})),
		Sample: samplePeriod, Sample_type: unix.PERF_SAMPLE_IP, Bits: unix.PerfBitDisabled,
	}
	fd, err := unix.PerfEventOpen(&attr, -1, 0, -1, unix.PERF_FLAG_FD_CLOEXEC)
	expect.OK(t, err)
	defer unix.Close(fd)
	ring, err := unix.Mmap(fd, 0, os.Getpagesize()+sampleBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	expect.OK(t, err)
	defer func() { expect.OK(t, unix.Munmap(ring)) }()
	head := &(*unix.PerfEventMmapPage)(unsafe.Pointer(&ring[0])).Data_head

	settle()
	expect.OK(t, unix.IoctlSetInt(fd, unix.PERF_EVENT_IOC_ENABLE, 0))
	for err == nil && atomic.LoadUint64(head) < uint64(min(count, mostSamples)*sampleSize) {
		err = s.lap()
	}
	expect.OK(t, cmp.Or(err, unix.IoctlSetInt(fd, unix.PERF_EVENT_IOC_DISABLE, 0)))
	for records := ring[os.Getpagesize():][:*head]; len(records) > 0; records = records[binary.NativeEndian.Uint16(records[6:]):] {
		if binary.NativeEndian.Uint32(records) == unix.PERF_RECORD_SAMPLE {
			addresses = append(addresses, binary.NativeEndian.Uint64(records[8:]))
		}
	}
	return addresses
}

// functionAt counts inlined code with the function that it is part of.
func functionAt(address uint64) string {
	f := runtime.FuncForPC(uintptr(address))
	switch {
	case int64(address) < 0:
		return "the kernel"
	case f == nil:
		return "the vDSO, or another program"
	}
	return strings.TrimPrefix(runtime.FuncForPC(f.Entry()).Name(), "github.com/pureverbs/pureverbs/")
}

// printProfile divides the instructions of a request among the functions by their shares of the samples.
func printProfile(t testing.TB, s side, instructions float64, count int) {
	addresses, hits := sample(t, s, count), map[string]int{}
	for _, address := range addresses {
		hits[functionAt(address)]++
	}
	for _, name := range slices.SortedFunc(maps.Keys(hits), func(a, b string) int { return cmp.Or(hits[b]-hits[a], cmp.Compare(a, b)) }) {
		if share := float64(hits[name]) / float64(len(addresses)); share >= 0.004 {
			fmt.Printf("  %9.0f %5.1f%%  %s\n", share*instructions, 100*share, name)
		}
	}
}
