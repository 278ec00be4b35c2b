package session

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// Released programs speak these bytes: they must never change. In each test a foreign
// connection, which adds and interprets nothing, says and expects them to the letter.
const (
	goldenHello    = "pvrb\x01\x01\x01\x00" + "\x00\x00\x00\x08" + "\x00\x00\x80\x00"
	goldenGreeting = "\x01\x00\x00\x00\x02hi"
	goldenAccept   = "\x02\x00\x00\x00\x02hi"
	goldenReject   = "\x03\x00\x00\x00\x02no"
	goldenProven   = "\x04\x00\x00\x00\x00"
	goldenRefusal  = "pvrb\x02no"

	// ownHello differs in a flag that the first release ignores: control messages may be sends.
	ownHello = "pvrb\x01\x01\x01\x01" + "\x00\x00\x00\x08" + "\x00\x00\x80\x00"
	// ownStreamHello has another: the sender offers its ports.
	ownStreamHello = "pvrb\x01\x01\x01\x81" + "\x00\x00\x00\x08" + "\x00\x00\x80\x00"
)

func greeter(node *testbed.Node) Config {
	return Config{Protocol: ProtocolQP, Device: node.Device, UserData: []byte("hi"), RecvDepth: 8}
}

func literal(node *testbed.Node, privateData string) Config {
	return Config{Foreign: true, Device: node.Device, UserData: []byte(privateData)}
}

func anyPort(node *testbed.Node) string { return netip.AddrPortFrom(node.Addr, 0).String() }

func closeLater(t *testing.T, c io.Closer, err error) {
	t.Helper()
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, c.Close()) })
}

// attempting runs connect in a goroutine, and returns the function that waits for it.
func attempting(t *testing.T, connect func(context.Context) (*Conn, error)) func() (*Conn, error) {
	var c *Conn
	ctx, done := testbed.Context(t), make(chan error, 1)
	go func() {
		var err error
		c, err = connect(ctx)
		done <- err
	}()
	return func() (*Conn, error) {
		err := <-done
		if err == nil {
			closeLater(t, c, nil)
		}
		return c, err
	}
}

func wantBytes(t *testing.T, got []byte, want string) {
	t.Helper()
	if padding, ok := strings.CutPrefix(string(got), want); !ok || strings.Trim(padding, "\x00") != "" {
		t.Fatalf("got %q, want %q", got, want)
	}
}

func say(t *testing.T, c *Conn, message string) {
	t.Helper()
	expect.OK(t, c.Send(testbed.Context(t), work.OpSend, []byte(message), 0))
}

func wantMessage(t *testing.T, c *Conn, want Result, data string) {
	t.Helper()
	buffer := make([]byte, 64)
	want.Len = len(data)
	if got := c.Recv(testbed.Context(t), buffer); got != want || string(buffer[:got.Len]) != data {
		t.Fatalf("got %+v with %q, want %+v with %q", got, buffer[:got.Len], want, data)
	}
}

// wantVerdict checks the outcome of a handshake that the peer ended with the given frame.
func wantVerdict(t *testing.T, frame string, c *Conn, err error) {
	t.Helper()
	if frame != goldenAccept {
		expect.Error(t, err, uverbs.ErrRejected, `"no"`)
		return
	}
	if expect.OK(t, err); string(c.PeerData()) != "hi" || c.PeerWindow() != 8 || c.PeerMaxMessage() != 32<<10 {
		t.Errorf("the peer is taken to say %q, and to have %d buffers of %d", c.PeerData(), c.PeerWindow(), c.PeerMaxMessage())
	}
}

func TestGoldenHellos(t *testing.T) {
	for text, h := range map[string]hello{
		goldenHello: {protocol: ProtocolQP, window: 8, maxMessage: 32 << 10},
		"pvrb\x01\x01\x02\x00\x00\x00\x20\x00\x00\x00\x00\x40": {protocol: ProtocolStream, window: 8192, maxMessage: 64},
		"pvrb\x01\x01\x03\x00\x00\x00\x00\x00\x40\x00\x00\x00": {protocol: ProtocolGroup, maxMessage: 1 << 30},
		"pvrb\x01\x01\x04\xc0\x00\x00\x00\x01\x00\x00\x00\x40": {protocol: ProtocolMessages, window: 1, maxMessage: 64, offersPorts: true, keepsStream: true},
		"pvrb\x01\x01\x03\x01\x00\x00\x00\x00\x40\x00\x00\x00": {protocol: ProtocolGroup, maxMessage: 1 << 30, controlSends: true},
		"pvrb\x01\x01\x03\x3f\x00\x00\x00\x00\x40\x00\x00\x00": {protocol: ProtocolGroup, maxMessage: 1 << 30, controlSends: true, poller: 31},
	} {
		later := text[:5] + "\x09" + text[6:] + "more" // as a newer release might say it
		for _, text := range []string{text, later} {
			if got, err := parseHello([]byte(text), h.protocol); got != h || err != nil {
				t.Errorf("%q is read as %+v, %v", text, got, err)
			}
		}
		wantBytes(t, h.bytes(), text)
	}
}

func TestGoldenDial(t *testing.T) {
	a, b := testbed.Pair(t)
	listener, err := Listen(anyPort(b), literal(b, goldenHello))
	closeLater(t, listener, err)
	for _, verdict := range []string{goldenAccept, goldenReject} {
		dialled := attempting(t, func(ctx context.Context) (*Conn, error) { return Dial(ctx, listener.Addr().String(), greeter(a)) })
		peer, err := listener.Accept(testbed.Context(t))
		closeLater(t, peer, err)
		wantBytes(t, peer.PeerData(), ownHello)
		wantMessage(t, peer, Result{}, goldenGreeting)
		say(t, peer, verdict[:3])
		_ = peer.Send(testbed.Context(t), work.OpSend, []byte(verdict[3:]), 0) // a rejected dialer may be gone before it acknowledges
		c, err := dialled()
		wantVerdict(t, verdict, c, err)
	}

	refuser, err := cm.Listen(anyPort(b), cm.Config{Device: b.Device})
	closeLater(t, refuser, err)
	dialled := attempting(t, func(ctx context.Context) (*Conn, error) { return Dial(ctx, refuser.Addr().String(), greeter(a)) })
	request, err := refuser.Next(testbed.Context(t))
	expect.OK(t, err)
	expect.OK(t, request.Reject([]byte(goldenRefusal)))
	c, err := dialled()
	wantVerdict(t, goldenRefusal, c, err)
}

func TestGoldenListen(t *testing.T) {
	a, b := testbed.Pair(t)
	for verdict, refusal := range map[string]error{goldenAccept: nil, goldenReject: errors.New("no")} {
		config := greeter(b)
		config.Accept = func(_ context.Context, c *Conn) ([]byte, error) { return c.PeerData(), refusal }
		listener, err := Listen(anyPort(b), config)
		closeLater(t, listener, err)
		peer, err := Dial(testbed.Context(t), listener.Addr().String(), literal(a, goldenHello))
		closeLater(t, peer, err)
		wantBytes(t, peer.PeerData(), ownHello)
		_ = peer.Send(testbed.Context(t), work.OpSend, []byte(goldenGreeting), 0) // the answer shows that it arrived
		wantMessage(t, peer, Result{}, verdict)
	}
	wantBytes(t, handshake.AppendRejection(nil, "no", cm.MaxRejectData), goldenRefusal)
}

func TestGoldenHandshake(t *testing.T) {
	a, b := testbed.Pair(t)
	peer, err := Prepare(literal(b, ""))
	closeLater(t, peer, err)
	near, far := net.Pipe()
	defer far.Close()
	shaken := attempting(t, func(ctx context.Context) (*Conn, error) { return Handshake(ctx, near, greeter(a)) })
	swap := func(out []byte) []byte {
		in := make([]byte, len(out))
		_, writeErr := far.Write(out)
		_, readErr := io.ReadFull(far, in)
		expect.OK(t, errors.Join(writeErr, readErr))
		return in
	}
	wantBytes(t, swap([]byte(goldenHello)), ownStreamHello)
	own, err := peer.Endpoint().MarshalBinary() // whose bytes package uverbs pins
	expect.OK(t, err)
	const endpointSize = 35
	introduction := swap(append(own, goldenGreeting...))
	wantBytes(t, introduction[endpointSize:], goldenGreeting)
	var remote uverbs.Endpoint
	expect.OK(t, remote.UnmarshalBinary(introduction[:endpointSize]))
	expect.OK(t, peer.Connect(remote, uverbs.ConnectConfig{}))
	wantBytes(t, swap([]byte(goldenAccept)), goldenAccept)
	wantBytes(t, swap([]byte(goldenProven)), goldenProven)
	c, err := shaken()
	wantVerdict(t, goldenAccept, c, err)
}

func notice(imm uint32) Result { return Result{Imm: imm, HasImm: true, IsWrite: true} }

func notify(t *testing.T, c *Conn, imms ...uint32) {
	t.Helper()
	for _, imm := range imms {
		expect.OK(t, c.Do(testbed.Context(t), work.Send{Op: work.OpWriteImm, Imm: imm}))
	}
}

func TestGoldenControlMessagesAreSent(t *testing.T) {
	for _, sends := range []bool{false, true} {
		c, peer := joined(t, Config{RecvDepth: 4}, Config{Foreign: true})
		theirs := peer.hello()
		theirs.controlSends = sends
		c.meet(theirs)
		for range 2 {
			say(t, peer, "x")
			wantMessage(t, c, Result{}, "x")
		}
		notify(t, c, 0xf1a20000)
		expect.OK(t, errors.Join(c.Shutdown(testbed.Context(t)), c.Close()))
		const escaped = 2
		for i, imm := range []uint32{0xf1a10002, 0xf1a40000, 0xf1a20000, 0xf1a20000, 0xf1a30002} {
			wantMessage(t, peer, Result{Imm: imm, HasImm: true, IsWrite: !sends || i == escaped}, "")
		}
	}
}

func TestGoldenControlMessagesAreUnderstood(t *testing.T) {
	c, peer := joined(t, Config{}, Config{Foreign: true})
	for range 3 {
		say(t, c, "x")
	}
	notify(t, peer, 0xf1a10002, 0xf1a40000, 0xf1a20000, 0xf1a20000)
	wantMessage(t, c, notice(0xf1a20000), "")
	if wantMessage(t, c, Result{Err: io.EOF}, ""); c.queue.Credits() != 7 {
		t.Errorf("8 credits, less 3 and plus 2, are %d", c.queue.Credits())
	}
	_ = peer.Do(testbed.Context(t), work.Send{Op: work.OpWriteImm, Imm: 0xf1a30003}) // which may end it before it acknowledges
	testbed.Await(t, "the end", func() bool { c.set.Poll(); return c.Err() != nil })
	if expect.Error(t, c.Err(), ErrPeerClosed); c.goodbye.received != 3 {
		t.Errorf("the peer is taken to have received %d messages", c.goodbye.received)
	}
}

func TestGoldenCreditsOfAStream(t *testing.T) {
	c, peer := joined(t, Config{Protocol: ProtocolStream}, Config{Foreign: true})
	say(t, c, "question")
	wantMessage(t, peer, Result{}, "question")
	expect.OK(t, peer.Send(testbed.Context(t), work.OpSendImm, []byte("answer"), 1))
	if wantMessage(t, c, Result{Imm: 1, HasImm: true}, "answer"); c.queue.Credits() != 8 {
		t.Errorf("8 credits, less 1 and plus 1, are %d", c.queue.Credits())
	}
	say(t, c, "thanks")
	wantMessage(t, peer, Result{Imm: 1, HasImm: true}, "thanks")
}
