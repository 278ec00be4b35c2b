package replace

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// openUnnamed fails on NFS, among others, and without /proc.
func openUnnamed(dir string) (*os.File, error) {
	file, err := os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, 0o600)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(procPath(file)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// procPath is the only handle by which an unprivileged process can name an unnamed file.
func procPath(file *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(file.Fd())) }

func link(file *os.File, name string) error {
	return os.NewSyscallError("linkat", unix.Linkat(unix.AT_FDCWD, procPath(file), unix.AT_FDCWD, name, unix.AT_SYMLINK_FOLLOW))
}

// syncDir does nothing where it cannot be asked for: the user may not read dir, or its file system has no such call.
func syncDir(dir string) error {
	file, err := os.Open(dir)
	if err == nil {
		err = errors.Join(file.Sync(), file.Close())
	}
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, unix.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// syncFileSystem makes one call for a whole tree, where a sync of each file would wait for the disk each time.
func syncFileSystem(dir *os.Root) error {
	file, err := dir.Open(".")
	if err != nil {
		return err
	}
	return errors.Join(os.NewSyscallError("syncfs", unix.Syncfs(int(file.Fd()))), file.Close())
}

func ownerOf(info fs.FileInfo) (uid, gid int) {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return int(stat.Uid), int(stat.Gid)
}

func (f *File) takeOwner(old fs.FileInfo) error {
	ours, err := f.file.Stat()
	if err != nil {
		return err
	}
	uid, gid := ownerOf(old)
	if ourUID, ourGID := ownerOf(ours); ourUID == uid && ourGID == gid {
		return nil // and some file systems refuse even this change
	}
	if err := unix.Fchown(int(f.file.Fd()), uid, gid); err != nil {
		return fmt.Errorf("%s belongs to user %d and group %d, to whom this user cannot give its replacement (%w); "+
			"run as its owner or as root, or remove it first", f.path, uid, gid, err)
	}
	return nil
}

const (
	accessACL = "system.posix_acl_access"
	// maxAttribute is Linux's limit on a value, and on a list of names.
	maxAttribute = 64 << 10
)

// contentAttributes vouch for the old content. A write clears or recomputes them too.
var contentAttributes = []string{"security.capability", "security.ima", "security.evm"}

// copyAttributes gives file the extended attributes of the one at path, such as its ACL and
// its SELinux label. Only the ACL must succeed: without it, the mode would grant other rights.
func copyAttributes(file *os.File, path string) error {
	fd, buffer := int(file.Fd()), make([]byte, maxAttribute)
	size, err := unix.Listxattr(path, buffer)
	if err != nil {
		return nil // the file system has none
	}
	names := strings.FieldsFunc(string(buffer[:size]), func(r rune) bool { return r == 0 })
	if !slices.Contains(names, accessACL) {
		_ = unix.Fremovexattr(fd, accessACL) // in case the directory has handed one down
	}
	for _, name := range names {
		if slices.Contains(contentAttributes, name) {
			continue
		}
		size, err := unix.Getxattr(path, name, buffer)
		if err == nil {
			err = unix.Fsetxattr(fd, name, buffer[:size], 0)
		}
		if err != nil && name == accessACL {
			return fmt.Errorf("keep the access control list of %s: %w", path, err)
		}
	}
	return nil
}
