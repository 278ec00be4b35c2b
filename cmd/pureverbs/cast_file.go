package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
)

// A castFile is the root's file or a receiver's.
type castFile interface {
	transfer(context.Context, castStream) (sum []byte, err error)
	Close() error
}

type castSource struct{ *os.File }

func openCastSource(path string) (castFile, error) {
	// Opening a named pipe would wait for its writer.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file; put a directory or a stream into one first, with tar for instance", path)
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
	if err := stream.Send(ctx, castHeader{before.Mode().Perm(), before.Size()}.bytes()); err != nil {
		return nil, err
	}
	hash, changed := sha256.New(), fmt.Errorf("%s changed while it was being sent; let its writer finish, and start again", f.Name())
	err = stream.pipe(ctx, "sending", before.Size(), func(_ context.Context, piece []byte) error {
		_, err := io.ReadFull(io.TeeReader(f, hash), piece)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return changed
		}
		return err
	}, stream.Send)
	if err != nil {
		return nil, err
	}
	after, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if more, _ := f.Read(make([]byte, 1)); more > 0 || !after.ModTime().Equal(before.ModTime()) {
		return nil, changed
	}
	sum := hash.Sum(nil)
	return sum, stream.Send(ctx, sum)
}
