package socket

import (
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
)

func (s *stream) ReadFrom(r io.Reader) (total int64, err error) {
	w := &s.out
	if w.lending.Swap(true) {
		// Only one source at a time may hold a send buffer. Sources that block could otherwise take them all. A Write would then
		// wait for a buffer while it holds the lock that they need to return one.
		return s.copyFrom(r)
	}
	defer w.lending.Store(false)
	for {
		buffer, err := w.borrow()
		if err != nil {
			return total, s.explain(&w.direction, err)
		}
		// No lock is held, since r may block for longer than Close can wait.
		n, readErr := r.Read(buffer.Bytes[:w.chunkSize])
		n, copied, err := w.adopt(buffer, n)
		total += int64(n)
		if n > 0 {
			s.meter.sent.count(int64(n), !copied)
		}
		switch {
		case err != nil:
			return total, s.explain(&w.direction, err)
		case readErr == io.EOF:
			return total, nil
		case readErr != nil:
			return total, s.opError("readfrom", readErr)
		}
	}
}

// copyFrom is ReadFrom through a buffer on the heap.
func (s *stream) copyFrom(r io.Reader) (int64, error) {
	n, err := io.Copy(struct{ io.Writer }{s}, struct{ io.Reader }{r})
	if err != nil {
		return n, s.opError("readfrom", err)
	}
	return n, nil
}

// borrow returns a buffer to be filled and passed to adopt.
func (w *writer) borrow() (*bufpool.Buffer, error) {
	w.mu.Lock()
	defer w.unlock()
	if err := w.deadline.Err(); err != nil {
		return nil, err
	}
	return w.buffer()
}

// adopt sends the first n bytes of a borrowed buffer. It copies them only if they fit into the rest of a pending chunk.
func (w *writer) adopt(buffer *bufpool.Buffer, n int) (written int, copied bool, err error) {
	w.mu.Lock()
	defer w.unlock()
	if n == 0 || w.pending != nil && n <= w.chunkSize-w.filled {
		defer buffer.Release()
		written, err = w.write(buffer.Bytes[:n])
		return written, true, err
	}
	err = w.deadline.Err()
	if err == nil {
		err = w.sendPending(w.deadline, fullCredits, 0)
	}
	if err != nil {
		buffer.Release()
		return 0, false, err
	}
	w.pending, w.filled = buffer, n
	return n, false, w.sendSoon()
}
