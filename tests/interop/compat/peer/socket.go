package main

import (
	"context"
	"io"
	"net"

	"github.com/pureverbs/pureverbs/socket"
)

func (p *pair) runSockets() {
	for _, s := range []struct {
		listen, dial, transport string
		buffer                  int
	}{
		{"rdma", "rdma", "rdma", 16 << 10},
		{"auto", "auto", "rdma", 0},
		{"auto", "tcp", "tcp", 0},
		{"tcp", "auto", "tcp", 0},
	} {
		scenario("stream from "+s.dial+" to "+s.listen, func(ctx context.Context) {
			conn := p.connectStream(ctx, s.listen, s.dial, s.buffer).(*socket.Conn)
			equal("the transport", conn.Transport(), s.transport)
			p.swapBytes(conn)
		})
	}
	for _, network := range []string{"rdma", "tcp"} {
		scenario("messages over "+network, func(ctx context.Context) {
			config := socket.Config{QP: patient, UserData: greeting(p.rank), Buffers: 8, BufferSize: maxMessage}
			if p.isServer() {
				p.receiveMessages(ctx, must(socket.ListenMessages(network, p.anyPort(), config)))
			} else {
				p.sendMessages(ctx, must(socket.DialSender(ctx, network, swap(p, ""), config)))
			}
			p.barrier()
		})
	}
}

func (p *pair) connectStream(ctx context.Context, listen, dial string, buffer int) net.Conn {
	if !p.isServer() {
		dialer := socket.Dialer{QP: patient, BufferSize: buffer, FallbackDelay: scenarioLimit / 2}
		return must(dialer.DialContext(ctx, dial, swap(p, "")))
	}
	listener := must((&socket.ListenConfig{QP: patient, BufferSize: buffer}).Listen(ctx, listen, p.anyPort()))
	defer listener.Close()
	swap(p, listener.Addr().String())
	return must(listener.Accept())
}

// swapBytes first asks and answers, where credits ride on the data, and then
// sends more than a default buffer each way, where they cannot.
func (p *pair) swapBytes(conn *socket.Conn) {
	const rounds, bulk = 20, 700_000
	for i := range rounds {
		size := 1 + 37*i
		must(conn.Write(pattern(size, p.rank, i)))
		got := make([]byte, size)
		must(io.ReadFull(conn, got))
		wantPattern(got, size, p.other, i)
	}
	together(func() {
		must(conn.Write(pattern(bulk, p.rank, rounds)))
		check(conn.CloseWrite())
	}, func() {
		wantPattern(must(io.ReadAll(conn)), bulk, p.other, rounds)
	})
	check(conn.Close())
}

const messageCount, replySize = 40, 200

func (p *pair) sendMessages(ctx context.Context, sender *socket.Sender) {
	wantGreeting(sender.PeerData(), p.other)
	reply := make([]byte, replySize)
	for i := range messageCount {
		buffer := must(sender.Buffer(ctx))
		buffer.Data = append(buffer.Data, pattern(sizeOf(i), p.rank, i)...)
		check(sender.SendBuffer(buffer))
		if i%10 == 0 {
			wantPattern(reply[:must(sender.Recv(ctx, reply))], replySize, p.other, i)
		}
	}
	// The last message goes in parts, and Close must still deliver it.
	last := pattern(maxMessage, p.rank, messageCount)
	check(sender.Register(last))
	check(sender.Send(1, last[:100], last[100:]))
	check(sender.Close())
}

func (p *pair) receiveMessages(ctx context.Context, receiver *socket.Receiver) {
	swap(p, receiver.Addr().String())
	next := func(kind socket.Kind) socket.Message {
		m := must(receiver.Next(ctx))
		check(m.Err)
		equal("the kind of message", m.Kind, kind)
		return m
	}
	wantGreeting(next(socket.Connected).From.UserData(), p.other)
	for i := range messageCount {
		m := next(socket.Received)
		wantPattern(m.Data, sizeOf(i), p.other, i)
		m.Release()
		if i%10 == 0 {
			check(m.From.Reply(ctx, pattern(replySize, p.rank, i)))
		}
	}
	wantPattern(next(socket.Received).Data, maxMessage, p.other, messageCount)
	next(socket.Left)
	check(receiver.Close())
}
