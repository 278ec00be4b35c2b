package replace

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

// obeyPermissions takes away the right by which root writes anywhere, from a thread that ends with the test.
func obeyPermissions(t *testing.T) {
	t.Helper()
	runtime.LockOSThread()
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	expect.OK(t, unix.Capget(&header, &sets[0]))
	sets[0].Effective &^= 1 << unix.CAP_DAC_OVERRIDE
	expect.OK(t, unix.Capset(&header, &sets[0]))
}

// Go's module cache is such a tree.
func TestAReadOnlyTreeCanBeUpdated(t *testing.T) {
	obeyPermissions(t)
	top := filepath.Join(t.TempDir(), "top")
	dirs := []string{top, filepath.Join(top, "d")}
	t.Cleanup(func() { expect.OK(t, errors.Join(os.Chmod(dirs[0], 0o755), os.Chmod(dirs[1], 0o755))) })
	for _, content := range []string{"old", "new"} {
		tree, err := CreateTree(top, 0o555)
		expect.OK(t, err)
		expect.OK(t, errors.Join(tree.AddDir("d", 0o555), tree.AddFile("d/f", 0o444, strings.NewReader(content)), tree.Commit(), tree.Close()))
		if got, err := os.ReadFile(filepath.Join(top, "d/f")); string(got) != content {
			t.Errorf("the file has %q, %v, want %q", got, err, content)
		}
	}
	for _, dir := range dirs {
		info, err := os.Stat(dir)
		expect.OK(t, err)
		if entries, _ := os.ReadDir(dir); info.Mode().Perm() != 0o555 || len(entries) != 1 {
			t.Errorf("%s has the mode %v and the entries %v", dir, info.Mode(), entries)
		}
	}
}
