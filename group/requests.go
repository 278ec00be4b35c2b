package group

import (
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// MaxInline is the most bytes of an inline Write.
const MaxInline = 88

// A Send sends Len bytes from Offset in Region, and the number Imm, into the peer's next receive.
// It stays pending until the peer has posted a receive. A Send without a Region is empty.
type Send struct {
	_ struct{}

	Type        MessageType
	ID          uint64 // for the handler; at most MaxID
	Region      *uverbs.MR
	Offset, Len int
	Imm         uint32
}

// A Recv is room for one of the peer's sends: Len bytes from Offset in Region. A Recv without
// a Region takes only an empty send. A send that does not fit ends the link.
type Recv struct {
	_ struct{}

	Type        MessageType
	ID          uint64 // for the handler; at most MaxID
	Region      *uverbs.MR
	Offset, Len int
}

// A Write copies Len bytes from Offset in Region to RemoteOffset in a region of the peer's. The peer gets no completion.
type Write struct {
	_ struct{}

	Type         MessageType
	ID           uint64 // for the handler; at most MaxID
	Region       *uverbs.MR
	Offset, Len  int
	Remote       work.Remote
	RemoteOffset int
	// Unsignaled means that a write which succeeds neither reaches its handler nor counts for Task.Wait.
	// Its memory is free once a later send or write of the link has completed.
	Unsignaled bool
	// Inline copies the bytes, at most MaxInline, during the post. Their memory is free at once.
	Inline bool
}

type operation uint8

const (
	opSend operation = iota
	opRecv
	opWrite
)

// A request is a Send, Recv or Write that has been checked.
type request struct {
	tag        tag
	op         operation
	unsignaled bool
	isInline   bool
	imm        uint32
	local      work.SGE
	remote     work.Remote
	inline     [session.MaxInline]byte
}

// newRequest checks the fields that all kinds of request have. mu is held, here and below.
func (g *Group) newRequest(op operation, t MessageType, id uint64, region *uverbs.MR, offset, length int) (r request, err error) {
	r.tag, err = g.tagOf(t, id)
	if err != nil {
		return r, err
	}
	r.op = op
	r.local, err = g.locate(region, offset, length, op == opRecv)
	if err == nil && length > maxRequest {
		err = fault.Exceeded("Len", length, maxRequest, "%d bytes are more than the %d of one request; split it", length, maxRequest)
	}
	return r, err
}

const maxRequest = provider.MaxMessage / 2

func (s *Send) check(g *Group) (request, error) {
	r, err := g.newRequest(opSend, s.Type, s.ID, s.Region, s.Offset, s.Len)
	r.imm = s.Imm
	return r, err
}

func (r *Recv) check(g *Group) (request, error) {
	return g.newRequest(opRecv, r.Type, r.ID, r.Region, r.Offset, r.Len)
}

func (w *Write) check(g *Group) (request, error) {
	r, err := g.newRequest(opWrite, w.Type, w.ID, w.Region, w.Offset, w.Len)
	switch start := uint64(w.RemoteOffset); {
	case err != nil:
		return r, err
	case w.RemoteOffset < 0 || start > w.Remote.Len || uint64(w.Len) > w.Remote.Len-start:
		return r, fault.Invalid("%d bytes at offset %d are outside the remote region of %d", w.Len, w.RemoteOffset, w.Remote.Len)
	case w.Inline && w.Len > MaxInline:
		return r, fault.Exceeded("Len", w.Len, MaxInline, "%d bytes are more than the %d that go inline; leave Inline off", w.Len, MaxInline)
	case w.Inline && w.Len > 0 && len(w.Region.Bytes()) == 0:
		return r, fault.Invalid("the CPU cannot read device memory or a dma-buf; leave Inline off")
	case w.Inline && w.Len > 0:
		r.isInline = true
		copy(r.inline[:], w.Region.Bytes()[w.Offset:][:w.Len])
	}
	r.remote, r.unsignaled = w.Remote.Slice(w.RemoteOffset, w.RemoteOffset+w.Len), w.Unsignaled
	return r, nil
}

// submit hands the request to the engine, without waiting.
func (r *request) submit(conn *session.Conn, to *queueCompleter) error {
	if r.op == opRecv {
		return conn.SubmitRecv(to, r.local)
	}
	send := work.Send{Op: work.OpSendImm, Imm: r.imm}
	if r.op == opWrite {
		send = work.Send{Op: work.OpWrite, Remote: r.remote}
	}
	if r.isInline {
		send.Inline = r.inline[:r.local.Len]
	} else if r.local.Len > 0 {
		send.Local = []work.SGE{r.local}
	}
	return conn.Queue().Submit(&send, to, 0, 0)
}
