package testbed

import (
	"crypto/rand"
	"net"
	"os"
	"os/exec"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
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

// SetHosts replaces a guest's /etc/hosts until the test ends. Both times it
// waits for Go's resolver, which keeps the old file for up to five seconds.
func SetHosts(t testing.TB, text string) {
	t.Helper()
	requireGuest(t)
	const path = "/etc/hosts"
	write := func(text string) {
		marker := "version-" + rand.Text()
		expect.OK(t, os.WriteFile(path, []byte(text+"\n127.255.255.254 "+marker+"\n"), 0o644))
		Await(t, "the resolver to read "+path, func() bool {
			_, err := net.LookupHost(marker)
			return err == nil
		})
	}
	old, err := os.ReadFile(path)
	expect.OK(t, err)
	t.Cleanup(func() { write(string(old)) })
	write(text)
}

func requireGuest(t testing.TB) {
	t.Helper()
	if !Guest() {
		t.Fatal("only a throwaway guest may be reconfigured: give the test the build tag \"kernel\"")
	}
}
