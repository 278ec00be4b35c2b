package replace

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
)

// ErrNotDirectory means that the path of a Tree is taken by something else.
var ErrNotDirectory = errors.New("not a directory")

// A Tree is a directory on its way to a path. Its entries collect in a hidden directory, and Commit moves them into place.
// Their names are relative and slash-separated, may come from an untrusted peer, and never lead outside the path.
type Tree struct {
	path string
	// base is the directory at path if there is one, and otherwise its parent. hidden and target are relative to base.
	base           *os.Root
	hidden, target string
	entries        []treeEntry // each after its parent, starting with "."
	isDir          map[string]bool
	buffer         []byte
}

type treeEntry struct {
	name string
	mode fs.FileMode
}

// CreateTree starts a directory for dir. It has the given permissions unless it exists already.
// If dir is a symbolic link, the directory goes where that leads.
func CreateTree(dir string, permissions fs.FileMode) (*Tree, error) {
	t := &Tree{
		path: dir, hidden: hiddenPrefix + rand.Text(), target: ".",
		entries: []treeEntry{{".", fs.ModeDir | permissions}}, isDir: map[string]bool{".": true}, buffer: make([]byte, 256<<10),
	}
	base := dir
	info, err := os.Stat(dir)
	if errors.Is(err, fs.ErrNotExist) {
		dir, err = resolve(withoutFinalSlashes(dir))
		base, t.target = filepath.Dir(dir), filepath.Base(dir)
	} else if err == nil && !info.IsDir() {
		err = ErrNotDirectory
	}
	if err == nil {
		t.base, err = os.OpenRoot(base)
	}
	if err == nil {
		err = t.writeIn(".", func() error { return t.base.Mkdir(t.hidden, 0o700) })
		if err != nil {
			err = errors.Join(err, t.base.Close())
		}
	}
	if err != nil {
		return nil, fmt.Errorf("create %q: %w", t.path, err)
	}
	return t, nil
}

// Parent returns the directory that holds dir. It leaves ".." to the kernel, which counts from where a link leads.
func Parent(dir string) string {
	parent, _ := filepath.Split(withoutFinalSlashes(dir))
	return parent + "."
}

func withoutFinalSlashes(dir string) string {
	for len(dir) > 1 && os.IsPathSeparator(dir[len(dir)-1]) {
		dir = dir[:len(dir)-1]
	}
	return dir
}

// writeIn makes a change to the entries of dir. An earlier copy may have made the tree's directories read-only,
// so those are writable for the moment of the change. The directory that holds a new tree is left as it is.
func (t *Tree) writeIn(dir string, change func() error) error {
	const attempts = 10 // other processes with the same path may be granting and withdrawing the permission too
	err := change()
	for range attempts {
		if !errors.Is(err, fs.ErrPermission) || dir == "." && t.target != "." {
			break
		}
		info, statErr := t.base.Stat(dir)
		switch {
		case statErr != nil:
			return err
		case info.Mode()&ownerWrite != 0:
			err = change()
		case t.base.Chmod(dir, info.Mode()|ownerWrite) != nil:
			return err
		default:
			err = errors.Join(change(), t.base.Chmod(dir, info.Mode()))
		}
	}
	return err
}

const ownerWrite = 0o200

// add creates an entry. Its parent must be a directory of this tree, so no name passes through a symbolic link.
func (t *Tree) add(name string, mode fs.FileMode, create func(staged string) error) error {
	if !filepath.IsLocal(name) || path.Clean(name) != name || !t.isDir[path.Dir(name)] {
		return fmt.Errorf("the name %.200q does not lie in a directory of the copy", name)
	}
	if err := create(path.Join(t.hidden, name)); err != nil {
		return t.explain("create", name, err)
	}
	t.entries = append(t.entries, treeEntry{name, mode})
	if mode.IsDir() {
		t.isDir[name] = true
	}
	return nil
}

// explain names an entry as the user knows it, without the hidden directory.
func (t *Tree) explain(action, name string, err error) error {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err
	} else if failure, ok := errors.AsType[*os.LinkError](err); ok {
		err = failure.Err
	}
	return fmt.Errorf("%s %.300q: %w", action, filepath.Join(t.path, name), err)
}

// AddDir adds a directory. Its permissions apply only after Commit, since they may forbid writing.
func (t *Tree) AddDir(name string, permissions fs.FileMode) error {
	return t.add(name, fs.ModeDir|permissions.Perm(), func(staged string) error { return t.base.Mkdir(staged, 0o700) })
}

// AddLink adds a symbolic link, which may lead anywhere and is never followed.
func (t *Tree) AddLink(name, destination string) error {
	return t.add(name, fs.ModeSymlink, func(staged string) error { return t.base.Symlink(destination, staged) })
}

// AddFile adds a regular file.
func (t *Tree) AddFile(name string, permissions fs.FileMode, content io.Reader) error {
	return t.add(name, permissions.Perm(), func(staged string) error {
		file, err := t.base.OpenFile(staged, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = io.CopyBuffer(struct{ io.Writer }{file}, content, t.buffer) // File.ReadFrom would allocate a buffer for each file
		return errors.Join(err, file.Chmod(permissions.Perm()), file.Close())
	})
}

// Commit puts the tree in place. A new directory appears all at once. In one that exists, each file appears
// whole, a file that has not changed is left alone, and so is everything that the tree does not name.
func (t *Tree) Commit() error {
	if err := t.checkKinds(); err != nil {
		return err
	}
	// Without the first sync, a crash could leave a name on a file that is not whole.
	if err := syncFileSystem(t.base); err != nil {
		return t.explain("finish", ".", err)
	}
	moved := map[string]bool{} // the directories that were not there before
	for _, e := range t.entries {
		isNew := e.name != "." && moved[path.Dir(e.name)]
		if !isNew {
			var err error
			isNew, err = t.move(e)
			if err != nil {
				return t.explain("replace", e.name, err)
			}
		}
		if isNew && e.mode.IsDir() {
			moved[e.name] = true
		}
	}
	for _, e := range slices.Backward(t.entries) {
		if !moved[e.name] {
			continue
		}
		if err := t.setPermissions(e); err != nil {
			return t.explain("finish", e.name, err)
		}
	}
	if err := syncFileSystem(t.base); err != nil {
		return fmt.Errorf("%s is in place, but a crash could undo that: %w", t.path, err)
	}
	return nil
}

// setPermissions keeps the set-group-ID bit, which a new directory inherits so that later files get a shared group.
func (t *Tree) setPermissions(dir treeEntry) error {
	final := path.Join(t.target, dir.name)
	info, err := t.base.Lstat(final)
	if err != nil {
		return err
	}
	return t.base.Chmod(final, dir.mode.Perm()|info.Mode()&fs.ModeSetgid)
}

// checkKinds refuses, before anything has changed, to put a directory in the place of anything else or the reverse.
func (t *Tree) checkKinds() error {
	for _, e := range t.entries {
		old, err := t.base.Lstat(path.Join(t.target, e.name))
		switch {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			return t.explain("replace", e.name, err)
		case old.IsDir() && !e.mode.IsDir():
			return t.explain("replace", e.name, errors.New("it is a directory, and the original is not; remove it first"))
		case !old.IsDir() && e.mode.IsDir():
			return t.explain("replace", e.name, errors.New("the original is a directory, and it is not; remove it first"))
		}
	}
	return nil
}

// move reports false if what is in place will do. Another process may be committing the same tree to the same path.
func (t *Tree) move(e treeEntry) (moved bool, err error) {
	staged, final := path.Join(t.hidden, e.name), path.Join(t.target, e.name)
	if t.isInPlace(e, staged, final) {
		return false, nil
	}
	err = t.writeIn(path.Dir(final), func() error { return t.base.Rename(staged, final) })
	if err != nil && t.isInPlace(e, staged, final) {
		return false, nil
	}
	return err == nil, err
}

func (t *Tree) isInPlace(e treeEntry, staged, final string) bool {
	old, err := t.base.Lstat(final)
	switch {
	case err != nil || old.Mode().Type() != e.mode.Type():
		return false
	case e.mode.IsDir():
		return true
	case e.mode.IsRegular():
		return old.Mode().Perm() == e.mode && t.sameContent(staged, final)
	}
	ours, _ := t.base.Readlink(staged) // no link has the empty destination
	theirs, err := t.base.Readlink(final)
	return err == nil && ours == theirs
}

func (t *Tree) sameContent(a, b string) bool {
	var files [2]*os.File
	for i, name := range []string{a, b} {
		file, err := t.base.Open(name)
		if err != nil {
			return false
		}
		defer file.Close()
		files[i] = file
	}
	for first, second := t.buffer[:len(t.buffer)/2], t.buffer[len(t.buffer)/2:]; ; {
		n, firstErr := io.ReadFull(files[0], first)
		m, secondErr := io.ReadFull(files[1], second)
		if !bytes.Equal(first[:n], second[:m]) {
			return false
		}
		if firstErr != nil || secondErr != nil {
			return firstErr == secondErr && (firstErr == io.EOF || firstErr == io.ErrUnexpectedEOF)
		}
	}
}

// Close discards whatever Commit has not moved.
func (t *Tree) Close() error {
	return errors.Join(t.writeIn(".", func() error { return t.base.RemoveAll(t.hidden) }), t.base.Close())
}
