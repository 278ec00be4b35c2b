package s3rdma

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A transfer reads or writes a client's buffer once, from its start. Its requests are numbered from 1, and complete in
// order.
type transfer struct {
	// mu guards the rest, since net/http lets a body be closed while it is read.
	mu     sync.Mutex
	ctx    context.Context //nolint:containedctx // Read and Write take none
	server *Server
	host   *host
	in     *initiator // nil once the transfer has finished
	op     work.Op
	dest   work.Dest
	rest   work.Remote // what no request covers yet

	posted, completed uint64
	err               error  // the first failure
	copied, direct    uint64 // bytes that were posted from the pool's buffers, and from the caller's memory
	standalone        bool   // it is a Reader or a Writer, and no request of Handler

	account bufpool.Account
	pieces  [window]piece // oldest first
	held    int
}

// A piece is a buffer of the pool that a request uses.
type piece struct {
	buffer  *bufpool.Buffer
	data    []byte
	request uint64
}

// largestDirect is the most of the caller's memory that is looked up at once.
const largestDirect = 1 << 30

func (t *transfer) begin(ctx context.Context, s *Server, token *Token, op work.Op) error {
	err := cmp.Or(s.adapter.fallback, token.check())
	if err == nil {
		t.host, err = s.enterHost(s.addressOf(token))
	}
	if err != nil {
		s.meter.addError(err)
		return fmt.Errorf("s3rdma: %w", err)
	}
	t.ctx, t.server, t.op, t.rest, t.account = ctx, s, op, token.Remote, s.buffers.NewAccount()
	handle, err := s.resolve(ctx, t.host)
	if err == nil {
		t.dest = handle.DCDest(token.Target, s.config.DCKey)
		err = t.takeTurn()
	}
	if err != nil {
		s.leaveHost(t.host, handle == nil)
		return t.fail(err)
	}
	return nil
}

func (t *transfer) takeTurn() error {
	s := t.server
	if err := s.acquire(t.ctx, t.host.turns); err != nil {
		return err
	}
	err := s.acquire(t.ctx, s.turns)
	if err == nil {
		t.in, err = s.takeInitiator()
		if err == nil {
			s.meter.add(runningTransfers, 1)
			return nil
		}
		s.turns.release()
	}
	t.host.turns.release()
	return err
}

// usable returns the error that a Read or Write must start with.
func (t *transfer) usable() error {
	switch {
	case t.err != nil:
		return t.err
	case t.in == nil:
		return fmt.Errorf("s3rdma: %w", uverbs.ErrClosed)
	case t.ctx.Err() != nil:
		return t.fail(t.ctx.Err())
	}
	return nil
}

// fail ends the transfer. Once it returns, the device uses none of the transfer's memory.
func (t *transfer) fail(cause error) error {
	if t.err == nil {
		t.err = fmt.Errorf("s3rdma: %v the buffer of the client at %v: %w", t.op, t.host.address, cause)
		t.server.meter.addError(cause)
	}
	t.release()
	return t.err
}

// finish waits for the requests, and ends the transfer.
func (t *transfer) finish() error {
	if t.in != nil && t.await(t.posted) == nil {
		t.release()
	}
	return t.err
}

func (t *transfer) release() {
	if t.in == nil {
		return
	}
	s, clean := t.server, t.completed == t.posted
	s.returnInitiator(t.in, clean)
	t.in = nil
	t.countEnd()
	for t.held > 0 {
		t.dropPiece()
	}
	s.turns.release()
	t.host.turns.release()
	s.leaveHost(t.host, !clean)
}

func (t *transfer) countEnd() {
	m := &t.server.meter
	m.decrement(runningTransfers)
	switch {
	case t.err != nil:
	case t.op == work.OpRead:
		m.addMoved(bytesReceived, t.copied, t.direct)
	default:
		m.addMoved(bytesSent, t.copied, t.direct)
		if t.standalone {
			m.add(gets, 1)
		}
	}
}

// await waits until the request with the given number has completed.
func (t *transfer) await(request uint64) error {
	for t.completed < request {
		completions := t.in.completions[:]
		n, err := t.in.cq.Wait(t.ctx, completions)
		if err != nil {
			return t.fail(err)
		}
		for i := range completions[:n] {
			if completions[i].Status != work.StatusSuccess {
				return t.fail(fmt.Errorf("%w (check that the client runs, has its buffer registered, and has the same DCKey and MTU)", completions[i].Err()))
			}
			t.completed = completions[i].ID
		}
	}
	return nil
}

// post starts to move local, to or from the next bytes of the client's buffer.
func (t *transfer) post(local work.SGE) error {
	for local.Len > 0 {
		if err := t.await(max(t.posted, batchSize) - batchSize); err != nil {
			return err
		}
		in, count := t.in, 0
		for ; count < batchSize && local.Len > 0; count++ {
			size, r := min(local.Len, pieceSize), &in.requests[count]
			in.elements[count] = work.SGE{Addr: local.Addr, Len: size, Key: local.Key}
			r.Op, r.Flags, r.Dest, r.Remote = t.op, work.Unsignaled, t.dest, t.rest
			local.Addr, local.Len = local.Addr+uint64(size), local.Len-size
			t.rest.Addr, t.rest.Len = t.rest.Addr+uint64(size), t.rest.Len-uint64(size)
		}
		t.posted += uint64(count)
		in.requests[count-1].Flags, in.requests[count-1].ID = 0, t.posted
		if _, err := in.qp.PostSend(in.requests[:count]...); err != nil {
			return t.fail(err)
		}
	}
	return nil
}

// move posts local and waits for it, since the caller gets its own memory back when Read or Write returns.
func (t *transfer) move(local work.SGE) error {
	if err := t.post(local); err != nil {
		return err
	}
	return t.await(t.posted)
}

// borrow returns a buffer for the next piece, or nil if the transfer must first give one back.
func (t *transfer) borrow() (buffer *bufpool.Buffer, err error) {
	switch size := int(min(t.rest.Len, pieceSize)); t.held {
	case 0:
		buffer, err = t.awaitBuffer(size)
	case window:
	default:
		buffer, err = t.account.TryGet(size)
	}
	if err != nil {
		return nil, t.fail(err)
	}
	return buffer, nil
}

// awaitBuffer gives up after Timeout, since under a low limit on locked memory a dead host's transfers may have every buffer.
func (t *transfer) awaitBuffer(size int) (*bufpool.Buffer, error) {
	if buffer, err := t.account.TryGet(size); buffer != nil || err != nil {
		return buffer, err
	}
	defer t.server.countStall(time.Now())
	ctx, cancel := context.WithTimeout(t.ctx, t.server.config.Timeout)
	defer cancel()
	buffer, err := t.account.Get(ctx, size)
	if err != nil && ctx.Err() != nil && t.ctx.Err() == nil {
		err = fmt.Errorf("%w: the transfer has waited %v for a buffer; raise BufferBytes or the limit on locked memory", uverbs.ErrQueueFull, t.server.config.Timeout)
	}
	return buffer, err
}

// postPiece takes over a borrowed buffer, and posts its first size bytes.
func (t *transfer) postPiece(buffer *bufpool.Buffer, size int) error {
	t.pieces[t.held] = piece{buffer, buffer.Bytes[:size], t.posted + 1}
	t.held++
	t.copied += uint64(size)
	return t.post(buffer.SGE(size))
}

// dropPiece gives back the oldest buffer, whose request is over.
func (t *transfer) dropPiece() {
	t.pieces[0].buffer.Release()
	t.held = copy(t.pieces[:], t.pieces[1:t.held])
}

func (t *transfer) failed() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.err != nil
}
