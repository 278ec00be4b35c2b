package soak

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A server has one port for each service.
const (
	qpService = iota
	streamService
	messageService
	groupService
	transferService
	services
)

const (
	steadyPort   = 10000
	streamBuffer = 64 << 10
)

// A server answers every workload. It judges nothing: its errors end the session, which the client then sees.
type server struct {
	node      host
	listeners []io.Closer
	running   sync.WaitGroup
	sessions  atomic.Int32
	regions   sync.Map // of a connection's PD to its *uverbs.MR, between the accept hook and Accept
}

func messageConfig(node host) socket.Config {
	return socket.Config{Device: node.Device, Buffers: 8, BufferSize: maxMessage}
}

func startServer(t *testing.T, node host, port int) *server {
	s, ctx := &server{node: node}, t.Context()
	operations, err := qp.Listen(node.at(port+qpService), qp.Config{Device: node.Device, MaxMessage: maxMessage, Accept: s.offerRegion})
	expect.OK(t, err)
	streams, err := (&socket.ListenConfig{Device: node.Device, BufferSize: streamBuffer}).Listen(ctx, "rdma", node.at(port+streamService))
	expect.OK(t, err)
	messages, err := socket.ListenMessages("rdma", node.at(port+messageService), messageConfig(node))
	expect.OK(t, err)
	// The connections of this listener share a Domain, which lasts for the whole run.
	domain, err := qp.NewDomain(node.Device, qp.DomainConfig{MaxMessage: 256})
	expect.OK(t, err)
	invitations, err := qp.Listen(node.at(port+groupService), qp.Config{Domain: domain})
	expect.OK(t, err)
	s.listeners = []io.Closer{operations, streams, messages, invitations, domain, s.serveTransfers(t, port+transferService)}

	serve(s, func() (*qp.Conn, error) { return operations.Accept(ctx) }, func(c *qp.Conn) { s.answerOperations(ctx, c) })
	serve(s, streams.Accept, func(c net.Conn) { _, _ = io.Copy(c, c) })
	serve(s, func() (*qp.Conn, error) { return invitations.Accept(ctx) }, func(c *qp.Conn) { s.playMembers(ctx, c) })
	s.running.Go(func() { answerMessages(ctx, messages) })
	return s
}

func serve[Conn io.Closer](s *server, accept func() (Conn, error), answer func(Conn)) {
	s.running.Go(func() {
		for conn, err := accept(); err == nil; conn, err = accept() {
			s.sessions.Add(1)
			s.running.Go(func() {
				defer s.sessions.Add(-1)
				defer conn.Close()
				answer(conn)
			})
		}
	})
}

func (s *server) awaitIdle() {
	for s.sessions.Load() > 0 {
		time.Sleep(10 * time.Millisecond)
	}
	s.regions.Clear() // of handshakes that failed after the hook
}

func (s *server) stop() {
	for _, listener := range s.listeners {
		listener.Close()
	}
	s.running.Wait()
}

func (s *server) offerRegion(_ context.Context, request *qp.Request) ([]byte, error) {
	region, err := request.PD.Alloc(maxTransfer+wordSize, uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RemoteAtomic)
	if err != nil {
		return nil, err
	}
	s.regions.Store(request.PD, region)
	return region.Remote().MarshalBinary()
}

func (s *server) answerOperations(ctx context.Context, conn *qp.Conn) {
	region, found := s.regions.LoadAndDelete(conn.PD())
	if !found {
		return
	}
	memory, buffer := region.(*uverbs.MR).Bytes(), make([]byte, maxMessage)
	for {
		message, err := conn.Recv(ctx, buffer)
		answer := buffer[:message.Len]
		if message.IsWrite {
			answer = checksum(memory[:min(message.Imm, maxTransfer)])
		}
		if err != nil || conn.Send(ctx, answer) != nil {
			return
		}
	}
}

func answerMessages(ctx context.Context, receiver *socket.Receiver) {
	for message, err := receiver.Next(ctx); err == nil; message, err = receiver.Next(ctx) {
		if message.Kind == socket.Received && message.From.Reply(ctx, checksum(message.Data)) != nil {
			message.From.Close()
		}
		message.Release()
	}
}

// playMembers plays every rank but the root.
func (s *server) playMembers(ctx context.Context, control *qp.Conn) {
	var members map[int]string
	if json.Unmarshal(control.PeerData(), &members) != nil {
		return
	}
	relay := func(g *group.Group, cast *group.Multicast) error {
		for buffer := make([]byte, maxTransfer); ; {
			message, err := cast.Recv(ctx, buffer)
			if err == nil {
				err = control.Send(ctx, checksum(message))
			}
			if err == nil {
				err = g.Barrier(ctx)
			}
			if err != nil {
				return err
			}
		}
	}
	var playing sync.WaitGroup
	for rank := 1; rank < len(members); rank++ {
		playing.Go(func() {
			defer control.Close() // so that the others do not wait for this one
			_ = asMember(ctx, control, group.Config{Rank: rank, Members: members, Device: s.node.Device}, relay)
		})
	}
	playing.Wait()
}
