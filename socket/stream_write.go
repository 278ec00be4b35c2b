package socket

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A writer is the sending half of a stream.
//
// Each chunk costs a credit, however short it is. So short chunks may use only half
// of the window; after that, writes gather in one pending chunk. The last credit is
// kept for that chunk, so that Close can deliver it without the reader's help.
type writer struct {
	direction
	conn      *engine.Conn
	pool      *engine.Pool
	chunkSize int
	// shortCredits is how many credits a short chunk needs. The peer returns them
	// half a window at a time, so there are that many once it has read everything.
	shortCredits int

	pending *engine.Buffer // or nil
	filled  int
	lending atomic.Bool // whether a ReadFrom is under way

	// sizes holds those of the last chunks, by their number, which are all that can be unacknowledged.
	sizes  [sendDepth]int
	chunks uint

	flush   chan struct{} // wakes the flusher; nil until there is one
	flusher sync.WaitGroup
}

// fullCredits is how many credits a full chunk needs.
const fullCredits = 2

func (w *writer) init(conn *engine.Conn) {
	w.conn, w.pool = conn, conn.Domain().CopyPool()
	w.chunkSize = min(conn.Config().MaxMessage, conn.PeerMaxMessage())
	w.shortCredits = conn.PeerWindow()/2 + 1
}

func (w *writer) creditsFor(size int) int {
	if size == w.chunkSize {
		return fullCredits
	}
	return w.shortCredits
}

// mayGo reports whether there are the credits for a chunk of the given size.
func (w *writer) mayGo(size int) bool {
	need := w.creditsFor(size)
	if w.conn.Credits() >= need {
		return true
	}
	w.conn.Domain().Poll()
	return w.conn.Credits() >= need
}

func (s *stream) Write(p []byte) (int, error) {
	w := &s.out
	w.mu.Lock()
	defer w.unlock()
	n, err := w.write(p)
	return n, s.explain(&w.direction, err)
}

func (w *writer) write(p []byte) (n int, err error) {
	if err := w.deadline.Err(); err != nil || len(p) == 0 {
		return 0, err
	}
	if len(p) <= min(engine.MaxInline, w.chunkSize) && w.pending == nil && w.mayGo(len(p)) {
		if err := w.conn.TrySubmit(nil, 0, work.Send{Op: work.OpSend, Inline: p}); err == nil {
			w.record(len(p))
			return len(p), nil
		}
	}
	for n < len(p) {
		if err := w.makeRoom(len(p) - n); err != nil {
			return n, err
		}
		copied := copy(w.pending.Bytes[w.filled:w.chunkSize], p[n:])
		w.filled, n = w.filled+copied, n+copied
	}
	return n, w.sendSoon()
}

// makeRoom sees to it that the pending chunk can take at least one of size bytes.
func (w *writer) makeRoom(size int) (err error) {
	if w.filled == w.chunkSize {
		if err := w.sendPending(w.deadline, fullCredits); err != nil {
			return err
		}
	}
	if w.pending != nil {
		return nil
	}
	if size >= w.chunkSize {
		// Waiting here keeps the flusher out of a bulk transfer.
		if err := w.conn.AwaitCredits(w.deadline, fullCredits); err != nil {
			return err
		}
	}
	w.pending, err = w.pool.Get(w.deadline)
	return err
}

// trySend sends the pending chunk, if the send queue has room.
func (w *writer) trySend() error {
	err := w.conn.TrySubmit(w.pending, 0, work.Send{Op: work.OpSend, Local: []work.SGE{w.pending.SGE(w.filled)}})
	if err == nil {
		w.record(w.filled)
		w.pending, w.filled = nil, 0
	} else if errors.Is(err, uverbs.ErrQueueFull) {
		return nil
	}
	return err
}

func (w *writer) record(size int) {
	w.sizes[w.chunks%sendDepth] = size
	w.chunks++
}

// unacknowledged returns how many of the bytes that were written the peer is not known to have.
func (w *writer) unacknowledged() int {
	w.mu.Lock()
	defer w.unlock()
	count := w.filled
	for age := range uint(w.conn.Unacknowledged()) {
		count += w.sizes[(w.chunks-1-age)%sendDepth]
	}
	return count
}

// sendPending sends the pending chunk, if there is one, once there are so many credits.
func (w *writer) sendPending(ctx context.Context, credits int) error {
	for w.pending != nil {
		if err := w.conn.AwaitCredits(ctx, credits); err != nil {
			return err
		}
		if err := w.trySend(); err != nil {
			return err
		}
	}
	return nil
}

// sendSoon sends the pending chunk now, or else leaves it to the flusher.
func (w *writer) sendSoon() error {
	if w.mayGo(w.filled) {
		if err := w.trySend(); err != nil || w.pending == nil {
			return err
		}
	}
	if w.flush == nil {
		w.flush = make(chan struct{}, 1)
		w.flusher.Go(w.keepFlushing)
	}
	return w.conn.Err()
}

// unlock ends a call, and leaves a pending chunk to the flusher, if there is one.
func (w *writer) unlock() {
	flush, pending := w.flush, w.pending != nil
	w.mu.Unlock()
	if pending && flush != nil {
		poke(flush)
	}
}

// keepFlushing waits for credits, and thereby polls, while the program is doing something else.
func (w *writer) keepFlushing() {
	for {
		select {
		case <-w.flush:
		case <-w.conn.Done():
			return
		}
		for credits := w.flushOnce(); credits > 0; credits = w.flushOnce() {
			if w.conn.AwaitCredits(context.Background(), credits) != nil {
				return
			}
		}
	}
}

// flushOnce returns the credits that the pending chunk waits for, or 0 if there is none any more.
func (w *writer) flushOnce() (credits int) {
	if !w.mu.TryLock() {
		return 0 // unlock wakes the flusher again
	}
	defer w.mu.Unlock()
	if w.pending != nil && w.mayGo(w.filled) {
		_ = w.trySend() // the wait that follows finds the same error
	}
	if w.pending == nil {
		return 0
	}
	return w.creditsFor(w.filled)
}

// finish sends the pending chunk and the end of the stream. The deadline has ended, so no Write holds on.
func (w *writer) finish(ctx context.Context) error {
	w.mu.Lock()
	err := w.sendPending(ctx, 1)
	w.unlock()
	if err != nil {
		return err
	}
	return w.conn.Shutdown(ctx)
}

func (s *stream) ReadFrom(r io.Reader) (total int64, err error) {
	w := &s.out
	if w.lending.Swap(true) {
		// Sources that block must not get every buffer, or a writer would wait for one with the lock that its return needs.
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
		n, err = w.adopt(buffer, n)
		switch total += int64(n); {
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
func (w *writer) borrow() (*engine.Buffer, error) {
	w.mu.Lock()
	defer w.unlock()
	if err := w.deadline.Err(); err != nil {
		return nil, err
	}
	return w.pool.Get(w.deadline)
}

// adopt writes the first n bytes of a borrowed buffer. It copies only what fits behind a pending chunk.
func (w *writer) adopt(buffer *engine.Buffer, n int) (int, error) {
	w.mu.Lock()
	defer w.unlock()
	if n == 0 || w.pending != nil && n <= w.chunkSize-w.filled {
		defer buffer.Release()
		return w.write(buffer.Bytes[:n])
	}
	err := w.deadline.Err()
	if err == nil {
		err = w.sendPending(w.deadline, fullCredits)
	}
	if err != nil {
		buffer.Release()
		return 0, err
	}
	w.pending, w.filled = buffer, n
	return n, w.sendSoon()
}
