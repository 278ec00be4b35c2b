// Package replace writes a file that appears under its name only when it is whole.
// In other ways the result is that of writing to the name: symbolic links are
// followed, and a file that was there passes on its owner, mode and attributes.
// A [Tree] does the like for a directory.
package replace

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
)

// hiddenPrefix starts the name of a partial file or directory.
const hiddenPrefix = ".pureverbs-cast-"

// ErrNotRegular means that the path is that of a directory, a device or the like.
var ErrNotRegular = errors.New("not a regular file")

// A File is content on its way to a path. It has no name where the file system allows,
// so that no death of the process can leave it behind. Elsewhere it is a hidden file beside the path.
type File struct {
	file    *os.File
	path    string
	hidden  string
	unnamed bool

	unwatch func() bool
	discard func() error
	syncDir func(dir string) error
}

// Create starts a file for path. If ctx ends, the partial file is removed at
// once, since an impatient user may kill the process before it gets to Close.
func Create(ctx context.Context, path string) (*File, error) { return create(ctx, path, openUnnamed) }

func create(ctx context.Context, given string, openUnnamed func(dir string) (*os.File, error)) (*File, error) {
	path, err := resolve(given)
	if err != nil {
		return nil, fmt.Errorf("create %q: %w", given, err)
	}
	dir := filepath.Dir(path)
	f := &File{path: path, hidden: filepath.Join(dir, hiddenPrefix+rand.Text()), syncDir: syncDir}
	f.file, err = openUnnamed(dir)
	f.unnamed = err == nil
	if !f.unnamed {
		f.file, err = os.OpenFile(f.hidden, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	}
	if err != nil {
		return nil, fmt.Errorf("create %q: %w", given, err)
	}
	f.discard = sync.OnceValue(f.removeHidden)
	f.unwatch = context.AfterFunc(ctx, func() { _ = f.discard() }) // Close reports the error

	// Commit would find this out only after all the work.
	if old, err := os.Stat(path); err == nil {
		if err := f.takeOwner(old); err != nil {
			return nil, errors.Join(err, f.Close())
		}
	}
	return f, nil
}

// resolve follows symbolic links, also one to a file that does not exist yet.
func resolve(path string) (string, error) {
	const maxLinks = 40 // as in Linux
	for range maxLinks + 1 {
		dir, name := filepath.Split(path)
		// With Stat, the kernel gets to refuse a loop, or a stranger's link in /tmp.
		info, err := os.Stat(path)
		if name == "" || err == nil && !info.Mode().IsRegular() {
			return "", ErrNotRegular
		} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
		// Cleaning the path first would be wrong, because ".." counts from where a link leads.
		dir, err = filepath.EvalSymlinks(dir + ".")
		if err != nil {
			return "", err
		}
		path = filepath.Join(dir, name)
		target, err := os.Readlink(path)
		if err != nil {
			return path, nil // it is no link
		}
		path = target
		if !filepath.IsAbs(target) {
			path = dir + string(filepath.Separator) + target
		}
	}
	return "", errors.New("too many levels of symbolic links")
}

func (f *File) Write(p []byte) (int, error) {
	n, err := f.file.Write(p)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		failure.Path = f.path
	}
	return n, err
}

// Commit puts the file in place. It has the given permissions if it replaces none.
func (f *File) Commit(permissions fs.FileMode) error {
	mode := permissions
	if old, err := os.Stat(f.path); err == nil {
		// A change of owner clears the set-user-ID bit, so the mode comes last.
		if err := errors.Join(f.takeOwner(old), copyAttributes(f.file, f.path)); err != nil {
			return err
		}
		mode = old.Mode()
	}
	// Without the sync, a crash could leave the name on a file that is not whole.
	err := errors.Join(f.file.Chmod(mode), f.file.Sync())
	if err == nil && f.unnamed {
		err = link(f.file, f.hidden) // which cannot replace a file, as a rename does
	}
	err = errors.Join(err, f.file.Close())
	if err != nil {
		return errors.Join(fmt.Errorf("finish %s: %w", f.path, err), f.removeHidden())
	}
	if err := os.Rename(f.hidden, f.path); err != nil {
		return errors.Join(err, f.removeHidden())
	}
	// Without this, a crash could bring the old file back after success was reported.
	if err := f.syncDir(filepath.Dir(f.path)); err != nil {
		return fmt.Errorf("%s is in place, but a crash could undo that: %w", f.path, err)
	}
	return nil
}

// Close discards the file, unless Commit has succeeded.
func (f *File) Close() error {
	f.unwatch()
	_ = f.file.Close() // its content is of no use, or Commit has closed it
	return f.discard()
}

func (f *File) removeHidden() error {
	if err := os.Remove(f.hidden); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
