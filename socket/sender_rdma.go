package socket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// An rdmaSender is a Sender's transport, its connection's Handler and the Completer of its keys.
type rdmaSender struct {
	sender *Sender
	conn   *session.Conn
}

const (
	// spareSlots in the send queue are for the engine's own requests, so that a message never waits for one.
	spareSlots = 3
	// usualParts is how many SGEs Send keeps on its stack. No device takes more.
	usualParts = 32
)

func (s *Sender) dialRDMA(ctx context.Context, addr string) error {
	config := s.config.session(s.config.MaxReply, cm.MaxConnectData)
	config.LocalAddr, config.RecvDepth = s.config.LocalAddr, replyDepth
	config.SendDepth, config.MaxSendSGE = s.config.SendDepth+s.config.Buffers+spareSlots, s.config.MaxParts
	conn, err := session.Dial(ctx, addr, config)
	if err != nil {
		return explainDial(s.config.inOwnTerms(err))
	}
	s.rdma, s.set = &rdmaSender{sender: s, conn: conn}, conn.Set()
	s.local, s.remote = net.TCPAddrFromAddrPort(conn.LocalAddr()), net.TCPAddrFromAddrPort(conn.RemoteAddr())
	if s.peer, err = parsePrivateData(conn.PeerData()); err == nil {
		err = s.registerBuffers()
	}
	if err != nil {
		return errors.Join(err, conn.Close())
	}
	if s.peer.limit != noLimitSaid {
		conn.AgreeOnSizes()
	}
	s.meter.follow(conn)
	conn.Handle(s.rdma)
	return nil
}

// inOwnTerms rewrites an error about a limit of the queue pair, so that it names the fields of Config that the user can
// change.
func (c *Config) inOwnTerms(err error) error {
	exceeded, is := errors.AsType[*uverbs.LimitError](err)
	switch {
	case is && exceeded.Field == "MaxSendSGE":
		return fault.Exceeded("MaxParts", c.MaxParts, exceeded.Limit, "MaxParts is %d, but the device gathers at most %d parts", c.MaxParts, exceeded.Limit)
	case is && exceeded.Field == "SendDepth":
		most := max(int(exceeded.Limit)-spareSlots, 0)
		return fault.Exceeded("SendDepth", c.SendDepth, max(most-c.Buffers, 0),
			"SendDepth is %d and Buffers is %d, but with a MaxParts of %d the device holds only %d messages for both together; lower one of the three",
			c.SendDepth, c.Buffers, c.MaxParts, most)
	}
	return err
}

// explainDial gives the reason for a Receiver's rejection.
func explainDial(err error) error {
	// A Receiver rejects with its greeting and then its reason, which one of the first release leaves out.
	if rejected, is := errors.AsType[*cm.RejectError](err); is {
		if g, parseErr := parsePrivateData(rejected.Data); parseErr == nil && g.limit != noLimitSaid {
			if reason, ours := handshake.ParseRejection(rejected.Data[len(g.privateData(cm.MaxRejectData)):]); ours {
				return fault.Explain(err, "the receiver could not set up the connection: %q", reason)
			}
			return fault.Explain(err, "the receiver could not set up the connection, perhaps for want of locked memory; its Config.Logger says why")
		}
	}
	return err
}

func (s *Sender) registerBuffers() error {
	size := s.config.BufferSize
	region, err := s.rdma.conn.Domain().PD().Alloc(len(s.free)*size, uverbs.RelaxedOrdering)
	if err != nil {
		return fmt.Errorf("allocate %d buffers of %d bytes: %w", len(s.free), size, err)
	}
	for i, b := range s.free {
		start, end := i*size, (i+1)*size
		b.memory, b.sge = region.Bytes()[start:end:end], region.Slice(start, end)
	}
	return nil
}

// register registers memory. The region is closed later, together with the PD.
func (r *rdmaSender) register(memory []byte) error {
	_, err := r.conn.Domain().PD().Register(memory, 0)
	return err
}

func (r *rdmaSender) send(key uint64, parts [][]byte) error {
	elements := make([]work.SGE, 0, usualParts)
	for i, part := range parts {
		if len(part) == 0 {
			continue
		}
		element, registered := r.conn.Copies().Locate(part, bufpool.Source)
		if !registered {
			if err := r.conn.Err(); err != nil { // Close may have overtaken this call
				return likeTCP(err)
			}
			return errUnregistered(i)
		}
		elements = append(elements, element)
	}
	return likeTCP(r.conn.Queue().Submit(&work.Send{Op: work.OpSend, Local: elements}, r, key, 0))
}

func (r *rdmaSender) sendBuffer(b *Buffer, size int) error {
	element, request := [1]work.SGE{b.sge}, work.Send{Op: work.OpSend}
	element[0].Len = uint32(size)
	if size <= session.MaxInline {
		request.Inline = b.memory[:size]
	} else {
		request.Local = element[:]
	}
	return likeTCP(r.conn.Queue().Submit(&request, (*sentBuffer)(b), 0, 0))
}

// likeTCP makes the error of a connection that either side has closed match what TCP would give.
func likeTCP(err error) error {
	switch {
	case err == nil:
	case errors.Is(err, uverbs.ErrClosed):
		return aliased{err, net.ErrClosed}
	case errors.Is(err, cm.ErrDisconnected):
		return aliased{err, syscall.ECONNRESET}
	}
	return err
}

func (r *rdmaSender) Complete(key uint64, err error) {
	r.sender.keyDone(key, likeTCP(err))
}

func (r *rdmaSender) Message(conn *session.Conn, m session.Message) {
	if m.IsWrite {
		conn.Fail(errNotASend)
		return
	}
	r.sender.addReply(m)
}

func (r *rdmaSender) Ended(_ *session.Conn, err error) { r.sender.end(likeTCP(err)) }

// A sentBuffer is a Buffer in its role as the Completer of its own message.
type sentBuffer Buffer

func (b *sentBuffer) Complete(_ uint64, err error) {
	b.sender.bufferDone((*Buffer)(b), likeTCP(err))
}
