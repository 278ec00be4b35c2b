package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/progress"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A file travels as these messages: a header, its pieces, and its SHA-256. So does the archive of a directory.
const (
	castMagic      = "cast"
	castHeaderSize = len(castMagic) + 1 + 2 + 8
	castPieceSize  = 8 << 20

	// A file keeps version 1, so that receivers which know no directories still take it.
	castFileVersion = 1
	castTreeVersion = 2
)

type castHeader struct {
	mode fs.FileMode // the permissions, and fs.ModeDir for a directory
	size int64
}

func (h castHeader) bytes() []byte {
	version := byte(castFileVersion)
	if h.mode.IsDir() {
		version = castTreeVersion
	}
	b := binary.BigEndian.AppendUint16(append([]byte(castMagic), version), uint16(h.mode.Perm()))
	return binary.BigEndian.AppendUint64(b, uint64(h.size))
}

func parseCastHeader(b []byte) (castHeader, error) {
	if len(b) == castHeaderSize && string(b[:len(castMagic)]) == castMagic {
		permissions, size := fs.FileMode(binary.BigEndian.Uint16(b[5:])), binary.BigEndian.Uint64(b[7:])
		switch {
		case permissions != permissions.Perm() || size > math.MaxInt64:
		case b[4] == castFileVersion:
			return castHeader{permissions, int64(size)}, nil
		case b[4] == castTreeVersion:
			return castHeader{fs.ModeDir | permissions, int64(size)}, nil
		}
	}
	return castHeader{}, fmt.Errorf("member 0 does not speak version %d or %d of cast's protocol; run the same pureverbs on every member", castFileVersion, castTreeVersion)
}

type castStream struct {
	*group.Multicast
	pd       *uverbs.PD
	progress io.Writer
}

var errShortContent = errors.New("there was less to send than announced")

// sendContent sends a header and its content. The caller then sends the checksum, on which the receivers keep their copies.
func (s castStream) sendContent(ctx context.Context, header castHeader, content io.Reader) (sum []byte, err error) {
	if err := s.Send(ctx, header.bytes()); err != nil {
		return nil, err
	}
	hash := sha256.New()
	err = s.pipe(ctx, "sending", header.size, func(_ context.Context, piece []byte) error {
		_, err := io.ReadFull(io.TeeReader(content, hash), piece)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return errShortContent
		}
		return err
	}, s.Send)
	return hash.Sum(nil), err
}

// recvContent writes the content that follows a header to w, and checks it against the checksum that follows.
func (s castStream) recvContent(ctx context.Context, size int64, w io.Writer) ([]byte, error) {
	hash, sum := sha256.New(), make([]byte, sha256.Size)
	err := s.pipe(ctx, "receiving", size, s.recvExactly, func(_ context.Context, piece []byte) error {
		_, err := io.MultiWriter(w, hash).Write(piece)
		return err
	})
	if err == nil {
		err = s.recvExactly(ctx, sum)
	}
	if err != nil {
		return nil, err
	}
	if ours := hash.Sum(nil); !bytes.Equal(ours, sum) {
		return nil, fmt.Errorf("the copy has the SHA-256 %x and the original %x, so memory or the network has damaged it", ours, sum)
	}
	return sum, nil
}

// recvExactly fills b with the next message.
func (s castStream) recvExactly(ctx context.Context, b []byte) error {
	message, err := s.Recv(ctx, b)
	if errors.Is(err, io.EOF) {
		return errors.New("member 0 stopped before the end of the file; see its error")
	}
	if err == nil && len(message) != len(b) {
		return fmt.Errorf("member 0 sent %d bytes in place of %d", len(message), len(b))
	}
	return err
}

// pipe moves size bytes through fill and then drain, a piece at a time. The
// two work on different pieces at once, so that disk and network overlap.
func (s castStream) pipe(ctx context.Context, label string, size int64, fill, drain func(context.Context, []byte) error) error {
	if size == 0 {
		return nil
	}
	bar := progress.Start(s.progress, label, size)
	defer bar.Finish()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	empty, full := make(chan []byte, 2), make(chan []byte, 2)
	for range min(int64(cap(empty)), (size-1)/castPieceSize+1) {
		empty <- s.buffer(int(min(size, castPieceSize)))
	}
	go func() {
		defer close(full)
		for left := size; left > 0 && ctx.Err() == nil; left -= castPieceSize {
			piece := (<-empty)[:min(left, castPieceSize)]
			if err := fill(ctx, piece); err != nil {
				cancel(err)
				return
			}
			full <- piece
		}
	}()
	for piece := range full {
		if ctx.Err() == nil {
			if err := drain(ctx, piece); err != nil {
				cancel(err)
			}
			bar.Add(int64(len(piece)))
		}
		empty <- piece
	}
	return context.Cause(ctx)
}

// buffer returns registered memory, which spares a copy, unless that runs into the limit on locked memory.
func (s castStream) buffer(size int) []byte {
	// A region of this size proves that there is room left for the multicast's own buffers.
	spare, err := s.pd.Alloc(castSpareMemory, 0)
	if err != nil {
		return make([]byte, size)
	}
	defer spare.Close()
	region, err := s.pd.Alloc(size, uverbs.LocalWrite)
	if err != nil {
		return make([]byte, size)
	}
	return region.Bytes()
}

const castSpareMemory = 1 << 20
