//go:build compat

package compat

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/guest"
)

const releasedCommit = "372a28615f578e8d2f5ab5208fa8ec1ec18cb96e"

// run runs a program in dir, and returns its standard output.
func run(t *testing.T, dir string, argv ...string) []byte {
	t.Helper()
	var complaints bytes.Buffer
	cmd := exec.CommandContext(t.Context(), argv[0], argv[1:]...)
	// With -trimpath, what two trees have in common is compiled once.
	cmd.Dir, cmd.Stderr, cmd.Env = dir, &complaints, append(os.Environ(), "CGO_ENABLED=0", "GOFLAGS=-trimpath -buildvcs=false", "GOWORK=off")
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s, in %s: %v\n%s%s", cmd, dir, err, output, &complaints)
	}
	return output
}

// trees returns today's checkout, and a copy of the released commit that the test may change.
func trees(t *testing.T) (today, released string) {
	t.Helper()
	today, err := guest.ModuleRoot(".")
	expect.OK(t, err)
	archive, released := filepath.Join(t.TempDir(), "released.tar"), t.TempDir()
	complaints, err := exec.CommandContext(t.Context(), "git", "-C", today, "archive", "-o", archive, releasedCommit).CombinedOutput()
	if err != nil {
		t.Fatalf("these tests build the released commit %.7s, which they cannot take from this checkout's git history.\n"+
			"In a shallow clone, run \"git fetch --unshallow\"; in place of a copy without history, use a clone.\ngit archive: %v\n%s",
			releasedCommit, err, complaints)
	}
	run(t, released, "tar", "-xf", archive)
	return today, released
}
