package session

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func FuzzHandshake(f *testing.F) {
	for _, seed := range []string{goldenHello, goldenGreeting, goldenRefusal} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		if h, err := parseHello(input, ProtocolQP); err == nil && !bytes.Equal(h.bytes()[8:], input[8:helloSize]) {
			t.Errorf("%x was read as %+v", input, h)
		}
		if body, err := readFrame(bytes.NewReader(input), frameGreeting); err == nil && !bytes.HasPrefix(input, appendFrame(nil, frameGreeting, body)) {
			t.Errorf("%x was read as %x", input, body)
		}
		if reason, ours := handshake.ParseRejection(input); ours && !bytes.Contains(input, []byte(reason)) {
			t.Errorf("%x was read as %q", input, reason)
		}
	})
}

// inProcess runs a test on in-process devices with a virtual clock, where a hang or a leak fails it at once.
func inProcess(t *testing.T, test func(t *testing.T, a, b *testbed.Node)) {
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		test(t, nodes[0], nodes[1])
	})
}

func wantPrintable(t *testing.T, err error) {
	if err != nil && strings.ContainsFunc(err.Error(), func(r rune) bool { return r != '\n' && !strconv.IsPrint(r) }) {
		t.Errorf("%q does not print", err)
	}
}

// A script is a stream that says its part whatever it is told.
type script struct {
	net.Conn
	part *bytes.Reader
}

func (s script) Read(p []byte) (int, error)     { return s.part.Read(p) }
func (script) Write(p []byte) (int, error)      { return len(p), nil }
func (script) RemoteAddr() net.Addr             { return &net.UnixAddr{} }
func (script) SetDeadline(time.Time) error      { return nil }
func (script) SetWriteDeadline(time.Time) error { return nil }

// The endpoint in the stream is that of a listening queue pair, with the bits of damage flipped.
func FuzzStream(f *testing.F) {
	f.Add([]byte(goldenHello), []byte{}, []byte(goldenGreeting+goldenAccept+goldenProven+"rest"))
	f.Add([]byte(goldenHello), []byte{20: 1}, []byte(goldenGreeting+goldenReject))
	f.Add([]byte(goldenHello[:11]+"\x00"+goldenHello[12:]), []byte{}, []byte(goldenGreeting+goldenAccept+"\x03\x00\x00\x00\x02\x1b\xff"))
	f.Fuzz(func(t *testing.T, greeting, damage, frames []byte) {
		inProcess(t, func(t *testing.T, a, b *testbed.Node) {
			domain, err := NewDomain(a.Device, DomainConfig{SharedBuffers: 2, MaxMessage: 64, Spin: -1})
			closeLater(t, domain, err)
			peer, err := Prepare(Config{Foreign: true, Device: b.Device, MaxMessage: 64})
			closeLater(t, peer, err)
			endpoint, err := peer.Endpoint().MarshalBinary()
			expect.OK(t, err)
			for i := range min(len(damage), len(endpoint)) {
				endpoint[i] ^= damage[i]
			}
			stream := script{part: bytes.NewReader(slices.Concat(greeting, endpoint, frames))}
			config := Config{Protocol: ProtocolQP, Domain: domain, Accept: func(_ context.Context, c *Conn) ([]byte, error) {
				return nil, peer.Connect(c.Endpoint(), uverbs.ConnectConfig{})
			}}
			c, err := Handshake(t.Context(), stream, config)
			if wantPrintable(t, err); err != nil {
				return
			}
			closeLater(t, c, nil)
			if answer := appendFrame(nil, frameAccept, c.PeerData()); !bytes.Contains(slices.Concat(greeting, endpoint, frames), append(answer, byte(frameProven))) {
				t.Errorf("it connected with the answer %q", c.PeerData())
			}
		})
	})
}

// A dialer sends its greeting in messages of any sizes.
func FuzzGreeting(f *testing.F) {
	f.Add([]byte(goldenGreeting), uint8(2))
	f.Add([]byte(goldenGreeting+"x"), uint8(63))
	f.Add([]byte(goldenReject), uint8(0))
	f.Add([]byte("\x01\x00\x01\x00\x01"), uint8(9))
	f.Fuzz(func(t *testing.T, input []byte, size uint8) {
		inProcess(t, func(t *testing.T, a, b *testbed.Node) {
			// A window that the dialer, which heeds none, cannot overrun.
			input = input[:min(len(input), 200)]
			listener, err := Listen(anyPort(b), Config{Protocol: ProtocolQP, Device: b.Device, RecvDepth: 200, MaxMessage: 64, Spin: -1})
			closeLater(t, listener, err)
			peer, err := Dial(t.Context(), listener.Addr().String(), Config{Foreign: true, Device: a.Device, UserData: []byte(goldenHello), MaxMessage: 64, Spin: -1})
			closeLater(t, peer, err)
			piece := int(size)%64 + 1
			for message := range slices.Chunk(input, piece) {
				_ = peer.Send(t.Context(), work.OpSend, message, 0) // the listener may have hung up
			}
			var want []byte
			if len(input) >= frameHeaderSize && input[0] == 1 {
				if end := frameHeaderSize + uint64(binary.BigEndian.Uint32(input[1:])); end == uint64(len(input)) || end < uint64(len(input)) && end%uint64(piece) == 0 {
					want = input[frameHeaderSize:end]
				}
			}
			c, err := listener.Accept(testbed.Context(t))
			if err == nil {
				closeLater(t, c, nil)
			}
			if (err == nil) != (want != nil) || err == nil && !bytes.Equal(c.PeerData(), want) {
				t.Errorf("%x in pieces of %d gave %v, want the user data %x", input, piece, err, want)
			}
		})
	})
}

// A reader is docs/wire.md's account of a side that has spent some credits, and takes no message until the peer is done.
type reader struct {
	window, spent  int
	metered, rides bool

	messages       []Result
	escaped, ended bool
	err            error
}

func (r *reader) credit(count uint32) {
	if !r.metered || count > uint32(r.spent) {
		r.err = ErrProtocol
	} else {
		r.spent -= int(count)
	}
}

func (r *reader) take(request work.Send) {
	write, escaped := request.Op == work.OpWriteImm, r.escaped
	r.escaped = false
	if write && !escaped && request.Imm>>20 == 0xf1a {
		switch request.Imm >> 16 & 0xf {
		case 1:
			r.credit(request.Imm & 0xffff)
		case 2:
			r.ended = true
		case 3:
			r.err = ErrPeerClosed
		case 4:
			r.escaped = true
		default:
			r.err = ErrProtocol
		}
		return
	}
	if request.Op == work.OpSendImm && r.rides {
		r.credit(request.Imm)
	}
	if r.ended || r.metered && len(r.messages) == r.window {
		r.err = ErrProtocol
		return
	}
	r.messages = append(r.messages, Result{Len: len(request.Inline), Imm: request.Imm, HasImm: request.Op != work.OpSend, IsWrite: write})
}

// requestsOf makes a request of every five bytes: a kind and an immediate.
func requestsOf(input []byte) (requests []work.Send) {
	for ; len(input) >= 5; input = input[5:] {
		request := work.Send{Op: work.OpWriteImm, Imm: binary.BigEndian.Uint32(input[1:])}
		switch kind := input[0]; kind % 4 {
		case 0:
			request = work.Send{Op: work.OpSend, Inline: make([]byte, kind/4)}
		case 1:
			request.Op, request.Inline = work.OpSendImm, make([]byte, kind/4)
		case 2:
			request.Imm = 0xf1a<<20 | request.Imm&0xfffff
		}
		requests = append(requests, request)
	}
	return requests
}

// Whatever messages and immediates a peer sends, a connection delivers what the protocol says, and ends if it says so.
func FuzzTraffic(f *testing.F) {
	const credit, end, bye, escape, message = "\x02\x00\x01\x00\x01", "\x02\x00\x02\x00\x00", "\x02\x00\x03\x00\x02", "\x02\x00\x04\x00\x00", "\x11\x00\x00\x00\x01"
	for mode := range uint8(5) {
		f.Add(mode, []byte(message+credit+escape+end+end+bye))
		f.Add(mode, []byte(strings.Repeat(message, 5)))
		f.Add(mode, []byte(end+message))
	}
	f.Fuzz(func(t *testing.T, mode uint8, input []byte) {
		inProcess(t, func(t *testing.T, a, b *testbed.Node) {
			const window, spent = 4, 2
			config, model := Config{Device: a.Device, RecvDepth: window, MaxMessage: 64, Spin: -1}, reader{window: window, spent: spent, metered: true}
			peerHello := hello{window: 8, maxMessage: 64}
			switch mode % 5 {
			case 1:
				config.Protocol, model.rides = ProtocolStream, true
			case 2:
				domain, err := NewDomain(a.Device, DomainConfig{SharedBuffers: 2, MaxMessage: 64, Spin: -1})
				closeLater(t, domain, err)
				config.Domain = domain
			case 3:
				peerHello.window, model.metered = 0, false
			case 4:
				config.DirectRecv, model.metered = true, false
			}
			c, err := Prepare(config)
			closeLater(t, c, err)
			peer, err := Prepare(Config{Foreign: true, Device: b.Device, MaxMessage: 64, Spin: -1})
			closeLater(t, peer, err)
			c.meet(peerHello)
			expect.OK(t, errors.Join(c.Connect(peer.Endpoint(), uverbs.ConnectConfig{}), peer.Connect(c.Endpoint(), uverbs.ConnectConfig{})))
			for range spent {
				say(t, c, "")
			}
			checkTraffic(t, c, peer, &model, requestsOf(input))
		})
	})
}

func checkTraffic(t *testing.T, c, peer *Conn, model *reader, requests []work.Send) {
	ctx, cancel := context.WithCancel(t.Context())
	results := make(chan Result, len(requests)+1)
	receiveAll := func() {
		for result := (Result{}); result.Err == nil; results <- result {
			result = c.Recv(ctx, make([]byte, 64))
		}
	}
	if !model.metered { // then the peer may wait for room
		go receiveAll()
	}
	for _, request := range requests {
		// With DirectRecv, nothing is posted after the end.
		if model.err != nil || model.ended && c.config.DirectRecv {
			break
		}
		model.take(request)
		_ = peer.Do(t.Context(), request) // the connection may end before it acknowledges
		c.set.Poll()
		synctest.Wait()
	}
	if got := c.Err(); !errors.Is(got, model.err) {
		t.Errorf("the connection has the error %v, want %v", got, model.err)
	}
	if model.metered {
		go receiveAll()
	}
	synctest.Wait()
	cancel()
	for i, want := range model.messages {
		if got := <-results; got != want {
			t.Fatalf("message %d is %+v, want %+v", i, got, want)
		}
	}
	if last := <-results; last.Err == nil || errors.Is(last.Err, io.EOF) != model.ended {
		t.Errorf("after the messages comes %+v, and whether the peer has ended them is %v", last, model.ended)
	}
}
