package socket_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A rawPeer is a bare queue pair, which sends whatever it is told to.
type rawPeer struct {
	t      *testing.T
	ctx    context.Context
	link   *cm.Conn
	qp     *uverbs.QP
	recvCQ *uverbs.CQ
	memory *uverbs.MR
}

const rawReceives, rawReceiveSize = 8, 1024

func dialRaw(t *testing.T, node *testbed.Node, addr string, privateData []byte) (*rawPeer, error) {
	t.Helper()
	p := &rawPeer{t: t, ctx: testbed.Context(t)}
	pd, err := node.Device.NewPD()
	expect.OK(t, err)
	sendCQ, err := node.Device.NewCQ(uverbs.CQConfig{Size: 128})
	expect.OK(t, err)
	p.recvCQ, err = node.Device.NewCQ(uverbs.CQConfig{Size: 128})
	expect.OK(t, err)
	p.memory, err = pd.Alloc(rawReceives*rawReceiveSize, uverbs.LocalWrite)
	expect.OK(t, err)
	p.qp, err = pd.NewQP(uverbs.QPConfig{SendCQ: sendCQ, RecvCQ: p.recvCQ})
	expect.OK(t, err)
	for i := range rawReceives {
		_, err = p.qp.PostRecv(work.Recv{ID: uint64(i), Local: []work.SGE{p.memory.Slice(i*rawReceiveSize, (i+1)*rawReceiveSize)}})
		expect.OK(t, err)
	}
	p.link, err = cm.Resolve(p.ctx, addr, cm.Config{Device: node.Device})
	expect.OK(t, err)
	t.Cleanup(func() { p.link.Close() })
	return p, p.link.Connect(p.ctx, p.qp, cm.Params{UserData: privateData})
}

func (p *rawPeer) post(requests ...work.Send) {
	p.t.Helper()
	_, err := p.qp.PostSend(requests...)
	expect.OK(p.t, err)
}

func (p *rawPeer) receive() (work.Completion, []byte) {
	p.t.Helper()
	var wc [1]work.Completion
	_, err := p.recvCQ.Wait(p.ctx, wc[:])
	expect.OK(p.t, errors.Join(err, wc[0].Err()))
	return wc[0], p.memory.Bytes()[wc[0].ID*rawReceiveSize:][:wc[0].Len]
}

func (p *rawPeer) awaitDisconnection() {
	p.t.Helper()
	select {
	case <-p.link.Done():
	case <-p.ctx.Done():
		p.t.Fatal("the hostile peer is still connected")
	}
}

// streamHello is that of a stream with a window of 16 chunks of 1,024 bytes.
const streamHello = "70767262 01 01 02 00 00000010 00000400"

func chunk(data string) work.Send { return work.Send{Op: work.OpSend, Inline: []byte(data)} }

// greetRaw does a stream's handshake by hand, and returns the listener's answer.
func greetRaw(t *testing.T, r *rig, hello string) (*rawPeer, []byte) {
	t.Helper()
	p, err := dialRaw(t, r.client, r.addr(), expect.Unhex(hello))
	expect.OK(t, err)
	p.post(chunk("\x01\x00\x00\x00\x00"))
	_, answer := p.receive()
	return p, answer
}

func TestStreamGoldenBytes(t *testing.T) {
	skipInShortGuest(t)
	r := newRig(t, "rdma", smallBuffer)
	p, answer := greetRaw(t, r, streamHello)
	if !bytes.HasPrefix(p.link.PeerData(), expect.Unhex(streamHello)) || !bytes.Equal(answer, expect.Unhex("02 00000000")) {
		t.Fatalf("the listener said %.16x and %x", p.link.PeerData(), answer)
	}
	server := r.accept(t)
	p.post(chunk("ab"), work.Send{Op: work.OpSendImm, Imm: 1, Inline: []byte("c")})
	got := make([]byte, 3)
	if _, err := io.ReadFull(server, got); err != nil || string(got) != "abc" {
		t.Fatalf("read %q and %v", got, err)
	}
	_, err := server.Write([]byte("reply"))
	expect.OK(t, errors.Join(err, server.CloseWrite()))
	if wc, data := p.receive(); string(data) != "reply" || !wc.HasImm || wc.Imm != 2 {
		t.Errorf("got %q in %+v, want the reply with two credits", data, wc)
	}
	if wc, _ := p.receive(); wc.Op != work.OpRecvWrite || wc.Imm != 0xf1a20000 {
		t.Errorf("got %+v, want the end", wc)
	}
	for range 8 {
		p.post(chunk("d"))
	}
	_, err = io.ReadFull(server, make([]byte, 8))
	expect.OK(t, err)
	if wc, _ := p.receive(); wc.Op != work.OpRecvWrite || wc.Imm != 0xf1a10008 {
		t.Errorf("got %+v, want half a window of credits", wc)
	}
	p.post(work.Send{Op: work.OpWriteImm, Imm: 0xf1a10001}, work.Send{Op: work.OpWriteImm, Imm: 0xf1a20000})
	checkRest(t, server, 0, 0)
}

func TestHostileStreamPeers(t *testing.T) {
	skipOnShortMLX5(t)
	r := newRig(t, "rdma", smallBuffer)
	client, bystander := r.connect(t)
	for hello, want := range map[string]string{
		"70767262 09 09 02 00 00000010 00000400": "versions 9 to 9",
		"70767262 01 01 01 00 00000010 00000400": "package qp",
		"70767262 01 01 02 00 ffffffff 00000400": "4294967295 buffers",
		"70767262 01 01 02 00 00000010 00000000": "of 0 bytes",
		"00":                                     "does not speak",
	} {
		if _, err := dialRaw(t, r.client, r.addr(), expect.Unhex(hello)); !errors.Is(err, uverbs.ErrRejected) || !strings.Contains(err.Error(), want) {
			t.Errorf("the hello %s gave %v, want a rejection that mentions %q", hello, err, want)
		}
	}
	if _, answer := greetRaw(t, r, "70767262 01 01 02 00 00000001 00000400"); answer[0] != 3 || !bytes.Contains(answer, []byte("window of 1")) {
		t.Errorf("a window of 1 got the answer %q", answer)
	}

	var flood []work.Send
	for range 17 {
		flood = append(flood, chunk("x"))
	}
	for want, requests := range map[string][]work.Send{
		"1000 credits":       {{Op: work.OpWriteImm, Imm: 0xf1a10000 + 1000}},
		"4294967295 credits": {{Op: work.OpSendImm, Imm: 1<<32 - 1, Inline: []byte("x")}},
		"is unknown":         {{Op: work.OpWriteImm, Imm: 0xf1af0000}},
		"without data":       {chunk("")},
		"had credit for":     flood,
		"":                   nil, // a chunk beyond the buffer, which devices report differently
	} {
		p, _ := greetRaw(t, r, streamHello)
		server := r.accept(t)
		if requests == nil {
			requests = []work.Send{{Op: work.OpSend, Local: []work.SGE{p.memory.Slice(0, 1025)}}}
		}
		if p.post(requests...); len(requests) > 1 {
			p.awaitDisconnection() // reading would give it credit
		}
		_, err := io.ReadAll(server)
		if wantOpError(t, err, syscall.ECONNRESET, want); want != "" {
			wantOpError(t, err, socket.ErrProtocol, want)
		}
		p.awaitDisconnection()
		checkCarries(t, client, bystander)
	}
}

func (r *messageRig) checkCarries(s *socket.Sender) {
	r.t.Helper()
	for i := range 5 { // more than there are buffers
		expect.OK(r.t, sendCopy(r.ctx, s, []byte{byte(i)}))
		r.expectData([]byte{byte(i)})
	}
}

func TestHostileRDMASenders(t *testing.T) {
	skipOnShortMLX5(t)
	r := newMessageRig(t, "rdma", socket.Config{Buffers: 2, BufferSize: 100, UserData: []byte("hi")})
	bystander, _ := r.connect(socket.Config{})
	for privateData, want := range map[string]string{
		"ff": "255 bytes of user data", streamHello: "wrong port", "00 70766d02 00000100": "version 2", "00 70766d01 ffffffff": "4294967295 bytes",
	} {
		p, err := dialRaw(t, r.client, r.Addr().String(), expect.Unhex(privateData))
		expect.OK(t, err)
		r.expect(socket.Connected)
		wantOpError(t, r.expect(socket.Left).Err, socket.ErrProtocol, want)
		p.awaitDisconnection()
	}
	for _, oversized := range []bool{true, true, false} { // as many as there are buffers to lose
		p, err := dialRaw(t, r.client, r.Addr().String(), nil)
		expect.OK(t, err)
		if want := expect.Unhex("02 6869 70766d01 00000064 00"); !bytes.HasPrefix(p.link.PeerData(), want) {
			t.Errorf("the receiver's private data is %.16x, want %x", p.link.PeerData(), want)
		}
		r.expect(socket.Connected)
		request := work.Send{Op: work.OpWriteImm}
		if oversized {
			request = work.Send{Op: work.OpSend, Local: []work.SGE{p.memory.Slice(0, 101)}}
		}
		p.post(chunk("fine"), request)
		r.expectData([]byte("fine"))
		if err := r.expect(socket.Left).Err; err == nil {
			t.Errorf("a peer that sent %+v left without an error", request)
		}
		p.awaitDisconnection()
		r.checkCarries(bystander)
	}
}

func TestHostileTCPSenders(t *testing.T) {
	skipInShortGuest(t)
	const preamble = "70766d01 00000100 00"
	r := newMessageRig(t, "tcp", socket.Config{Buffers: 2, BufferSize: 100})
	bystander, _ := r.connect(socket.Config{})
	send := func(data []byte) *net.TCPConn {
		conn, err := net.Dial("tcp", r.Addr().String())
		expect.OK(t, err)
		t.Cleanup(func() { conn.Close() })
		_, err = conn.Write(data)
		expect.OK(t, err)
		return conn.(*net.TCPConn)
	}
	for _, opening := range [][]byte{[]byte("GET / HTTP/1.1\r\n\r\n"), expect.Unhex("70766d02 00000100 00"), expect.Unhex("70766d01 00000100 38")} {
		if answer, _ := io.ReadAll(send(opening)); !bytes.Equal(answer, expect.Unhex("70766d01 00000064 00")) {
			t.Errorf("%q got %x before the close", opening, answer)
		}
	}
	send(expect.Unhex(preamble + "ffffffff"))
	r.expect(socket.Connected)
	wantOpError(t, r.expect(socket.Left).Err, socket.ErrProtocol, "4294967295 bytes")

	send(nil)
	var stalled *net.TCPConn
	for range 3 {
		stalled = send(expect.Unhex(preamble + "00000064 0102"))
		r.expect(socket.Connected)
	}
	r.checkCarries(bystander)
	expect.OK(t, stalled.CloseWrite())
	wantOpError(t, r.expect(socket.Left).Err, io.ErrUnexpectedEOF, "inside a message")
}

func TestSenderRefusesAStreamListener(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newRig(t, network, 0)
		want := uverbs.ErrRejected
		if network == "tcp" {
			want = socket.ErrProtocol
			defer inBackground(t, func() error {
				_, err := r.accept(t).Write([]byte("HTTP/1.1 400 Bad Request\r\n"))
				return err
			})()
		}
		_, err := socket.DialSender(testbed.Context(t), network, r.addr(), socket.Config{Device: r.client.Device})
		wantOpError(t, err, want, "check the address and port")
	})
}

func TestSenderDropsAPeerThatWrites(t *testing.T) {
	skipInShortGuest(t)
	client, server := testbed.Pair(t)
	ctx := testbed.Context(t)
	listener, err := session.Listen(anyPort(server), session.Config{Device: server.Device, Foreign: true, MaxMessage: 64})
	expect.OK(t, err)
	defer listener.Close()
	s, err := socket.DialSender(ctx, "rdma", listener.Addr().String(), socket.Config{Device: client.Device, Buffers: 1})
	expect.OK(t, err)
	defer s.Close()
	peer, err := listener.Accept(ctx)
	expect.OK(t, err)
	defer peer.Close()
	expect.OK(t, peer.Queue().Submit(&work.Send{Op: work.OpWriteImm}, nil, 0, 0))
	_, err = s.Recv(ctx, nil)
	wantOpError(t, err, socket.ErrProtocol, "write with immediate")
}
