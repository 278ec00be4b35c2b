package socket_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A messageRig is a Receiver on one node, for Senders on another.
type messageRig struct {
	*socket.Receiver
	t       *testing.T
	ctx     context.Context
	network string
	client  *testbed.Node
}

func newMessageRig(t *testing.T, network string, config socket.Config) *messageRig {
	t.Helper()
	client, server := testbed.Pair(t)
	config.Device = server.Device
	receiver, err := socket.ListenMessages(network, anyPort(server), config)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, receiver.Close()) })
	return &messageRig{Receiver: receiver, t: t, ctx: testbed.Context(t), network: network, client: client}
}

func (r *messageRig) dial(config socket.Config) *socket.Sender {
	r.t.Helper()
	config.Device = r.client.Device
	sender, err := socket.DialSender(r.ctx, r.network, r.Addr().String(), config)
	expect.OK(r.t, err)
	r.t.Cleanup(func() { sender.Close() })
	return sender
}

func (r *messageRig) connect(config socket.Config) (*socket.Sender, *socket.Peer) {
	r.t.Helper()
	return r.dial(config), r.expect(socket.Connected).From
}

func (r *messageRig) expect(kind socket.Kind) socket.Message {
	r.t.Helper()
	m, err := r.Next(r.ctx)
	if err != nil || m.Kind != kind {
		r.t.Fatalf("got %v (%v) and %v, want %v", m.Kind, m.Err, err, kind)
	}
	return m
}

func (r *messageRig) expectData(want []byte) {
	r.t.Helper()
	m := r.expect(socket.Received)
	defer m.Release()
	if !bytes.Equal(m.Data, want) {
		r.t.Fatalf("got %d bytes %.20x, want %d bytes %.20x", len(m.Data), m.Data, len(want), want)
	}
}

func sendCopy(ctx context.Context, s *socket.Sender, data []byte) error {
	b, err := s.Buffer(ctx)
	if err != nil {
		return err
	}
	b.Data = append(b.Data, data...)
	return s.SendBuffer(b)
}

func TestMessagesOfEverySize(t *testing.T) {
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		longest := bytes.Repeat([]byte("x"), socket.MaxUserData)
		r := newMessageRig(t, network, socket.Config{UserData: longest})
		s, peer := r.connect(socket.Config{UserData: longest, MaxParts: 30})
		if !bytes.Equal(s.PeerData(), longest) || !bytes.Equal(peer.UserData(), longest) || peer.Addr().String() != s.LocalAddr().String() {
			t.Errorf("the sender at %v got %q, and the receiver %q from %v", s.LocalAddr(), s.PeerData(), peer.UserData(), peer.Addr())
		}
		memory := testbed.Pattern(64<<10, 1)
		expect.OK(t, s.Register(memory))
		for _, size := range []int{0, 1, 88, 89, 4097, len(memory)} {
			expect.OK(t, sendCopy(r.ctx, s, memory[:size]))
			r.expectData(memory[:size])

			var parts [][]byte
			for i := 29; i >= 0; i-- {
				parts = append(parts, memory[size*i/30:size*(i+1)/30])
			}
			expect.OK(t, s.Send(1<<63+uint64(size), parts...))
			r.expectData(bytes.Join(parts, nil))
			var results [2]socket.Result
			if n, err := s.Completed(r.ctx, results[:]); n != 1 || err != nil || results[0].Key != 1<<63+uint64(size) || results[0].Err != nil {
				t.Fatalf("Completed gave %v and %v", results[:n], err)
			}
		}
		expect.OK(t, s.Close())
		if left := r.expect(socket.Left); left.From != peer || left.Err != nil {
			t.Errorf("%v left with %v", left.From.Addr(), left.Err)
		}
	})
}

func TestManySendersShareFewBuffers(t *testing.T) {
	skipInShortGuest(t)
	const senders, each = 5, 40
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newMessageRig(t, network, socket.Config{Buffers: 4, BufferSize: 256})
		message := func(sender byte, i int) []byte { return testbed.Pattern(100+i, uint64(sender)<<32+uint64(i)) }
		for id := range byte(senders) {
			s := r.dial(socket.Config{Buffers: 3, BufferSize: 256, UserData: []byte{id}, Linger: patient})
			defer inBackground(t, func() (err error) {
				for i := 0; i < each && err == nil; i++ {
					err = sendCopy(r.ctx, s, message(id, i))
				}
				return errors.Join(err, s.Close())
			})()
		}
		// The messages of sender 0 are all kept, as by a consumer that has stalled.
		var kept []socket.Message
		counts := map[*socket.Peer]int{}
		for left := 0; left < senders; {
			m, err := r.Next(r.ctx)
			expect.OK(t, errors.Join(err, m.Err))
			count, known := counts[m.From]
			switch id := m.From.UserData()[0]; {
			case m.Kind == socket.Connected && !known:
				counts[m.From] = 0
			case m.Kind == socket.Left && count == each:
				left++
			case m.Kind != socket.Received || !known || !bytes.Equal(m.Data, message(id, count)):
				t.Fatalf("sender %d: got %v with %d bytes after %d messages", id, m.Kind, len(m.Data), count)
			case id == 0:
				counts[m.From], kept = count+1, append(kept, m)
			default:
				counts[m.From]++
				m.Release()
				m.Release()
			}
		}
		expect.OK(t, r.Close())
		for i, m := range kept {
			if !bytes.Equal(m.Data, message(0, i)) {
				t.Errorf("kept message %d was overwritten", i)
			}
			m.Release()
		}
		_, err := r.Next(r.ctx)
		wantOpError(t, err, net.ErrClosed, "recv")
	})
}

func TestNoRoomIsNoFailure(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newMessageRig(t, network, socket.Config{})
		s, _ := r.connect(socket.Config{Buffers: 1, SendDepth: 2})
		b, err := s.TryBuffer()
		expect.OK(t, errors.Join(err, s.Send(1), s.Send(2)))
		if _, err := s.TryBuffer(); !errors.Is(err, socket.ErrNoRoom) {
			t.Errorf("TryBuffer gave %v", err)
		}
		if err := s.Send(3); !errors.Is(err, socket.ErrNoRoom) || !errors.Is(err, uverbs.ErrQueueFull) {
			t.Errorf("Send gave %v", err)
		}
		brief, cancel := context.WithTimeout(r.ctx, time.Millisecond)
		defer cancel()
		if _, err := s.Buffer(brief); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Buffer gave %v", err)
		}
		b.Data = []byte("replaced")
		expect.OK(t, errors.Join(s.SendBuffer(b), s.Flush(r.ctx)))
		if n, err := s.Completed(brief, make([]socket.Result, 3)); n != 2 || err != nil {
			t.Errorf("Completed, without waiting, gave %d keys and %v", n, err)
		}
		b, err = s.TryBuffer()
		expect.OK(t, errors.Join(err, s.Send(3)))
		b.Release()
		for _, want := range []string{"", "", "replaced", ""} {
			r.expectData([]byte(want))
		}
	})
}

func TestEveryKeyComesBackOnce(t *testing.T) {
	const depth = 400
	for _, ending := range []string{"sender closes", "peer is dropped", "receiver closes"} {
		t.Run(ending, func(t *testing.T) {
			if ending != "peer is dropped" {
				skipOnShortMLX5(t)
			}
			eachOf(t, "rdma tcp", func(t *testing.T, network string) {
				// Over TCP the messages must outweigh the kernel's buffers.
				memory := make([]byte, map[string]int{"rdma": 100, "tcp": 1 << 20}[network])
				r := newMessageRig(t, network, socket.Config{Buffers: 2, BufferSize: len(memory)})
				s, peer := r.connect(socket.Config{SendDepth: depth, Buffers: 1, Linger: -1})
				expect.OK(t, errors.Join(s.Register(memory), s.Send(0, memory), s.Flush(r.ctx)))
				for key := uint64(1); key < depth; key++ {
					expect.OK(t, s.Send(key, memory))
				}
				switch ending {
				case "sender closes":
					wantOpError(t, s.Close(), net.ErrClosed, "Linger")
				case "peer is dropped":
					expect.OK(t, peer.Close())
				default:
					expect.OK(t, r.Close())
				}
				var all []socket.Result
				var results [7]socket.Result
				n, err := s.Completed(r.ctx, results[:])
				for ; err == nil; n, err = s.Completed(r.ctx, results[:]) {
					all = append(all, results[:n]...)
				}
				for i, result := range all {
					if result.Key != uint64(i) || i > 0 && result.Err == nil && all[i-1].Err != nil {
						t.Fatalf("result %d is %+v", i, result)
					}
				}
				if len(all) != depth || all[0].Err != nil || all[depth-1].Err == nil || r.ctx.Err() != nil {
					t.Fatalf("%d of %d keys came back, from %+v to %+v, and then %v", len(all), depth, all[0], all[len(all)-1], err)
				}
				_, bufferErr := s.Buffer(r.ctx)
				for _, err := range []error{s.Send(depth, memory), bufferErr, s.Flush(r.ctx), s.Close()} {
					if err == nil || errors.Is(err, socket.ErrNoRoom) {
						t.Errorf("after the end, a call gave %v", err)
					}
				}
			})
		})
	}
}

func TestCloseBlamesAPeerThatGoesWhileItLingers(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		memory := make([]byte, map[string]int{"rdma": 100, "tcp": 1 << 20}[network])
		r := newMessageRig(t, network, socket.Config{Buffers: 2, BufferSize: len(memory)})
		s, _ := r.connect(socket.Config{Buffers: 1, Linger: patient})
		expect.OK(t, s.Register(memory))
		for key := range uint64(100) {
			expect.OK(t, s.Send(key, memory))
		}
		_, err := s.TryBuffer()
		expect.OK(t, err)
		wait := inBackground(t, func() error {
			_, _ = s.Buffer(r.ctx) // Close ends the wait
			return r.Close()
		})
		err = s.Close()
		if wait(); err == nil || errors.Is(err, net.ErrClosed) {
			t.Errorf("Close gave %v, want the failure of the connection", err)
		}
	})
}

func TestReplies(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newMessageRig(t, network, socket.Config{})
		s, peer := r.connect(socket.Config{MaxReply: 1000})
		wantOpError(t, peer.Reply(r.ctx, make([]byte, 1001)), uverbs.ErrInvalid, "MaxReply")
		wait := inBackground(t, func() (err error) {
			for size := 50; size <= 1000 && err == nil; size += 50 {
				err = peer.Reply(r.ctx, testbed.Pattern(size, uint64(size)))
			}
			return errors.Join(err, peer.Close())
		})
		got := make([]byte, 1000)
		for size := 50; size <= 1000; size += 50 {
			n, err := s.Recv(r.ctx, got[:size-1])
			wantOpError(t, err, io.ErrShortBuffer, "reply")
			if n, err = s.Recv(r.ctx, got[:n]); n != size || err != nil {
				t.Fatalf("got %d bytes and %v, want %d", n, err, size)
			}
			testbed.Check(t, got[:n], uint64(size))
		}
		wait()
		_, err := s.Recv(r.ctx, got)
		wantOpError(t, err, syscall.ECONNRESET, "closed")
		expect.OK(t, r.expect(socket.Left).Err)
		wantOpError(t, peer.Reply(r.ctx, nil), net.ErrClosed, "reply")
	})
}

func TestBadMessagesAreRefusedAndHarmNothing(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newMessageRig(t, network, socket.Config{BufferSize: 100})
		s, _ := r.connect(socket.Config{BufferSize: 200, MaxParts: 2, SendDepth: 1})
		memory := make([]byte, 300)
		expect.OK(t, s.Register(memory[10:200]))
		wantOpError(t, s.Send(1, memory[10:20], memory[190:201]), uverbs.ErrInvalid, "part 1")
		wantOpError(t, s.Send(1, memory[9:20]), uverbs.ErrInvalid, "Register")
		wantOpError(t, s.Send(1, memory[10:111]), uverbs.ErrInvalid, "peer's buffers of 100")
		wantOpError(t, s.Send(1, nil, nil, nil), uverbs.ErrInvalid, "MaxParts")
		wantOpError(t, s.Register(nil), uverbs.ErrInvalid, "empty")
		wantOpError(t, s.SendBuffer(nil), uverbs.ErrInvalid, "handed out")
		b, err := s.Buffer(r.ctx)
		expect.OK(t, err)
		b.Data = append(b.Data, memory...)
		wantOpError(t, s.SendBuffer(b), uverbs.ErrInvalid, "BufferSize is 200")
		b.Data = b.Data[:101]
		wantOpError(t, s.SendBuffer(b), uverbs.ErrInvalid, "peer's buffers of 100")
		b.Data = b.Data[:100]
		expect.OK(t, errors.Join(s.SendBuffer(b), s.Send(1, memory[100:200])))
		wantOpError(t, s.SendBuffer(b), uverbs.ErrInvalid, "handed out")
		r.expectData(memory[:100])
		r.expectData(memory[:100])

		for field, config := range map[string]socket.Config{
			"Buffers": {Buffers: -1}, "BufferSize": {BufferSize: 1}, "SendDepth": {SendDepth: 1 << 20}, "MaxReply": {MaxReply: -1},
			"2 GiB": {Buffers: 4096, BufferSize: 1 << 30}, "UserData": {UserData: memory},
		} {
			config.Device = r.client.Device
			_, err := socket.DialSender(r.ctx, network, r.Addr().String(), config)
			wantOpError(t, err, uverbs.ErrInvalid, field)
			_, err = socket.ListenMessages(network, anyPort(r.client), config)
			wantOpError(t, err, uverbs.ErrInvalid, field)
		}
		if network == "rdma" {
			_, err = socket.DialSender(r.ctx, network, r.Addr().String(), socket.Config{Device: r.client.Device, MaxParts: 1000})
			wantOpError(t, err, uverbs.ErrInvalid, "MaxParts")
		}
		_, err = socket.ListenMessages("auto", anyPort(r.client), socket.Config{})
		wantOpError(t, err, net.UnknownNetworkError("auto"), `"rdma" "tcp"`)
	})
}
