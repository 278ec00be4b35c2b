package session

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// maxPiece is the most that one request of a split transfer moves.
const maxPiece = provider.MaxMessage / 2

// pieceLimits are the largest numbers of bytes that one request may move.
type pieceLimits struct {
	maxPiece int
	maxRead  func() int // nil if reads have the limit maxPiece too
}

func (c *Conn) findPieceLimits() error {
	const leastMTU = 256
	device := c.domain.Device()
	port, err := device.Port(c.qp.Config().Port)
	c.maxPiece = int(min(max(port.MaxMessage, 1<<20), maxPiece))
	if advised := verbs.Caps(device).MaxRead; advised != nil {
		c.maxRead = sync.OnceValue(func() int {
			attr, _ := c.qp.Query() // if the queue pair is closed, the read itself reports that
			return advised(max(attr.MTU, leastMTU))
		})
	}
	return err
}

// MaxRequest returns the most that one request of a split transfer may move.
func (l *pieceLimits) MaxRequest(op work.Op) int {
	if op == work.OpRead && l.maxRead != nil {
		return l.maxRead()
	}
	return l.maxPiece
}

func directionOf(op work.Op) bufpool.Direction { return op == work.OpRead }

func errBeyondRemote(size uint64, remote work.Remote) error {
	return fault.Exceeded("Remote", size, remote.Len, "%d bytes exceed the %d of the remote range; mind that Remote.Slice returns none for bounds outside the region", size, remote.Len)
}

// Transfer moves p, which may be any memory of any length, to or from the start of
// remote. op is OpRead, OpWrite or OpWriteImm; the last piece carries the immediate.
func (c *Conn) Transfer(ctx context.Context, op work.Op, remote work.Remote, p []byte, imm uint32) error {
	var (
		r      work.Send // its fields are assigned one by one, because a composite literal would be copied
		local  [1]work.SGE
		buffer *bufpool.Buffer
		mode   sendq.Mode
	)
	r.Op, r.Imm, r.Remote = op, imm, remote
	switch {
	case len(p) == 0 || op != work.OpRead && len(p) <= MaxInline && c.copies.MayInline(p):
		r.Inline = p
	case uint64(len(p)) > r.Remote.Len:
		return errBeyondRemote(uint64(len(p)), r.Remote)
	case len(p) > c.maxPiece || c.maxRead != nil && len(p) > c.MaxRequest(op):
		return c.transferInPieces(ctx, &transfer{op: r.Op, imm: r.Imm, remote: r.Remote, size: len(p)}, p)
	default:
		var registered bool
		r.Local = local[:]
		local[0], registered = c.copies.Locate(p, directionOf(r.Op))
		if registered {
			break
		}
		if len(p) > c.copies.Largest() || r.Op == work.OpWriteImm {
			return c.transferInPieces(ctx, &transfer{op: r.Op, imm: r.Imm, remote: r.Remote, size: len(p)}, p)
		}
		// This is Account.Bounce written out, because the call and its Mapping are measurable in the cost of a small transfer.
		err := c.copies.CheckCopyable(p)
		if err == nil {
			buffer, err = c.copies.Get(ctx, len(p))
		}
		if err != nil {
			return c.explain(err)
		}
		local[0], mode = buffer.SGE(len(p)), sendq.Copied
		if r.Op != work.OpRead {
			copy(buffer.Bytes, p)
			p = nil
		}
	}
	pending, err := c.queue.Do(ctx, &r, mode)
	if err != nil {
		return c.conclude(&call{pending: pending, lendsMemory: buffer == nil && r.Local != nil, buffer: buffer}, p, err)
	}
	if buffer != nil {
		copy(p, buffer.Bytes)
		buffer.Release()
	}
	return nil
}

// TransferSGE is Transfer for registered memory that need not be a slice.
func (c *Conn) TransferSGE(ctx context.Context, op work.Op, remote work.Remote, local work.SGE) error {
	if uint64(local.Len) <= uint64(c.MaxRequest(op)) || local.Len > provider.MaxMessage { // the queue gives the error for an invalid SGE
		return c.do(ctx, &work.Send{Op: op, Local: []work.SGE{local}, Remote: remote})
	}
	if uint64(local.Len) > remote.Len {
		return errBeyondRemote(uint64(local.Len), remote)
	}
	return c.transferInPieces(ctx, &transfer{op: op, remote: remote, registered: local, size: int(local.Len)}, nil)
}

// piecesInFlight lets the CPU copy four pieces while another four are on the wire.
const piecesInFlight = 8

// A transfer holds the progress of a read or a write that takes several requests.
type transfer struct {
	op         work.Op
	imm        uint32
	remote     work.Remote
	registered work.SGE // the local memory, if the transfer's methods are given no slice
	size       int

	offset       int
	complete     bool // whether the last piece was posted
	pieces       [piecesInFlight]piece
	begun, ended int
}

// A piece is a part of a transfer that is under way.
type piece struct {
	call
	copyFrom, copyTo int // the part of the slice that a read fills from the buffer
}

func (c *piece) target(p []byte) []byte { return p[c.copyFrom:c.copyTo] }

func (c *Conn) transferInPieces(ctx context.Context, t *transfer, p []byte) (err error) {
	if t.op == work.OpWriteImm {
		if err := c.queue.Reserve(ctx, t.op, 0); err != nil {
			return err
		}
	}
	for err == nil && (t.offset < t.size || t.ended < t.begun) {
		begun := false
		if t.offset < t.size && t.begun-t.ended < piecesInFlight {
			begun, err = c.beginPiece(ctx, t, p)
		}
		if !begun && err == nil {
			err = c.awaitPiece(ctx, t, p)
		}
	}
	if t.op == work.OpWriteImm && t.offset < t.size {
		c.queue.Unreserve()
	}
	if err != nil {
		return c.unwind(ctx, t, p, err)
	}
	return nil
}

// beginPiece posts the next piece, which is as much as one request can move. If the piece needs a copy buffer while the
// transfer holds others, beginPiece does not wait for one, because that could deadlock. It then posts nothing.
func (c *Conn) beginPiece(ctx context.Context, t *transfer, p []byte) (begun bool, err error) {
	size := min(t.size-t.offset, c.MaxRequest(t.op))
	m := bufpool.Mapping{SGE: work.SGE{Addr: t.registered.Addr + uint64(t.offset), Len: uint32(size), Key: t.registered.Key}}
	if p != nil {
		m, err = c.copies.Map(ctx, p[t.offset:][:size], directionOf(t.op), t.begun == t.ended)
		if err != nil {
			return false, c.explain(err)
		}
		if m.SGE.Len == 0 {
			return false, nil
		}
	}
	start, next := t.offset, &t.pieces[t.begun%piecesInFlight]
	t.offset += int(m.SGE.Len)
	next.lendsMemory, next.buffer, next.copyFrom, next.copyTo = m.Buffer == nil, m.Buffer, 0, 0
	if m.Buffer != nil && t.op == work.OpRead {
		next.copyFrom, next.copyTo = start, t.offset
	}
	r, mode := &work.Send{Op: t.op, Imm: t.imm, Local: []work.SGE{m.SGE}, Remote: t.remote.Slice(start, t.offset)}, sendq.Mode(0)
	if t.op == work.OpWriteImm && t.offset == t.size {
		mode = sendq.Reserved
	} else if t.op == work.OpWriteImm {
		r.Op = work.OpWrite
	}
	if m.Buffer != nil {
		mode |= sendq.Copied
	}
	if next.pending, err = c.queue.Post(ctx, r, mode); err != nil {
		return false, next.end(nil, err)
	}
	t.begun, t.complete = t.begun+1, t.offset == t.size
	return true, nil
}

// awaitPiece waits for the oldest piece. If ctx ends first, that piece remains pending.
func (c *Conn) awaitPiece(ctx context.Context, t *transfer, p []byte) (err error) {
	piece := &t.pieces[t.ended%piecesInFlight]
	piece.pending, err = c.queue.Wait(ctx, piece.pending)
	if !piece.pending.IsOver() {
		return err
	}
	t.ended++
	return piece.end(piece.target(p), err)
}

// unwind ends the pieces that are pending after an error. It starts with the newest, so that no piece is posted after an
// earlier one was withdrawn.
func (c *Conn) unwind(ctx context.Context, t *transfer, p []byte, cause error) error {
	// If only the wait was cut short, the pieces may yet turn out to have succeeded.
	cutShort := ctx.Err() != nil && errors.Is(cause, ctx.Err())
	var failure error
	for i := t.begun - 1; i >= t.ended; i-- {
		piece := &t.pieces[i%piecesInFlight]
		var err error
		piece.pending, err = c.queue.Wait(ctx, piece.pending)
		failure = cmp.Or(c.conclude(&piece.call, piece.target(p), err), failure)
	}
	if cutShort && (failure != nil || t.complete) {
		return failure
	}
	return cause
}
