package testbed

import (
	"bytes"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

const roleVariable = "PUREVERBS_TEST_ROLE"

// Role returns what was passed to Child in a child process, and otherwise "".
func Role() string { return os.Getenv(roleVariable) }

// Child returns a command that runs just the current test again in a new process,
// where Role returns role. The process is killed when the test ends. It shares
// real devices with its parent, but not in-process ones.
func Child(t testing.TB, role string) *exec.Cmd {
	t.Helper()
	binary, err := os.Executable()
	expect.OK(t, err)
	levels := strings.Split(t.Name(), "/")
	for i, level := range levels {
		levels[i] = "^" + regexp.QuoteMeta(level) + "$"
	}
	cmd := exec.CommandContext(t.Context(), binary, "-test.v", "-test.run="+strings.Join(levels, "/"), "-device="+*deviceFlag)
	if testing.Short() {
		cmd.Args = append(cmd.Args, "-test.short")
	}
	// The race detector would sleep for a second before the exit.
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE="+os.Getenv("GORACE")+" atexit_sleep_ms=0")
	return cmd
}

// InChild runs body in a new process, for tests that change the limits or the
// credentials of theirs. What the test does before the call happens in both.
func InChild(t testing.TB, body func()) {
	t.Helper()
	if Role() != "" {
		body()
		return
	}
	output, err := Child(t, "child").CombinedOutput()
	if err != nil || !bytes.Contains(output, []byte("--- PASS: "+t.Name()+" ")) {
		t.Fatalf("the child process did not pass (%v):\n%s", err, output)
	}
}
