package main

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/replace"
)

// A directory travels as a tar archive without times or owners, so equal directories have equal checksums.

// A castTree is the root's directory, as it was listed before the members joined.
type castTree struct {
	dir     string
	header  castHeader
	entries []castEntry
}

type castEntry struct {
	header tar.Header
	info   fs.FileInfo
}

const tarBlock = 512

func openCastTree(ctx context.Context, path string, permissions fs.FileMode) (castFile, error) {
	dir, err := filepath.EvalSymlinks(path)
	if err != nil {
		return nil, err
	}
	t := &castTree{dir: dir, header: castHeader{mode: fs.ModeDir | permissions, size: 2 * tarBlock}} // an archive ends in two empty blocks
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == dir {
			return err
		}
		return errors.Join(ctx.Err(), t.list(path, entry))
	})
	return t, err
}

// list adds an entry, and its share of the archive's size.
func (t *castTree) list(path string, entry fs.DirEntry) error {
	info, err := entry.Info()
	if err != nil {
		return err
	}
	name, err := filepath.Rel(t.dir, path)
	header := tar.Header{Name: filepath.ToSlash(name), Mode: int64(info.Mode().Perm()), Format: tar.FormatGNU}
	switch {
	case err != nil:
	case info.IsDir():
		header.Typeflag = tar.TypeDir
	case info.Mode().IsRegular():
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
	case info.Mode().Type() == fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		header.Linkname, err = os.Readlink(path)
	default:
		err = fmt.Errorf("%s is not a regular file, a directory or a symbolic link, so it cannot be copied; move it out of the directory", path)
	}
	if err != nil {
		return err
	}
	t.header.size += (header.Size + tarBlock - 1) / tarBlock * tarBlock
	t.entries = append(t.entries, castEntry{header, info})
	return tar.NewWriter((*byteCount)(&t.header.size)).WriteHeader(&header)
}

type byteCount int64

func (c *byteCount) Write(p []byte) (int, error) {
	*c += byteCount(len(p))
	return len(p), nil
}

func (*castTree) Close() error { return nil }

func (t *castTree) transfer(ctx context.Context, stream castStream) ([]byte, error) {
	archive, writer := io.Pipe()
	defer archive.Close()
	go func() { writer.CloseWithError(t.pack(writer)) }()
	sum, err := stream.sendContent(ctx, t.header, archive)
	if err != nil {
		return nil, err
	}
	return sum, stream.Send(ctx, sum)
}

func (t *castTree) pack(w io.Writer) error {
	archive, buffer := tar.NewWriter(w), make([]byte, 256<<10)
	for _, e := range t.entries {
		err := archive.WriteHeader(&e.header)
		if err == nil && e.header.Typeflag == tar.TypeReg {
			err = packFile(archive, filepath.Join(t.dir, e.header.Name), e.info, buffer)
		}
		if err != nil {
			return err
		}
	}
	return archive.Close()
}

func packFile(w io.Writer, path string, listed fs.FileInfo, buffer []byte) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	n, err := io.CopyBuffer(w, io.LimitReader(file, listed.Size()), buffer)
	if err == nil && n < listed.Size() {
		err = changedError(path)
	}
	if err != nil {
		return err
	}
	return checkUnchanged(file, listed)
}

// receiveTree unpacks the archive as it arrives, and puts it in place once its checksum has proved right.
func receiveTree(ctx context.Context, stream castStream, header castHeader, path string) (sum []byte, err error) {
	tree, err := replace.CreateTree(path, header.mode.Perm())
	if errors.Is(err, replace.ErrNotDirectory) {
		return nil, fmt.Errorf("member 0 sends a directory: %w; remove it, or give another name", err)
	} else if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, tree.Close()) }()
	archive, writer := io.Pipe()
	unpacked := make(chan error, 1)
	go func() {
		err := unpack(archive, tree)
		archive.CloseWithError(err)
		unpacked <- err
	}()
	sum, err = stream.recvContent(ctx, header.size, writer)
	writer.CloseWithError(err)
	if unpackErr := <-unpacked; err == nil {
		err = unpackErr
	}
	if err != nil {
		return nil, err
	}
	return sum, tree.Commit()
}

func unpack(r io.Reader, tree *replace.Tree) error {
	for archive := tar.NewReader(r); ; {
		header, err := archive.Next()
		switch {
		case errors.Is(err, io.EOF):
			_, err = io.Copy(io.Discard, r)
			return err
		case err != nil:
			err = fmt.Errorf("read the directory that member 0 sends: %w", err)
		case header.Typeflag == tar.TypeDir:
			err = tree.AddDir(header.Name, fs.FileMode(header.Mode))
		case header.Typeflag == tar.TypeSymlink:
			err = tree.AddLink(header.Name, header.Linkname)
		case header.Typeflag == tar.TypeReg && header.PAXRecords == nil: // which could describe a sparse file of any size
			err = tree.AddFile(header.Name, fs.FileMode(header.Mode), archive)
		default:
			err = fmt.Errorf("member 0 sends %.200q, which is not a regular file, a directory or a symbolic link", header.Name)
		}
		if err != nil {
			return err
		}
	}
}
