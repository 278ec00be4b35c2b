package qp

import (
	"context"
	"runtime/trace"

	"github.com/pureverbs/pureverbs/work"
)

// These calls take a range of a region of the connection's PD, from uverbs.MR.Slice. The CPU never touches it,
// so they are the way to use device memory and dma-bufs. Cancelling one that the device has begun ends the connection.

// SendFrom is Send for a range of a region, such as GPU memory.
func (c *Conn) SendFrom(ctx context.Context, src work.SGE) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.SendFrom").End()
	}
	return c.named("send", c.conn.Do(ctx, work.Send{Op: work.OpSend, Local: []work.SGE{src}}))
}

// RecvInto is Recv for a range of a region, on a connection with Config.DirectRecv. A message that does not fit ends the connection.
func (c *Conn) RecvInto(ctx context.Context, dst work.SGE) (Message, error) {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.RecvInto").End()
	}
	return c.messageOf(c.conn.RecvInto(ctx, dst))
}

// WriteFrom is Write for a range of a region, such as GPU memory.
func (c *Conn) WriteFrom(ctx context.Context, dst work.Remote, src work.SGE) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.WriteFrom").End()
	}
	return c.named("write", c.conn.TransferSGE(ctx, work.OpWrite, dst, src))
}

// ReadInto is Read for a range of a region, such as GPU memory. The region needs uverbs.LocalWrite.
func (c *Conn) ReadInto(ctx context.Context, src work.Remote, dst work.SGE) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.ReadInto").End()
	}
	return c.named("read", c.conn.TransferSGE(ctx, work.OpRead, src, dst))
}
