package engine

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// takeCredit comes before a message takes a copy buffer, so that a slow peer cannot tie those up.
func (c *Conn) takeCredit(ctx context.Context, messageSize int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := cmp.Or(c.checkMessageSize(messageSize), ctx.Err()); err != nil {
		return err
	}
	defer c.wakeSender()
	if err := c.awaitSendable(ctx, false); err != nil {
		return err
	}
	if c.metered {
		c.credits--
	}
	return nil
}

func (c *Conn) giveBackCredit() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.refund()
}

// poolFor returns the pool through which to copy size bytes, or the first part of them.
func (c *Conn) poolFor(size int) *Pool {
	switch d := c.domain; {
	case size <= d.small.size:
		return d.small
	case c.metered || c.config.Domain == nil:
		return d.large
	default:
		// Without flow control a request keeps its buffer for as long as the peer likes.
		return c.ownPool(poolKey{size: d.large.size}, defaultCopyBuffers)
	}
}

// explain returns the connection's error in place of a pool's, if it is ending.
func (c *Conn) explain(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failing {
		return c.awaitEnd()
	}
	return err
}

// sendPool returns a pool whose buffers hold a message of the given size. Those
// larger than the domain's own come from pools of the connection, one for each power of two.
func (c *Conn) sendPool(size int) *Pool {
	if pool := c.poolFor(size); size <= pool.size {
		return pool
	}
	return c.ownPool(poolKey{size: int(provider.RingSize(uint32(size)))}, 1)
}

// Send sends p, which may be any memory, as one message. op is OpSend or OpSendImm.
func (c *Conn) Send(ctx context.Context, op work.Op, p []byte, imm uint32) error {
	if len(p) <= minMaxMessage {
		return c.doOne(ctx, &work.Send{Op: op, Imm: imm, Inline: p}, false)
	}
	if sge, registered := c.domain.Locate(p, false); registered {
		return c.doOne(ctx, &work.Send{Op: op, Imm: imm, Local: []work.SGE{sge}}, false)
	}
	if err := c.takeCredit(ctx, len(p)); err != nil {
		return err
	}
	buffer, err := c.sendPool(len(p)).get(ctx, c.done)
	if err != nil {
		c.giveBackCredit()
		return c.explain(err)
	}
	defer buffer.Release()
	copy(buffer.Bytes, p)
	return c.doOne(ctx, &work.Send{Op: op, Imm: imm, Local: []work.SGE{buffer.SGE(len(p))}}, true)
}

// Atomic runs a fetch-add or compare-swap, whose Local it supplies, and returns the old value.
func (c *Conn) Atomic(ctx context.Context, op work.Op, at work.Remote, operand, compare uint64) (uint64, error) {
	buffer, err := c.domain.small.get(ctx, c.done)
	if err != nil {
		return 0, c.explain(err)
	}
	defer buffer.Release()
	err = c.Do(ctx, work.Send{Op: op, Remote: at, Add: operand, Swap: operand, Compare: compare, Local: []work.SGE{buffer.SGE(provider.WordSize)}})
	if err != nil {
		return 0, err
	}
	return binary.NativeEndian.Uint64(buffer.Bytes), nil
}

// A piece is a part of a transfer that is with the device.
type piece struct {
	ticket     ticket
	buffer     *Buffer // or nil
	start, end int
}

// piecesInFlight lets copying overlap with the wire.
const piecesInFlight = 4

// Transfer moves p, which may be any memory of any length, to or from the start of
// remote. op is OpRead, OpWrite or OpWriteImm; the last piece carries the immediate.
func (c *Conn) Transfer(ctx context.Context, op work.Op, remote work.Remote, p []byte, imm uint32) error {
	if len(p) == 0 || op != work.OpRead && len(p) <= MaxInline {
		return c.doOne(ctx, &work.Send{Op: op, Imm: imm, Inline: p, Remote: remote}, false)
	}
	if uint64(len(p)) > remote.Len {
		return fault.Exceeded("Remote", len(p), remote.Len, "%d bytes exceed the %d of the remote range; mind that Remote.Slice returns none for bounds outside the region", len(p), remote.Len)
	}
	if len(p) <= c.MaxRequest(op) {
		if sge, registered := c.domain.Locate(p, op == work.OpRead); registered {
			return c.doOne(ctx, &work.Send{Op: op, Imm: imm, Local: []work.SGE{sge}, Remote: remote}, false)
		}
	}
	return c.transferInPieces(ctx, op, remote, p, imm)
}

func (c *Conn) transferInPieces(ctx context.Context, op work.Op, remote work.Remote, p []byte, imm uint32) error {
	unspent := op == work.OpWriteImm
	if unspent {
		if err := c.takeCredit(ctx, 0); err != nil {
			return err
		}
	}
	var (
		pieces       [piecesInFlight]piece
		begun, ended int
		offset       int
		firstErr     error
	)
	for ended < begun || offset < len(p) && firstErr == nil {
		var next piece
		if offset < len(p) && firstErr == nil && begun-ended < piecesInFlight {
			// Waiting for a buffer while holding one could deadlock.
			next, firstErr = c.beginPiece(ctx, op, remote, p, offset, imm, begun == ended, &unspent)
		}
		if next.ticket != 0 {
			pieces[begun%piecesInFlight], offset = next, next.end
			begun++
		} else if ended < begun {
			firstErr = cmp.Or(firstErr, c.finishPiece(ctx, op, p, pieces[ended%piecesInFlight]))
			ended++
		}
	}
	if unspent {
		c.giveBackCredit()
	}
	return firstErr
}

// beginPiece posts as much of p from offset as one request can move. It returns
// no piece if that needs a buffer, there is none, and mayWait is false.
func (c *Conn) beginPiece(ctx context.Context, op work.Op, remote work.Remote, p []byte, offset int, imm uint32, mayWait bool, unspent *bool) (next piece, err error) {
	next.start, next.end = offset, offset+min(len(p)-offset, c.MaxRequest(op))
	sge, registered := c.domain.Locate(p[offset:next.end], op == work.OpRead)
	if !registered {
		if pool := c.poolFor(len(p) - offset); mayWait {
			next.buffer, err = pool.get(ctx, c.done)
		} else {
			next.buffer, err = pool.TryGet()
		}
		if next.buffer == nil {
			if err != nil {
				err = c.explain(err)
			}
			return piece{}, err
		}
		next.end = min(next.end, offset+len(next.buffer.Bytes))
		if sge = next.buffer.SGE(next.end - offset); op != work.OpRead {
			copy(next.buffer.Bytes, p[offset:next.end])
		}
	}
	prepaid := op == work.OpWriteImm && next.end == len(p)
	if prepaid {
		*unspent = false
	} else if op == work.OpWriteImm {
		op = work.OpWrite
	}
	next.ticket, err = c.begin(ctx, &work.Send{Op: op, Imm: imm, Local: []work.SGE{sge}, Remote: remote.Slice(offset, next.end)}, prepaid)
	if err == nil {
		c.callers.Add(-1) // until finishPiece, so that the pieces of one call are no crowd
	} else if next.buffer != nil {
		next.buffer.Release()
	}
	return next, err
}

func (c *Conn) finishPiece(ctx context.Context, op work.Op, p []byte, done piece) error {
	c.callers.Add(1)
	err := c.finishSend(ctx, done.ticket)
	if done.buffer != nil {
		if err == nil && op == work.OpRead {
			copy(p[done.start:done.end], done.buffer.Bytes)
		}
		done.buffer.Release()
	}
	return err
}
