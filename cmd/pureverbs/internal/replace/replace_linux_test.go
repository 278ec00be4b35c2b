package replace

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

type starter func(ctx context.Context, path string) (*File, error)

// bothWays runs a test in an empty directory, with an unnamed file and with a hidden one.
func bothWays(t *testing.T, test func(*testing.T, starter)) {
	hidden := func(ctx context.Context, path string) (*File, error) {
		return create(ctx, path, func(string) (*os.File, error) { return nil, unix.EOPNOTSUPP })
	}
	for name, start := range map[string]starter{"unnamed": Create, "hidden": hidden} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			test(t, start)
		})
	}
}

func (start starter) write(t *testing.T, path, lands string) fs.FileInfo {
	t.Helper()
	file, err := start(t.Context(), path)
	expect.OK(t, err)
	_, err = io.WriteString(file, "new")
	expect.OK(t, errors.Join(err, file.Commit(0o751), file.Close()))
	if got, err := os.ReadFile(lands); string(got) != "new" {
		t.Fatalf("%s has %q, %v", lands, got, err)
	}
	info, err := os.Lstat(lands)
	expect.OK(t, err)
	return info
}

func entries(t *testing.T) int {
	list, err := os.ReadDir(".")
	expect.OK(t, err)
	return len(list)
}

func TestLinksAreFollowedAndKept(t *testing.T) {
	bothWays(t, func(t *testing.T, start starter) {
		here, err := os.Getwd()
		expect.OK(t, errors.Join(err, os.MkdirAll("a/b", 0o700), os.Symlink("a/b", "deep")))
		for _, c := range []struct{ link, target, lands string }{
			{"dangling", "one", "one"},
			{"existing", "one", "one"},
			{"chain", "dangling", "one"},
			{"absolute", filepath.Join(here, "two"), "two"},
			{"deep/up", "../three", "a/three"},
			{"through", "deep/../four", "a/four"},
		} {
			expect.OK(t, os.Symlink(c.target, c.link))
			if mode := start.write(t, c.link, c.lands).Mode(); mode != 0o751 {
				t.Errorf("%s has the mode %v", c.lands, mode)
			}
			if target, err := os.Readlink(c.link); target != c.target {
				t.Errorf("%s now leads to %q, %v", c.link, target, err)
			}
		}
		for target, want := range map[string]error{"bad": unix.ELOOP, "a": ErrNotRegular, "absent/": ErrNotRegular, "absent/file": fs.ErrNotExist} {
			expect.OK(t, os.Symlink(target, "bad"))
			_, err := start(t.Context(), "bad")
			expect.Error(t, err, want)
			expect.OK(t, os.Remove("bad"))
		}
	})
}

func TestModeIsKept(t *testing.T) {
	bothWays(t, func(t *testing.T, start starter) {
		expect.OK(t, os.WriteFile("file", []byte("old"), 0o600))
		for _, mode := range []fs.FileMode{0o600, 0o444, 0o750 | fs.ModeSetuid} {
			expect.OK(t, os.Chmod("file", mode))
			if got := start.write(t, "file", "file").Mode(); got != mode || entries(t) != 1 {
				t.Errorf("the mode %v has become %v, among %d files", mode, got, entries(t))
			}
		}
	})
}

func TestCommitWaitsForTheNameToBeOnDisk(t *testing.T) {
	bothWays(t, func(t *testing.T, start starter) {
		file, err := start(t.Context(), "copy")
		expect.OK(t, err)
		file.syncDir = func(dir string) error {
			_, err := os.Stat(filepath.Join(dir, "copy"))
			expect.OK(t, err)
			return unix.EIO
		}
		expect.Error(t, file.Commit(0o600), unix.EIO, "a crash could undo")
		expect.OK(t, file.Close())
	})
}

func TestNothingIsLeftBehind(t *testing.T) {
	bothWays(t, func(t *testing.T, start starter) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		closed, err := start(t.Context(), "closed")
		expect.OK(t, err)
		cancelled, err := start(ctx, "cancelled")
		expect.OK(t, errors.Join(err, closed.Close()))
		cancel()
		testbed.Await(t, "an empty directory", func() bool { return entries(t) == 0 })
		expect.OK(t, cancelled.Close())
	})
}
