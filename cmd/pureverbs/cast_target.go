package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/replace"
)

// A castTarget is a receiver's copy, which gets its name once it is whole.
type castTarget struct{ *replace.File }

func createCastTarget(ctx context.Context, path string) (castFile, error) {
	file, err := replace.Create(ctx, path)
	if errors.Is(err, replace.ErrNotRegular) {
		return nil, fmt.Errorf("%w; give the name that the copy is to have", err)
	} else if err != nil {
		return nil, err
	}
	return castTarget{file}, nil
}

func (t castTarget) transfer(ctx context.Context, stream castStream) ([]byte, error) {
	first, err := stream.Recv(ctx, nil)
	if err != nil {
		return nil, fmt.Errorf("wait for member 0 to begin: %w", err)
	}
	header, err := parseCastHeader(first)
	if err != nil {
		return nil, err
	}
	hash, sum := sha256.New(), make([]byte, sha256.Size)
	err = stream.pipe(ctx, "receiving", header.size, stream.recvExactly, func(_ context.Context, piece []byte) error {
		_, err := io.MultiWriter(t, hash).Write(piece)
		return err
	})
	if err == nil {
		err = stream.recvExactly(ctx, sum)
	}
	if err != nil {
		return nil, err
	}
	if ours := hash.Sum(nil); !bytes.Equal(ours, sum) {
		return nil, fmt.Errorf("the copy has the SHA-256 %x and the original %x, so memory or the network has damaged it", ours, sum)
	}
	return sum, t.Commit(header.permissions)
}
