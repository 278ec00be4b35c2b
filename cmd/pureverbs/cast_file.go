package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
)

// A castFile is the root's file or directory, or a receiver's.
type castFile interface {
	transfer(context.Context, castStream) (sum []byte, err error)
	Close() error
}

type castSource struct{ *os.File }

func openCastSource(ctx context.Context, path string) (castFile, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
	case info.IsDir():
		return openCastTree(ctx, path, info.Mode().Perm())
	case !info.Mode().IsRegular(): // opening a named pipe would wait for its writer
		return nil, fmt.Errorf("%s is not a regular file or a directory; put a stream into a file first", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	return castSource{file}, nil
}

func (f castSource) transfer(ctx context.Context, stream castStream) ([]byte, error) {
	before, err := f.Stat()
	if err != nil {
		return nil, err
	}
	sum, err := stream.sendContent(ctx, castHeader{before.Mode().Perm(), before.Size()}, f)
	if errors.Is(err, errShortContent) {
		err = changedError(f.Name())
	}
	if err == nil {
		err = checkUnchanged(f.File, before)
	}
	if err != nil {
		return nil, err
	}
	return sum, stream.Send(ctx, sum)
}

// checkUnchanged is for a file that has been read up to the size that it had before.
func checkUnchanged(file *os.File, before fs.FileInfo) error {
	after, err := file.Stat()
	if err != nil {
		return err
	}
	if more, _ := io.ReadFull(file, make([]byte, 1)); more > 0 || !after.ModTime().Equal(before.ModTime()) {
		return changedError(file.Name())
	}
	return nil
}

func changedError(path string) error {
	return fmt.Errorf("%s changed while it was being sent; let its writer finish, and start again", path)
}
