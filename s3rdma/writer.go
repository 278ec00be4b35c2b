package s3rdma

import (
	"bytes"
	"context"
	"errors"
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// Writer returns a writer that fills the buffer that token names, from its start. It is for servers that do not use
// Handler. The caller must close it, and the data has arrived only if Close returns nil. Writing past the buffer's end
// fails with a *uverbs.LimitError. The writer's calls fail once ctx has ended.
func (s *Server) Writer(ctx context.Context, token Token) (io.WriteCloser, error) {
	w, err := s.newWriter(ctx, token)
	if err != nil {
		return nil, err
	}
	w.standalone = true
	return w, nil
}

func (s *Server) newWriter(ctx context.Context, token Token) (*writer, error) {
	w := &writer{size: token.Remote.Len}
	return w, w.begin(ctx, s, &token, work.OpWrite)
}

type writer struct {
	transfer
	size    uint64
	filling *bufpool.Buffer // gathers small writes
	filled  int
}

func (w *writer) room() uint64 { return w.rest.Len - uint64(w.filled) }

func (w *writer) overflow(more int) error {
	need := w.size - w.room() + uint64(more)
	return w.fail(fault.ExceededAs(errTooLarge, "Len", need, w.size, "the data has at least %d bytes, and there is room for %d", need, w.size))
}

func (w *writer) Write(p []byte) (n int, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.usable(); err != nil {
		return 0, err
	}
	if uint64(len(p)) > w.room() {
		return 0, w.overflow(len(p))
	}
	for n < len(p) {
		taken, err := w.take(p[n:][:min(len(p)-n, largestDirect)])
		if err != nil {
			return n, err
		}
		n += taken
	}
	return n, nil
}

// take sends all of p if that is registered, and otherwise copies as much as fits one buffer.
func (w *writer) take(p []byte) (int, error) {
	if local, registered := w.account.Locate(p, bufpool.Source); registered {
		if err := w.flush(); err != nil {
			return 0, err
		}
		w.direct += uint64(len(p))
		return len(p), w.move(local)
	}
	if err := w.account.CheckCopyable(p); err != nil {
		return 0, w.fail(err)
	}
	space, err := w.space()
	if err != nil {
		return 0, err
	}
	n := copy(space, p)
	return n, w.advance(n)
}

// space returns the empty part of the buffer that is being filled. The client's buffer must have room.
func (w *writer) space() (_ []byte, err error) {
	for w.filling == nil {
		w.filling, err = w.borrow()
		if err != nil {
			return nil, err
		}
		if w.filling == nil {
			if err := w.await(w.pieces[0].request); err != nil {
				return nil, err
			}
			w.dropPiece()
		}
	}
	return w.filling.Bytes[w.filled:min(w.rest.Len, pieceSize)], nil
}

// advance counts n bytes of space as filled.
func (w *writer) advance(n int) error {
	w.filled += n
	if w.filled == pieceSize {
		return w.flush()
	}
	return nil
}

func (w *writer) flush() error {
	buffer, size := w.filling, w.filled
	w.filling, w.filled = nil, 0
	switch {
	case buffer == nil:
		return nil
	case size == 0 || w.in == nil:
		buffer.Release()
		return w.err
	}
	return w.postPiece(buffer, size)
}

// ReadFrom reads straight into the pool's buffers, which saves io.Copy a copy.
func (w *writer) ReadFrom(source io.Reader) (total int64, err error) {
	if limited, ok := source.(*io.LimitedReader); ok {
		if memory, ok := limited.R.(*bytes.Reader); ok { // as http.ServeContent passes memory, which may be registered
			return w.writePrefix(memory, limited)
		}
	}
	for {
		n, err := w.readOnce(source)
		total += int64(n)
		if err == io.EOF {
			return total, nil
		}
		if err != nil {
			return total, err
		}
	}
}

func (w *writer) readOnce(source io.Reader) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.usable(); err != nil {
		return 0, err
	}
	if w.room() == 0 {
		n, err := source.Read(make([]byte, 1))
		if n > 0 {
			return 0, w.overflow(n)
		}
		return 0, err
	}
	space, err := w.space()
	if err != nil {
		return 0, err
	}
	n, readErr := source.Read(space)
	if err := w.advance(n); err != nil {
		return 0, err
	}
	return n, readErr
}

// writePrefix writes what limited has left of memory, without copying it first.
func (w *writer) writePrefix(memory *bytes.Reader, limited *io.LimitedReader) (int64, error) {
	n, err := memory.WriteTo(&prefixWriter{w, max(limited.N, 0)})
	limited.N -= n
	if errors.Is(err, io.ErrShortWrite) {
		err = nil
	}
	return n, err
}

// A prefixWriter passes on the start of one write.
type prefixWriter struct {
	to     io.Writer
	length int64
}

func (w *prefixWriter) Write(p []byte) (int, error) {
	return w.to.Write(p[:min(int64(len(p)), w.length)])
}

func (w *writer) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.flush(); err != nil {
		return err
	}
	return w.finish()
}

// written returns how many bytes have been posted.
func (w *writer) written() uint64 { return w.size - w.rest.Len }
