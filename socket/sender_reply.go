package socket

import (
	"context"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/session"
)

// Recv waits for the next message that the peer sent with [Peer.Reply], and copies it
// to p. If p is too short, it returns the length with io.ErrShortBuffer, and keeps the message.
func (s *Sender) Recv(ctx context.Context, p []byte) (int, error) {
	reply, err := s.nextReply(ctx, len(p))
	if err != nil {
		return len(reply.Data), s.meter.failed(err)
	}
	n := copy(p, reply.Data)
	s.meter.received.copied(int64(n))
	if s.rdma != nil {
		s.rdma.conn.Release(&reply)
	} else {
		s.tcp.spare <- reply.Data
	}
	return n, nil
}

func (s *Sender) nextReply(ctx context.Context, room int) (reply session.Message, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.replies.Len() == 0 {
		if s.ended {
			return reply, s.opError("recv", s.err)
		}
		if err := s.replied.Wait(ctx, s.set, &s.mu); err != nil {
			return reply, err
		}
	}
	reply = *s.replies.At(0)
	if len(reply.Data) > room {
		return reply, s.opError("recv", fmt.Errorf("%w: the reply has %d bytes, and the buffer %d", io.ErrShortBuffer, len(reply.Data), room))
	}
	return s.replies.Pop(), nil
}

// addReply is called by a transport for each reply that arrives.
func (s *Sender) addReply(reply session.Message) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.replies.Push(reply)
	s.replied.Broadcast()
}
