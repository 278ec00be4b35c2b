package socket

import (
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/session"
)

// A reader is the receiving half of a stream.
type reader struct {
	direction
	chunk  session.Message // held while unread is not empty
	unread []byte
	err    error // set once the peer has broken the protocol; later chunks are ignored
}

// await waits until there are unread bytes.
func (r *reader) await(conn *session.Conn) error {
	if err := r.deadline.Err(); err != nil || len(r.unread) > 0 {
		return err
	}
	if r.err != nil {
		return r.err
	}
	if err := conn.Next(r.deadline, &r.chunk); err != nil {
		return err
	}
	r.open(conn)
	return r.err
}

// open starts on a new chunk.
func (r *reader) open(conn *session.Conn) {
	r.unread = r.chunk.Data
	if len(r.unread) == 0 {
		r.refuseChunk(conn)
	}
}

func (r *reader) refuseChunk(conn *session.Conn) {
	r.err = protocolError("it sent a chunk without data")
	conn.Fail(r.err)
}

// consume drops n unread bytes, and gives the chunk back after its last.
func (r *reader) consume(conn *session.Conn, n int) {
	r.unread = r.unread[n:]
	if len(r.unread) == 0 {
		conn.Release(&r.chunk)
	}
}

func (s *stream) Read(p []byte) (n int, err error) {
	r := &s.in
	r.mu.Lock()
	if len(p) > 0 || s.closed.Load() {
		err = r.await(s.conn)
	}
	for err == nil && len(r.unread) > 0 && n < len(p) {
		copied := copy(p[n:], r.unread)
		r.consume(s.conn, copied)
		n += copied
		if n < len(p) && s.conn.TryNext(&r.chunk) {
			r.open(s.conn)
		}
	}
	r.mu.Unlock()
	if err != nil {
		return 0, s.explain(&r.direction, err)
	}
	if n > 0 {
		s.meter.received.copied(int64(n))
	}
	return n, nil
}

func (s *stream) WriteTo(w io.Writer) (total int64, err error) {
	r := &s.in
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		if err := s.explain(&r.direction, r.await(s.conn)); err == io.EOF {
			return total, nil
		} else if err != nil {
			return total, err
		}
		offered := len(r.unread)
		n, err := w.Write(r.unread)
		n = min(max(n, 0), offered)
		r.consume(s.conn, n)
		total += int64(n)
		s.meter.received.zeroCopy(int64(n))
		if err == nil && n < offered {
			err = io.ErrShortWrite
		}
		if err != nil {
			return total, s.opError("writeto", err)
		}
	}
}
