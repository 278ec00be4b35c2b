package session

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// Each of the blocking calls in this file returns only when the device is no longer using the caller's memory.

// Do posts requests in order, and waits for them all. If one is malformed, none is posted.
func (c *Conn) Do(ctx context.Context, reqs ...work.Send) error {
	switch len(reqs) {
	case 0:
		return c.Err()
	case 1:
		own := reqs[0]
		return c.do(ctx, &own)
	}
	pending, err := c.queue.DoAll(ctx, reqs)
	if pending.IsOver() {
		return err
	}
	return c.giveUp(&call{pending: pending, lendsMemory: slices.ContainsFunc(reqs, func(r work.Send) bool { return len(r.Local) > 0 })}, nil, err)
}

// do is Do for one request, which it may modify.
func (c *Conn) do(ctx context.Context, r *work.Send) error {
	pending, err := c.queue.Do(ctx, r, 0)
	if pending.IsOver() {
		return err
	}
	return c.giveUp(&call{pending: pending, lendsMemory: len(r.Local) > 0}, nil, err)
}

// Send sends p, which may be any memory, as one message. op is OpSend or OpSendImm.
func (c *Conn) Send(ctx context.Context, op work.Op, p []byte, imm uint32) error {
	if c.creditsRide() {
		op, imm = c.withCredits()
	}
	if len(p) <= MaxInline && c.copies.MayInline(p) {
		pending, err := c.queue.Do(ctx, &work.Send{Op: op, Imm: imm, Inline: p}, 0)
		if pending.IsOver() {
			return err
		}
		return c.giveUp(&call{pending: pending}, nil, err)
	}
	if sge, registered := c.copies.Locate(p, bufpool.Source); registered {
		return c.do(ctx, &work.Send{Op: op, Imm: imm, Local: []work.SGE{sge}})
	}
	if err := c.queue.Reserve(ctx, op, len(p)); err != nil {
		return err
	}
	m, err := c.copies.Bounce(ctx, p, bufpool.Source, true)
	if err != nil {
		c.queue.Unreserve()
		return c.explain(err)
	}
	pending, err := c.queue.Do(ctx, &work.Send{Op: op, Imm: imm, Local: []work.SGE{m.SGE}}, sendq.Reserved|sendq.Copied)
	return c.conclude(&call{pending: pending, buffer: m.Buffer}, nil, err)
}

// Atomic runs a fetch-add or a compare-swap, and returns the old value. It borrows a copy buffer to receive that value.
func (c *Conn) Atomic(ctx context.Context, op work.Op, at work.Remote, operand, compare uint64) (uint64, error) {
	var local [1]work.SGE
	r := &work.Send{Op: op, Remote: at, Add: operand, Swap: operand, Compare: compare, Local: local[:]}
	buffer, err := c.copies.Get(ctx, provider.WordSize)
	if err != nil {
		return 0, c.explain(err)
	}
	local[0] = buffer.SGE(provider.WordSize)
	pending, err := c.queue.Do(ctx, r, 0)
	if err != nil {
		var old [provider.WordSize]byte
		err = c.conclude(&call{pending: pending, buffer: buffer}, old[:], err)
		return binary.NativeEndian.Uint64(old[:]), err
	}
	old := binary.NativeEndian.Uint64(buffer.Bytes)
	buffer.Release()
	return old, nil
}

// CopyBuffer returns a copy buffer, waiting for one if need be, or the connection's error.
func (c *Conn) CopyBuffer(ctx context.Context, size int) (*bufpool.Buffer, error) {
	buffer, err := c.copies.Get(ctx, size)
	if err != nil {
		return nil, c.explain(err)
	}
	return buffer, nil
}
