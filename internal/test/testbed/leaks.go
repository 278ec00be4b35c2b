package testbed

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

// Main runs a package's tests and exits. It fails the run if they leave behind
// a goroutine, a descriptor, a device's mapping or, in a guest, a kernel object.
func Main(m *testing.M) {
	flag.Parse()
	before := Resources()
	status := m.Run()
	if status == 0 && Role() == "" {
		if leaks := leaksSince(before, 10*time.Second); len(leaks) > 0 {
			fmt.Fprintf(os.Stderr, "FAIL: the tests leaked:\n\n%s\n", strings.Join(leaks, "\n\n"))
			status = 1
		}
	}
	os.Exit(status)
}

// Resources describes each thing that Main would call a leak if it stayed.
func Resources() []string { return append(goroutines(), systemResources()...) }

// uncounted begins the entry of Resources that stands for a failed count. It is never excused, or it would hide every leak.
const uncounted = "no count of kernel objects: "

// leaksSince allows some time, because goroutines end and the kernel cleans up after Close has returned.
func leaksSince(before []string, grace time.Duration) (leaks []string) {
	eventually(grace, func() bool {
		leaks = Resources()
		for _, old := range before {
			if i := slices.Index(leaks, old); i >= 0 && !strings.HasPrefix(old, uncounted) {
				leaks = slices.Delete(leaks, i, i+1)
			}
		}
		return len(leaks) == 0
	})
	return leaks
}

// goroutines returns the stacks of the other goroutines that run this module's code or were started by it.
func goroutines() []string {
	buffer := make([]byte, 64<<10)
	n := runtime.Stack(buffer, true)
	for ; n == len(buffer); n = runtime.Stack(buffer, true) {
		buffer = make([]byte, 4*n)
	}
	others := strings.Split(string(buffer[:n]), "\n\n")[1:]
	return slices.DeleteFunc(others, func(stack string) bool {
		return !strings.Contains(stack, "github.com/pureverbs/") || strings.Contains(stack, "testing.(*M).Run")
	})
}

// Objects counts the domains, regions and queues on n's device, or in process
// on its fabric. It returns false where other programs may be using the device.
func (n *Node) Objects(t testing.TB) (count int, known bool) {
	t.Helper()
	if n.fabric != nil {
		return n.fabric.Usage().Objects, true
	}
	if !Guest() {
		return 0, false
	}
	counts, err := kernelObjects()
	expect.OK(t, err)
	for _, kind := range []string{"pd", "mr", "cq", "qp", "srq"} {
		count += int(counts[n.Name][kind])
	}
	return count, true
}
