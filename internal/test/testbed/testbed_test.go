package testbed

import (
	"bytes"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func TestMain(m *testing.M) { Main(m) }

func TestLeaksAreFound(t *testing.T) {
	found := func(leaks []string, text string) bool {
		return slices.ContainsFunc(leaks, func(leak string) bool { return strings.Contains(leak, text) })
	}
	before, stop := Resources(), make(chan struct{})
	go func() { <-stop }()
	node := One(t)
	file, err := os.Open(os.DevNull)
	expect.OK(t, err)
	pd, err := node.Device.NewPD()
	expect.OK(t, err)

	leaks := leaksSince(before, 0)
	for text, want := range map[string]bool{
		"TestLeaksAreFound": true, "descriptor of /dev/null": runtime.GOOS == "linux", "a kernel object": Guest(),
	} {
		if found(leaks, text) != want {
			t.Errorf("%q among the leaks: %v, want %v\n%q", text, !want, want, leaks)
		}
	}
	close(stop)
	expect.OK(t, file.Close())
	expect.OK(t, pd.Close())
	expect.OK(t, node.Device.Close())
	if leaks := leaksSince(before, patience); len(leaks) > 0 {
		t.Errorf("left after closing everything: %q", leaks)
	}
}

func TestInChild(t *testing.T) {
	ran := false
	InChild(t, func() {
		ran = true
		if node := One(t); !node.Addr.IsValid() && (os.Getenv(addrsVariable) != "" || !Real()) {
			t.Errorf("%s has no address", node.Name)
		}
	})
	if ran != (Role() != "") {
		t.Errorf("the body ran: %v, in role %q", ran, Role())
	}
}

func TestPatterns(t *testing.T) {
	long := Pattern(100, 1)
	Check(t, long[:13], 1)
	if bytes.Contains(long[1:], long[:4]) || bytes.Contains(Pattern(100, 2), long[:4]) {
		t.Error("patterns repeat")
	}
}
