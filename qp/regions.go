package qp

import (
	"context"
	"runtime/trace"

	"github.com/pureverbs/pureverbs/work"
)

// SendFrom is like Send for a range of a region, which uverbs.MR.Slice returns. The region must be in the connection's PD.
// The CPU never touches the range, so SendFrom, RecvInto, WriteFrom and ReadInto are the way to use GPU memory and
// dma-bufs. Canceling one of them after the device has begun ends the connection.
func (c *Conn) SendFrom(ctx context.Context, src work.SGE) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.SendFrom").End()
	}
	return c.named("send", c.conn.Do(ctx, work.Send{Op: work.OpSend, Local: []work.SGE{src}}))
}

// RecvInto is like Recv for a range of a region (see SendFrom). The connection must use Config.DirectRecv. A message that
// does not fit the range ends the connection.
func (c *Conn) RecvInto(ctx context.Context, dst work.SGE) (Message, error) {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.RecvInto").End()
	}
	return c.messageOf(c.conn.RecvInto(ctx, dst))
}

// WriteFrom is like Write for a range of a region (see SendFrom).
func (c *Conn) WriteFrom(ctx context.Context, dst work.Remote, src work.SGE) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.WriteFrom").End()
	}
	return c.named("write", c.conn.TransferSGE(ctx, work.OpWrite, dst, src))
}

// ReadInto is like Read for a range of a region (see SendFrom). The region needs uverbs.LocalWrite.
func (c *Conn) ReadInto(ctx context.Context, src work.Remote, dst work.SGE) error {
	if trace.IsEnabled() {
		defer trace.StartRegion(ctx, "qp.ReadInto").End()
	}
	return c.named("read", c.conn.TransferSGE(ctx, work.OpRead, src, dst))
}
