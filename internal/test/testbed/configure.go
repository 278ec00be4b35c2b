package testbed

import (
	"os/exec"
	"testing"
)

// Shell runs a script that stops at its first failure, and returns its output. It may be called in a cleanup.
func Shell(t testing.TB, script string) string {
	t.Helper()
	output, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s\n%v:\n%s", script, err, output)
	}
	return string(output)
}

// Configure changes a guest with one script, and back with another when the test ends.
func Configure(t testing.TB, script, undo string) {
	t.Helper()
	requireGuest(t)
	t.Cleanup(func() { Shell(t, undo) })
	Shell(t, script)
}

func requireGuest(t testing.TB) {
	t.Helper()
	if !Guest() {
		t.Fatal("only a throwaway guest may be reconfigured: give the test the build tag \"kernel\"")
	}
}
