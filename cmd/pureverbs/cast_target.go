package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/replace"
)

// A castTarget is a receiver's copy, which gets its name once it is whole.
type castTarget struct {
	path string
	// file is nil if path can only be a directory, and notFile then says so.
	file    *replace.File
	notFile error
}

// createCastTarget does not know yet whether a file or a directory will come, and fails only if path can take neither.
func createCastTarget(ctx context.Context, path string) (castFile, error) {
	file, err := replace.Create(ctx, path)
	if errors.Is(err, replace.ErrNotRegular) {
		err = fmt.Errorf("%w; give the name that the copy is to have", err)
		if canBeDirectory(path) {
			return castTarget{path: path, notFile: err}, nil
		}
	}
	if err != nil {
		return nil, err
	}
	return castTarget{path: path, file: file}, nil
}

func canBeDirectory(path string) bool {
	info, err := os.Stat(path)
	if errors.Is(err, os.ErrNotExist) && path != "" {
		info, err = os.Stat(replace.Parent(path))
	}
	return err == nil && info.IsDir()
}

func (t castTarget) transfer(ctx context.Context, stream castStream) ([]byte, error) {
	first, err := stream.Recv(ctx, nil)
	if err != nil {
		return nil, fmt.Errorf("wait for member 0 to begin: %w", err)
	}
	header, err := parseCastHeader(first)
	switch {
	case err != nil:
		return nil, err
	case header.mode.IsDir():
		return receiveTree(ctx, stream, header, t.path)
	case t.file == nil:
		return nil, fmt.Errorf("member 0 sends a file: %w", t.notFile)
	}
	sum, err := stream.recvContent(ctx, header.size, t.file)
	if err != nil {
		return nil, err
	}
	return sum, t.file.Commit(header.mode)
}

func (t castTarget) Close() error {
	if t.file == nil {
		return nil
	}
	return t.file.Close()
}
