package conformance

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A shared is two connections whose servers take receives from one queue, and complete on one CQ.
type shared struct {
	srq              *uverbs.SRQ
	clients, servers [2]*end
	posted, received int
}

const sharedSlot = 64

func newShared(t *testing.T, nodeA, nodeB *testbed.Node, depth int) *shared {
	t.Helper()
	a, b := newEnd(t, nodeA, uverbs.QPConfig{}), newEnd(t, nodeB, uverbs.QPConfig{})
	s := &shared{srq: must(b.pd.NewSRQ(uverbs.SRQConfig{Depth: depth}))(t)}
	for i := range s.clients {
		s.clients[i], s.servers[i] = connect(a.sibling(uverbs.QPConfig{}), b.sibling(uverbs.QPConfig{SRQ: s.srq, SendCQ: b.cq}), uverbs.ConnectConfig{})
	}
	return s
}

func (s *shared) post(count int) {
	server := s.servers[0]
	server.t.Helper()
	for ; count > 0; count, s.posted = count-1, s.posted+1 {
		must(s.srq.PostRecv(work.Recv{ID: uint64(s.posted), Local: server.local(s.posted*sharedSlot, (s.posted+1)*sharedSlot)}))(server.t)
	}
}

// consume sends count messages, over each connection in turn.
func (s *shared) consume(count int) {
	for ; count > 0; count, s.received = count-1, s.received+1 {
		client, server, id := s.clients[s.received%2], s.servers[s.received%2], uint64(s.received)
		client.do(work.Send{Inline: testbed.Pattern(sharedSlot, id)})
		server.expect(id, work.OpRecv)
		testbed.Check(server.t, server.buf[s.received*sharedSlot:][:sharedSlot], id)
	}
}

func TestSharedReceiveQueue(t *testing.T) {
	onEveryKernelInterface(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		const depth = 6
		s := newShared(t, nodeA, nodeB, depth)
		server := s.servers[0]
		expect.Error(t, failure(server.qp.PostRecv(work.Recv{})), uverbs.ErrInvalid, "SRQ")
		for range 3 {
			s.post(depth)
			expect.Error(t, failure(s.srq.PostRecv(work.Recv{})), uverbs.ErrQueueFull, "shared receive queue")
			events := server.Device.Events(server.ctx)
			expect.OK(t, s.srq.SetLimit(3))
			s.consume(2)
			equal(t, "the limit before its event", must(s.srq.Limit())(t), 3)
			s.consume(depth - 2)
			equal(t, "the event's SRQ", awaitEvent(t, events, uverbs.EventSRQLimit).SRQ, s.srq)
			equal(t, "the limit after its event", must(s.srq.Limit())(t), 0)
		}
	})
}

func TestSharedReceiveQueueResize(t *testing.T) {
	nodeA, nodeB := testbed.Pair(t)
	s := newShared(t, nodeA, nodeB, 4)
	if !nodeB.Device.Features().SRQResize {
		expect.Error(t, s.srq.Resize(40), uverbs.ErrUnsupported, "Features.SRQResize")
		return
	}
	s.post(4)
	s.consume(3)
	s.post(3)
	expect.OK(t, s.srq.Resize(40))
	s.post(36)
	expect.Error(t, s.srq.Resize(2), uverbs.ErrInvalid, "40 receives are pending")
	s.consume(38)
	expect.OK(t, s.srq.SetLimit(4))
	expect.Error(t, s.srq.Resize(3), uverbs.ErrInvalid, "limit of 4", "SetLimit")
	expect.OK(t, s.srq.SetLimit(0))
	expect.OK(t, s.srq.Resize(3))
	s.post(1)
	expect.Error(t, failure(s.srq.PostRecv(work.Recv{})), uverbs.ErrQueueFull)
	s.consume(3)
}

func TestSharedBuffersOutliveAQueuePair(t *testing.T) {
	nodeA, nodeB := testbed.Pair(t)
	s := newShared(t, nodeA, nodeB, 4)
	s.post(2)
	s.clients[0].do(work.Send{})
	expect.OK(t, s.servers[0].qp.Drain(s.servers[0].ctx))
	expect.OK(t, s.servers[0].qp.Close())
	s.servers[0].expect(0, work.OpRecv)
	s.received++
	s.consume(1)

	expect.OK(t, s.srq.Close())
	expect.Error(t, failure(s.servers[1].qp.PostSend(work.Send{})), uverbs.ErrClosed)
}

func TestSharedBuffersKeepTheirQueuePairsNumber(t *testing.T) {
	nodeA, nodeB := testbed.Pair(t)
	if machine, inProcess := nodeB.System.(*sim.Device); inProcess {
		machine.ReuseQPNumbers()
	}
	s := newShared(t, nodeA, nodeB, 4)
	s.post(2)
	for i, client := range s.clients {
		client.do(work.Send{})
		client.do(client.writeTo(s.servers[i])) // the receive has completed before this does
		expect.OK(t, s.servers[i].qp.Close())
	}
	successor := s.servers[0].sibling(uverbs.QPConfig{SendCQ: s.servers[0].cq})
	expect.OK(t, successor.qp.Close())
	for i, server := range s.servers {
		if successor.qp.Number() == server.qp.Number() {
			t.Fatalf("a new queue pair has the number %d of a completion that waits", server.qp.Number())
		}
		server.expect(uint64(i), work.OpRecv)
	}
}

func TestClosedCQGivesItsRoomBackToTheSRQ(t *testing.T) {
	const depth = 2
	a, b := newEnds(t, uverbs.QPConfig{})
	srq := must(b.pd.NewSRQ(uverbs.SRQConfig{Depth: depth}))(t)
	for range 2 {
		must(srq.PostRecv(make([]work.Recv, depth)...))(t)
		cq := must(b.Device.NewCQ(uverbs.CQConfig{}))(t)
		for range depth {
			client, server := connect(a.sibling(uverbs.QPConfig{}), b.sibling(uverbs.QPConfig{SRQ: srq, SendCQ: cq}), uverbs.ConnectConfig{})
			client.do(work.Send{})
			client.do(client.writeTo(server)) // the receive has completed before this does
		}
		expect.OK(t, cq.Close())
	}
}
