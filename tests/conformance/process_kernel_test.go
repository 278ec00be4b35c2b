//go:build kernel && linux

package conformance

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

const nobody = 65534

// withNodeMode gives the devices' nodes another mode until the test ends. A child process inherits that.
func withNodeMode(t *testing.T, mode fs.FileMode) {
	if testbed.Role() != "" {
		return
	}
	for _, info := range must(uverbs.Devices())(t) {
		old := must(os.Stat(info.Node))(t).Mode().Perm()
		expect.OK(t, os.Chmod(info.Node, mode))
		t.Cleanup(func() { expect.OK(t, os.Chmod(info.Node, old)) })
	}
}

func TestForbiddenNodeIsExplained(t *testing.T) {
	withNodeMode(t, 0o600)
	testbed.InChild(t, func() {
		info := must(uverbs.Devices())(t)[0]
		expect.OK(t, syscall.Setuid(nobody))
		before := len(testbed.Resources())
		expect.Error(t, failure(uverbs.Open(info.Name)), fs.ErrPermission, info.Node, "mode 600", "chmod 666")
		expect.Error(t, failure(uverbs.Open("")), fs.ErrPermission, info.Node)
		equal(t, "the number of resources held", len(testbed.Resources()), before)
	})
}

func TestMemlockOfAnUnprivilegedUser(t *testing.T) {
	testbed.InChild(t, func() {
		node, limit := testbed.One(t), unix.Rlimit{Cur: 64 << 10, Max: 1 << 30}
		expect.OK(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit))
		expect.OK(t, syscall.Setuid(nobody))
		exceedMemlock(t, node)
		expect.OK(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
		equal(t, "the limit afterwards", limit.Cur, 64<<10)

		limit.Cur = 0
		expect.OK(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit))
		expect.Error(t, failure(must(node.Device.NewPD())(t).Alloc(8, 0)), uverbs.ErrMemlock, "limit of 0")
	})
}

func TestSetuidBeforeAndAfterOpening(t *testing.T) {
	inAnyOrder(t)
	withNodeMode(t, 0o666)
	testbed.InChild(t, func() {
		expect.OK(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 20, Max: 64 << 20}))
		earlyA, earlyB := parkingPair(t)
		exchange(earlyA, earlyB, 8)
		expect.OK(t, syscall.Setuid(nobody))
		lateA, lateB := parkingPair(t)
		// Each thread now has credentials of its own, and each of these goroutines a thread of its own.
		var turn sync.Mutex
		var threads sync.WaitGroup
		for range 4 {
			threads.Go(func() {
				runtime.LockOSThread()
				turn.Lock()
				defer turn.Unlock()
				exchange(earlyA, earlyB, 100)
				exchange(lateA, lateB, 100)
				reconnect(earlyA, earlyB, uverbs.ConnectConfig{})
			})
		}
		threads.Wait()
	})
}

func TestSignalsNeverReachTheCaller(t *testing.T) {
	inAnyOrder(t)
	if pprof.StartCPUProfile(io.Discard) == nil { // else the run is being profiled anyway
		defer pprof.StopCPUProfile()
	}
	stop := make(chan struct{})
	storm := inBackground(func() error {
		for {
			threads, err := os.ReadDir("/proc/self/task")
			if err != nil {
				return err
			}
			for _, thread := range threads {
				var id int
				_, _ = fmt.Sscan(thread.Name(), &id)
				_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG) // the thread may have ended
			}
			select {
			case <-stop:
				return nil
			case <-time.After(5 * time.Millisecond):
			}
		}
	})
	defer func() {
		close(stop)
		expect.OK(t, storm())
	}()
	a, b := parkingPair(t)
	for range scaled(10) {
		reconnect(a, b, uverbs.ConnectConfig{})
		expect.OK(t, a.alloc(regionSize, rightsOf(a.Node)).Close())
		expect.OK(t, startRally(a, b, 5)())
	}
}

func TestExecDuringTraffic(t *testing.T) {
	inAnyOrder(t)
	a, b := parkingPair(t)
	exchange(a, b, 8)
	finished := make(chan struct{})
	children := inBackground(func() error {
		defer close(finished)
		for i := range 4 {
			cmd := exec.Command("ls", "-l", "/proc/self/fd")
			if i%2 == 1 { // makes Go fork in earnest, so that pages are shared copy-on-write
				cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER}
			}
			listing, err := cmd.Output()
			if err != nil || strings.Contains(string(listing), "infiniband") || strings.Contains(string(listing), "socket:") {
				return errors.Join(err, fmt.Errorf("the child has these descriptors:\n%s", listing))
			}
		}
		return nil
	})
	for running := true; running; {
		select {
		case <-finished:
			running = false
		default:
		}
		exchange(a, b, 8500)
	}
	expect.OK(t, children())
}

// pinned returns the kernel's line on how much memory the process has pinned.
func pinned(t *testing.T) string {
	return regexp.MustCompile(`VmPin:.*`).FindString(string(must(os.ReadFile("/proc/self/status"))(t)))
}

func TestRegistrationCyclesLeaveNothing(t *testing.T) {
	inAnyOrder(t)
	e := newEnd(t, testbed.One(t), uverbs.QPConfig{})
	cycles := scaled(10000)
	if !isSoftware(e.Node) {
		cycles /= 20 // each is a round trip to the firmware
	}
	resources, pages := len(testbed.Resources()), pinned(t)
	objects, _ := e.Objects(t)
	for range cycles {
		expect.OK(t, must(e.pd.Register(e.buf[:100], rightsOf(e.Node)))(t).Close())
	}
	after, _ := e.Objects(t)
	equal(t, "the number of objects", after, objects)
	equal(t, "the pinned memory", pinned(t), pages)
	if now := testbed.Resources(); len(now) > resources {
		t.Errorf("%d resources were held, and now %q", resources, now)
	}
}

func TestLargeAllocationAsksForHugePages(t *testing.T) {
	mr := must(must(testbed.One(t).Device.NewPD())(t).Alloc(4<<20, 0))(t)
	var holdsRegion bool
	for line := range strings.Lines(string(must(os.ReadFile("/proc/self/smaps"))(t))) {
		var from, to uint64
		if n, _ := fmt.Sscanf(line, "%x-%x", &from, &to); n == 2 {
			holdsRegion = from <= mr.Remote().Addr && mr.Remote().Addr < to
		} else if holdsRegion && strings.HasPrefix(line, "VmFlags:") && strings.Contains(line, " hg") {
			return
		}
	}
	t.Error("the region's mapping is not marked for huge pages")
}
