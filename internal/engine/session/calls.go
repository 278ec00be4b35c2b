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

// These are the blocking calls that take one request. Each returns once the device no longer has the caller's memory.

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

// do is Do for a request that it may change.
func (c *Conn) do(ctx context.Context, r *work.Send) error {
	pending, err := c.queue.Do(ctx, r, 0)
	if pending.IsOver() {
		return err
	}
	return c.giveUp(&call{pending: pending, lendsMemory: len(r.Local) > 0}, nil, err)
}

// doCopied is do for a request whose memory is a copy buffer, which it releases. If that has succeeded, it copies the buffer to target.
func (c *Conn) doCopied(ctx context.Context, r *work.Send, mode sendq.Mode, buffer *bufpool.Buffer, target []byte) error {
	pending, err := c.queue.Do(ctx, r, mode)
	return c.conclude(&call{pending: pending, buffer: buffer}, target, err)
}

// Send sends p, which may be any memory, as one message. op is OpSend or OpSendImm.
func (c *Conn) Send(ctx context.Context, op work.Op, p []byte, imm uint32) error {
	if c.creditsRide() {
		op, imm = c.withCredits()
	}
	if len(p) <= MaxInline && c.copies.MayInline(p) {
		return c.do(ctx, &work.Send{Op: op, Imm: imm, Inline: p})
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
	return c.doCopied(ctx, &work.Send{Op: op, Imm: imm, Local: []work.SGE{m.SGE}}, sendq.Reserved, m.Buffer, nil)
}

// Atomic runs a fetch-add or compare-swap, whose Local it supplies, and returns the old value.
func (c *Conn) Atomic(ctx context.Context, op work.Op, at work.Remote, operand, compare uint64) (uint64, error) {
	buffer, err := c.CopyBuffer(ctx, provider.WordSize)
	if err != nil {
		return 0, err
	}
	var old [provider.WordSize]byte
	r := work.Send{Op: op, Remote: at, Add: operand, Swap: operand, Compare: compare, Local: []work.SGE{buffer.SGE(len(old))}}
	err = c.doCopied(ctx, &r, 0, buffer, old[:])
	return binary.NativeEndian.Uint64(old[:]), err
}

// CopyBuffer returns a copy buffer, waiting for one if need be, or the connection's error.
func (c *Conn) CopyBuffer(ctx context.Context, size int) (*bufpool.Buffer, error) {
	buffer, err := c.copies.Get(ctx, size)
	if err != nil {
		return nil, c.explain(err)
	}
	return buffer, nil
}
