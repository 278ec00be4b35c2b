//go:build kernel

package bench

import (
	"context"
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

func newStream(t testing.TB, node *testbed.Node) (client, server net.Conn) {
	listener, err := (&socket.ListenConfig{Device: node.Device}).Listen(t.Context(), "rdma", anyPort(node))
	expect.OK(t, err)
	t.Cleanup(func() { listener.Close() })
	return connect(t, &socket.Dialer{Device: node.Device}, "rdma", listener)
}

// pass writes source and then reads it, so it must fit the stream's window.
func pass(from io.Writer, source []byte, to io.Reader, target []byte) error {
	if _, err := from.Write(source); err != nil {
		return err
	}
	_, err := io.ReadFull(to, target)
	return err
}

// newRoundTripSide serves both ends in one goroutine, as rsocket_bench.c does in one thread.
func newRoundTripSide(t testing.TB, node *testbed.Node, p *plan) side {
	client, server := newStream(t, node)
	var (
		clientOut, serverOut io.Writer = client, server
		clientIn, serverIn   io.Reader = client, server
	)
	sent, received, echoed := plainSlots(p), plainSlots(p), make([]byte, p.first().size)
	return &callSide{count: p.slots, check: expectCopies(sent, received), run: func() error {
		for i := range sent {
			if err := pass(clientOut, sent[i], serverIn, echoed); err != nil {
				return err
			}
			if err := pass(serverOut, echoed, clientIn, received[i]); err != nil {
				return err
			}
		}
		return nil
	}}
}

// newOneWaySide has a goroutine for each end, since a Write blocks while the window is full.
func newOneWaySide(t testing.TB, node *testbed.Node, p *plan) side {
	client, server := newStream(t, node)
	sent, received, in := plainSlots(p), plainSlots(p), io.Reader(server)
	write := func() (err error) {
		for i := 0; i < len(sent) && err == nil; i++ {
			_, err = client.Write(sent[i])
		}
		return err
	}
	read := func() (err error) {
		for i := 0; i < len(received) && err == nil; i++ {
			_, err = io.ReadFull(in, received[i])
		}
		return err
	}
	return &callSide{run: together(t, read, write), count: p.slots, check: expectCopies(sent, received)}
}

// A messageSide sends a batch of messages, receives them, and collects their keys.
// The receiver reads each message's length and first byte where it lies.
type messageSide struct {
	ctx      context.Context
	sender   *socket.Sender
	receiver *socket.Receiver
	pooled   bool
	messages [][]byte
	results  []socket.Result // of a batch
	tally    int
}

func newMessageSide(t testing.TB, node *testbed.Node, p *plan, pooled bool) side {
	memory, config := make([]byte, p.memorySize()), socket.Config{Device: node.Device}
	m := &messageSide{ctx: t.Context(), pooled: pooled, messages: slots(p, memory), results: make([]socket.Result, p.batch())}
	testbed.Fill(memory, 1)
	var err error
	m.receiver, err = socket.ListenMessages("rdma", anyPort(node), config)
	expect.OK(t, err)
	t.Cleanup(func() { m.receiver.Close() })
	m.sender, err = socket.DialSender(m.ctx, "rdma", m.receiver.Addr().String(), config)
	expect.OK(t, err)
	t.Cleanup(func() { m.sender.Close() })
	if !pooled {
		expect.OK(t, m.sender.Register(memory))
	}
	_, err = m.receiver.Next(m.ctx) // that the sender has connected
	expect.OK(t, err)
	return m
}

func (m *messageSide) send(i int) error {
	if !m.pooled {
		return m.sender.Send(uint64(i), m.messages[i])
	}
	buffer, err := m.sender.Buffer(m.ctx)
	if err != nil {
		return err
	}
	buffer.Data = append(buffer.Data, m.messages[i]...)
	return m.sender.SendBuffer(buffer)
}

func (m *messageSide) lap() error {
	batch := len(m.results)
	for first := 0; first < len(m.messages); first += batch {
		for i := range batch {
			if err := m.send(first + i); err != nil {
				return err
			}
		}
		for range batch {
			message, err := m.receiver.Next(m.ctx)
			if err != nil {
				return err
			}
			if message.Kind != socket.Received {
				return fmt.Errorf("in place of a message came %v: %w", message.Kind, message.Err)
			}
			m.tally += len(message.Data) + int(message.Data[0])
			message.Release()
		}
		for left := batch; left > 0 && !m.pooled; {
			n, err := m.sender.Completed(m.ctx, m.results[:left])
			if err != nil {
				return err
			}
			left -= n
		}
	}
	return nil
}

func (m *messageSide) requests() int { return len(m.messages) }

func (m *messageSide) finish(t testing.TB, laps int) {
	want := 0
	for _, message := range m.messages {
		want += laps * (len(message) + int(message[0]))
	}
	if m.tally != want {
		t.Errorf("the messages that arrived add up to %d, and those that were sent to %d", m.tally, want)
	}
	expect.OK(t, m.sender.Flush(m.ctx))
}
