package session

import (
	"context"

	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/work"
)

// StartTransfer starts a read or a write of p, which must not be empty. Unlike Transfer, it waits only for slots and copy
// buffers. The device may use p until the request with the returned ticket has ended. After an error, the ticket is that
// of the last piece that was submitted, or 0 if none was.
func (c *Conn) StartTransfer(ctx context.Context, op work.Op, remote work.Remote, p []byte) (last sendq.Ticket, err error) {
	if op == work.OpWrite && len(p) <= MaxInline && c.copies.MayInline(p) {
		return c.queue.Stage(ctx, &work.Send{Op: op, Inline: p, Remote: remote}, nil, 0)
	}
	for offset := 0; offset < len(p); {
		rest := p[offset:]
		m, err := c.copies.Map(ctx, rest[:min(len(rest), c.MaxRequest(op))], directionOf(op), true)
		if err != nil {
			return last, c.explain(err)
		}
		var (
			to   sendq.Completer
			mode sendq.Mode
		)
		if m.Buffer != nil {
			to, mode = m.Buffer, sendq.Copied
			if op == work.OpRead {
				m.Buffer.CopyTo = rest[:m.SGE.Len]
			}
		}
		ticket, err := c.queue.Stage(ctx, &work.Send{Op: op, Local: []work.SGE{m.SGE}, Remote: remote.Slice(offset, len(p))}, to, mode)
		if err != nil {
			return last, err
		}
		last, offset = ticket, offset+int(m.SGE.Len)
	}
	return last, nil
}
