package socket

import (
	"context"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A writer is the sending half of a stream.
//
// Each chunk costs one credit, however short it is. Short chunks may therefore use only half of the window. After that,
// writes are gathered in one pending chunk. The last credit is reserved for that chunk, so that Close can deliver it even
// if the peer does not read.
type writer struct {
	direction
	conn  *session.Conn
	queue *sendq.Queue
	// A chunk fills a buffer, unless the peer's are smaller.
	bufferSize, chunkSize int
	// inlineSize is the longest write that is copied into the request itself, and needs no buffer.
	inlineSize int
	// shortCredits is how many credits must be left for a short chunk to be sent. The peer returns credits half a window at a
	// time, so at least that many are left once it has read everything.
	shortCredits int

	pending *bufpool.Buffer // or nil
	filled  int
	unrung  int         // chunks that wait for a doorbell
	lending atomic.Bool // whether a ReadFrom is under way

	// sizes is a ring with the sizes of the newest chunks. It is large enough for all the chunks that can be unacknowledged.
	sizes  []int32
	chunks uint

	// flushDue says that the credits for the pending chunk have arrived. If the lock was taken at that moment, its holder
	// sends the chunk.
	flushDue  atomic.Bool
	onCredits func()
}

// fullCredits is how many credits must be left for a full chunk to be sent: its own, and the reserved one.
const fullCredits = 2

func (w *writer) init(conn *session.Conn) {
	w.conn, w.queue = conn, conn.Queue()
	w.bufferSize = conn.Config().MaxMessage
	w.chunkSize = min(w.bufferSize, conn.PeerMaxMessage())
	w.inlineSize = min(session.MaxInline, w.chunkSize)
	w.shortCredits = conn.PeerWindow()/2 + 1
	w.sizes = make([]int32, provider.RingSize(uint32(sendDepth+conn.PeerWindow())))
	w.onCredits = func() {
		w.flushDue.Store(true)
		if w.mu.TryLock() {
			w.unlock()
		}
	}
}

// unlock ends a call. If a chunk is still pending, it arranges that the goroutine which polls the needed credits sends
// that chunk.
func (w *writer) unlock() {
	for {
		if w.flushDue.Load() {
			w.flushDue.Store(false)
		}
		if w.pending != nil && !w.queue.OnCredits(w.creditsFor(w.filled), w.onCredits) {
			_ = w.send(0) // the next call finds the same error
		}
		w.ring()
		w.mu.Unlock()
		if !w.flushDue.Load() || !w.mu.TryLock() {
			return
		}
	}
}

func (w *writer) creditsFor(size int) int {
	if size == w.chunkSize {
		return fullCredits
	}
	return w.shortCredits
}

// mayGo reports whether there are enough credits to send a chunk of the given size.
func (w *writer) mayGo(size int) bool {
	need := w.creditsFor(size)
	return w.queue.Credits() >= need || w.conn.Set().Poll() && w.queue.Credits() >= need
}

func (s *stream) Write(p []byte) (int, error) {
	w := &s.out
	w.mu.Lock()
	n, err := w.write(p)
	if n > 0 {
		s.meter.sent.copied(int64(n)) // under the lock, which Close takes before the meter leaves the totals
	}
	w.unlock()
	if err != nil {
		err = s.explain(&w.direction, err)
	}
	return n, err
}

func (w *writer) write(p []byte) (n int, err error) {
	if err := w.deadline.Err(); err != nil || len(p) == 0 {
		return 0, err
	}
	if len(p) <= w.inlineSize && w.pending == nil && w.mayGo(len(p)) {
		if err := w.conn.SubmitChunk(&work.Send{Op: work.OpSend, Inline: p}, nil, 0); err != nil {
			return 0, err
		}
		w.record(len(p))
		return len(p), nil
	}
	// Several chunks share a doorbell, but the first doorbell comes after at most a quarter of the data, so that the device starts early.
	batch := min(max(len(p)/w.chunkSize/4, 1), sendChunks)
	for n < len(p) {
		if err := w.makeRoom(len(p)-n, batch); err != nil {
			return n, err
		}
		copied := copy(w.pending.Bytes[w.filled:w.chunkSize], p[n:])
		w.filled, n = w.filled+copied, n+copied
	}
	return n, w.sendSoon()
}

// makeRoom ensures that the pending chunk has room for at least one byte. size is the number of bytes left to write.
func (w *writer) makeRoom(size, batch int) (err error) {
	if w.filled == w.chunkSize {
		if err := w.sendPending(w.deadline, fullCredits, sendq.More); err != nil {
			return err
		}
		if w.unrung >= batch {
			w.ring()
		}
	}
	if w.pending != nil {
		return nil
	}
	if size >= w.chunkSize {
		// Wait before copying, so that a write which times out has accepted no bytes that it cannot send.
		if err := w.awaitCredits(w.deadline, fullCredits); err != nil {
			return err
		}
	}
	w.pending, err = w.buffer()
	return err
}

// buffer returns a free send buffer. Like awaitCredits, it rings the doorbell before it waits, because only posted chunks
// complete and end the wait.
func (w *writer) buffer() (*bufpool.Buffer, error) {
	if b, _ := w.conn.Copies().TryGet(w.bufferSize); b != nil {
		return b, nil
	}
	w.ring()
	return w.conn.CopyBuffer(w.deadline, w.bufferSize)
}

func (w *writer) awaitCredits(ctx context.Context, count int) error {
	if w.queue.Credits() >= count {
		return nil
	}
	w.ring()
	return w.queue.AwaitCredits(ctx, count)
}

func (w *writer) ring() {
	if w.unrung > 0 {
		w.unrung = 0
		w.queue.Ring()
	}
}

// send submits the pending chunk, for which there is a credit.
func (w *writer) send(mode sendq.Mode) error {
	if err := w.conn.SubmitChunk(&work.Send{Op: work.OpSend, Local: []work.SGE{w.pending.SGE(w.filled)}}, w.pending, mode); err != nil {
		return err
	}
	w.record(w.filled)
	w.pending, w.filled = nil, 0
	if mode == sendq.More {
		w.unrung++
	} else {
		w.unrung = 0
	}
	return nil
}

func (w *writer) size(chunk uint) *int32 { return &w.sizes[chunk&uint(len(w.sizes)-1)] }

func (w *writer) record(size int) {
	*w.size(w.chunks) = int32(size)
	w.chunks++
}

// unacknowledged returns how many of the bytes that were written the peer is not known to have.
func (w *writer) unacknowledged() int {
	w.mu.Lock()
	defer w.unlock()
	count := w.filled
	for age := range uint(w.queue.Unacknowledged()) {
		count += int(*w.size(w.chunks - 1 - age))
	}
	return count
}

// sendPending sends the pending chunk, if there is one, after waiting for the given number of credits.
func (w *writer) sendPending(ctx context.Context, credits int, mode sendq.Mode) error {
	if w.pending == nil {
		return nil
	}
	if err := w.awaitCredits(ctx, credits); err != nil {
		return err
	}
	return w.send(mode)
}

// sendSoon sends the pending chunk if there are credits for it. Otherwise unlock arranges for it to be sent later.
func (w *writer) sendSoon() error {
	if w.mayGo(w.filled) {
		return w.send(0)
	}
	return w.conn.Err()
}

// finish sends the pending chunk and the end of the stream. The caller has ended the write deadline, so no Write keeps the
// lock.
func (w *writer) finish(ctx context.Context) error {
	w.mu.Lock()
	err := w.sendPending(ctx, 1, 0)
	w.unlock()
	if err != nil {
		return err
	}
	return w.conn.Shutdown(ctx)
}
