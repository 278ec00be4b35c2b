//go:build kernel && linux

package replace

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func attribute(path, name string) []byte {
	value := make([]byte, maxAttribute)
	size, err := unix.Getxattr(path, name, value)
	if err != nil {
		return nil
	}
	return value[:size]
}

func TestOwnerAndAttributesAreKept(t *testing.T) {
	// The owner and user 7 may read and write, and the group and others nothing.
	acl := expect.Unhex("02000000 01000600ffffffff 0200060007000000 04000000ffffffff 10000600ffffffff 20000000ffffffff")
	bothWays(t, func(t *testing.T, start starter) {
		const mode = 0o660 | fs.ModeSetuid
		expect.OK(t, errors.Join(os.WriteFile("file", nil, 0o600), os.WriteFile("plain", nil, 0o640), os.Chown("file", 1234, 5678),
			unix.Setxattr("file", accessACL, acl, 0), unix.Setxattr("file", "trusted.note", []byte("kept"), 0), os.Chmod("file", mode),
			unix.Setxattr(".", "system.posix_acl_default", acl, 0)))
		info := start.write(t, "file", "file")
		if uid, gid := ownerOf(info); uid != 1234 || gid != 5678 || info.Mode() != mode {
			t.Errorf("the file belongs to %d:%d, with the mode %v", uid, gid, info.Mode())
		}
		if got, note := attribute("file", accessACL), attribute("file", "trusted.note"); !bytes.Equal(got, acl) || string(note) != "kept" {
			t.Errorf("the file has the ACL %x and the note %q", got, note)
		}
		start.write(t, "plain", "plain")
		if got := attribute("plain", accessACL); got != nil {
			t.Errorf("a file without an ACL has gained %x", got)
		}
	})
}

func TestAStrangersFileIsRefused(t *testing.T) {
	bothWays(t, func(t *testing.T, start starter) {
		expect.OK(t, errors.Join(os.WriteFile("file", nil, 0o666), os.Chmod(".", 0o777), syscall.Seteuid(1234)))
		_, err := start(t.Context(), "file")
		expect.OK(t, syscall.Seteuid(0))
		expect.Error(t, err, syscall.EPERM, "belongs to user 0", "remove it first")
		if entries(t) != 1 {
			t.Error("the partial file was left behind")
		}
	})
}
