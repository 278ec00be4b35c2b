package s3rdma

import (
	"context"
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/work"
)

// Reader returns a reader of the whole buffer that token names, for servers that do not use Handler. It fails at once
// if the buffer cannot be read. The reader fetches ahead, and returns io.EOF only after the last byte. Its calls fail
// once ctx has ended. The caller must close it.
func (s *Server) Reader(ctx context.Context, token Token) (io.ReadCloser, error) {
	r := &reader{transfer: transfer{standalone: true}}
	if err := r.begin(ctx, s, &token, work.OpRead); err != nil {
		return nil, err
	}
	if err := r.probe(); err != nil {
		return nil, err
	}
	return r, nil
}

type reader struct {
	transfer
	ended bool // the caller has had every byte
}

// probe reads the first and the last byte of the buffer. A region has no holes, so that checks the keys and the bounds
// of all of it.
func (r *reader) probe() error {
	whole := r.rest
	if whole.Len == 0 {
		r.end()
		return nil
	}
	buffer, err := r.awaitBuffer(1)
	if err != nil {
		return r.fail(err)
	}
	defer buffer.Release()
	if err := r.post(buffer.SGE(1)); err != nil {
		return err
	}
	r.rest = work.Remote{Addr: whole.Addr + whole.Len - 1, Len: 1, Key: whole.Key}
	err = r.move(buffer.SGE(1))
	r.rest = whole
	return err
}

func (r *reader) Read(p []byte) (n int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ended {
		return 0, io.EOF
	}
	if err := r.usable(); err != nil || len(p) == 0 {
		return 0, err
	}
	p = p[:min(len(p), largestDirect)]
	local, registered := r.account.Locate(p, bufpool.Target)
	if registered && r.held == 0 {
		local.Len = uint32(min(uint64(local.Len), r.rest.Len))
		r.direct += uint64(local.Len)
		n, err = int(local.Len), r.move(local)
	} else {
		n, err = r.copyTo(p, !registered)
	}
	if err != nil {
		return 0, err
	}
	if r.rest.Len == 0 && r.held == 0 {
		r.end()
	}
	return n, nil
}

// end is called once the caller has had every byte. It does not wait for Close, so that another transfer can run while the caller stores the object.
func (r *reader) end() {
	r.ended = true
	r.release()
	if r.standalone {
		r.server.meter.add(puts, 1)
	}
}

func (r *reader) copyTo(p []byte, fetchAhead bool) (int, error) {
	if err := r.account.CheckCopyable(p); err != nil {
		return 0, r.fail(err)
	}
	for fetchAhead && r.rest.Len > 0 {
		buffer, err := r.borrow()
		if err != nil {
			return 0, err
		}
		if buffer == nil {
			break
		}
		if err := r.postPiece(buffer, int(min(r.rest.Len, pieceSize))); err != nil {
			return 0, err
		}
	}
	oldest := &r.pieces[0]
	if err := r.await(oldest.request); err != nil {
		return 0, err
	}
	n := copy(p, oldest.data)
	oldest.data = oldest.data[n:]
	if len(oldest.data) == 0 {
		r.dropPiece()
	}
	return n, nil
}

// Close never fails, since a failure to fetch ahead does not matter to a caller who has stopped reading.
func (r *reader) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	_ = r.finish()
	return nil
}

// outcome reports whether the caller has had every byte, and the failure, if there was one.
func (r *reader) outcome() (ended bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.ended, r.err
}
