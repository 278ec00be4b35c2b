package transfer

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var (
	someKeys     = keysMessage{segment: 1, size: 5000, access: 6, ports: []portKeys{{32, keyTable{12, []regionKey{{0x1000, 7}, {0x2000, 8}}}}}}
	someEndpoint = uverbs.Endpoint{GID: netip.MustParseAddr("10.0.0.2"), QPN: 17, PSN: 5, MTU: 1024, MaxReads: 16}
)

const (
	someKeysHex     = "0000000000000001 0000000000001388 00000006 00000001 20 0c 00000002 0000000000001000 00000007 0000000000002000 00000008"
	someEndpointHex = "00000023 6501 00000000000000000000ffff0a000002 0000 00000011 00000005 00000000 0400 10"
)

var goldenMessages = []struct {
	message
	hex string
}{
	{&portsMessage{15000, []peerPort{{"a", 1, false, true, []byte{9}, "b"}}}, "00003a98 00000001 0000000161 01 00 01 0000000109 0000000162"},
	{&goodbyeMessage{true, "bye"}, "01 00000003627965"},
	{&someKeys, someKeysHex},
	{&replyMessage{2, "no", []byte{1}}, "02 000000026e6f 0000000101"},
	{&connectMessage{3, 1, netip.MustParseAddr("10.0.0.1"), someEndpoint, 0x8001, 106, 3}, "00000003 01 000000040a000001" + someEndpointHex + "8001 6a 03"},
	{&acceptMessage{someEndpoint, work.Remote{Addr: 1, Len: 2, Key: 3}}, someEndpointHex + "00000016 7201 0000000000000001 0000000000000002 00000003"},
	{&releaseMessage{3, true}, "00000003 01"},
	{&openMessage{[]byte("kv")}, "000000026b76"},
	{&revokeMessage{4}, "0000000000000004"},
	{&pullMessage{4, someKeys, []request{{1, 2, 3, 0}}}, "0000000000000004" + someKeysHex + "00000001 0000000000000001 0000000000000002 0000000000000003"},
}

func emptyLike(m message) message { return reflect.New(reflect.TypeOf(m).Elem()).Interface().(message) }

func TestWireFormat(t *testing.T) {
	expect.Hex(t, "the start", appendHeader(preamble(), kindPull, 2, 3), "7076726278666572 01 01 0c 00000002 00000003")
	for _, golden := range goldenMessages {
		body := encode(golden.message)
		expect.Hex(t, reflect.TypeOf(golden.message).String(), body, golden.hex)
		got := emptyLike(golden.message)
		expect.OK(t, decode(append(body, "of a later version"...), got))
		if !reflect.DeepEqual(got, golden.message) {
			t.Errorf("got %+v, want %+v", got, golden.message)
		}
		for length := range body {
			expect.Error(t, decode(body[:length], emptyLike(got)), ErrProtocol)
		}
	}
}

func FuzzMessages(f *testing.F) {
	for i, golden := range goldenMessages {
		f.Add(uint8(i), encode(golden.message))
	}
	f.Fuzz(func(t *testing.T, which uint8, body []byte) {
		first := emptyLike(goldenMessages[int(which)%len(goldenMessages)].message)
		if decode(body, first) != nil {
			return
		}
		second := emptyLike(first)
		expect.OK(t, decode(encode(first), second))
		if !bytes.Equal(encode(first), encode(second)) {
			t.Errorf("%+v came back as %+v", first, second)
		}
	})
}

func frame(kind frameKind, call uint32, body []byte) []byte {
	return append(appendHeader(nil, kind, call, len(body)), body...)
}

// A stage is an engine in process, for a scripted peer to talk to.
type stage struct {
	*Engine
	guarded []byte // of a segment that peers may only read
	hello   []byte
}

func newStage(t testing.TB, config Config) stage {
	if config.Devices == nil {
		config.Devices = []*uverbs.Device{rdmatest.NewFabric(t).NewDevice(netip.MustParseAddr("10.0.0.1"))}
	}
	engine, err := New(config)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, engine.Close()) })
	s := stage{engine, make([]byte, 5000), append(preamble(), frame(kindPorts, 0, encode(engine.describePorts()))...)}
	_, err = engine.Register("guarded", s.guarded, uverbs.RemoteRead|uverbs.LocalWrite)
	expect.OK(t, err)
	_, err = engine.Register("open", bytes.Repeat([]byte{1}, 5000), uverbs.RemoteRead|uverbs.RemoteWrite)
	expect.OK(t, err)
	return s
}

// play sends a script and hangs up, and returns the peer once that has ended.
func (s stage) play(t testing.TB, script []byte) *Peer {
	near, far := net.Pipe()
	p, err := s.newPeer(near, false)
	expect.OK(t, err)
	go io.Copy(io.Discard, far) //nolint:errcheck // it ends with the pipe
	_, _ = far.Write(script)    // the engine may hang up first
	expect.OK(t, far.Close())
	<-p.Done()
	return p
}

func TestMalformedPeersAreDropped(t *testing.T) {
	s := newStage(t, Config{Authorize: func(ctx context.Context, _ *Peer, _ string) error {
		<-ctx.Done()
		return ctx.Err()
	}})
	after := func(frames ...[]byte) []byte { return slices.Concat(s.hello, slices.Concat(frames...)) }
	twoPorts := s.describePorts()
	twoPorts.ports = slices.Repeat(twoPorts.ports, 2)
	for phrase, script := range map[string][]byte{
		"no transfer engine":       []byte("GET / HTTP/1.1\r\n\r\n"),
		"versions 2 to 3":          append([]byte(magic), 2, 3),
		"not with its ports":       append(preamble(), frame(kindPing, 0, nil)...),
		"a frame of 1073741824":    after(appendHeader(nil, kindOpen, 1, 1<<30)),
		"unknown kind 99":          after(frame(99, 0, nil)),
		"it has 2 ports":           after(frame(kindPorts, 0, encode(twoPorts))),
		"call 7, which is not":     after(frame(kindReply, 7, encode(&replyMessage{}))),
		"of 0 notifications":       after(frame(kindReceipt, 0, bytes.Repeat([]byte{1}, receiptSize))),
		"notification of 4097":     after(frame(kindNotify, 0, make([]byte, MaxNotification+1))),
		"for which it has no room": after(bytes.Repeat(frame(kindNotify, 0, nil), notificationWindow+1)),
		"calls open":               after(bytes.Repeat(frame(kindOpen, 1, encode(&openMessage{[]byte("x")})), maxServedCalls+1)),
		"names no port":            after(frame(kindConnect, 1, encode(&connectMessage{port: 1}))),
		"is malformed":             after(frame(kindKeys, 0, encode(&keysMessage{size: 1 << 20, ports: someKeys.ports}))),
	} {
		expect.Error(t, s.play(t, script).Err(), ErrProtocol, phrase)
	}
}

// converse returns a peer of the stage's, and a function that makes a call as that peer. It answers none.
func (s stage) converse(t *testing.T) (*Peer, func(frameKind, message) replyMessage) {
	near, far := net.Pipe()
	t.Cleanup(func() { far.Close() })
	p, err := s.newPeer(near, false)
	expect.OK(t, err)
	_, err = far.Write(s.hello)
	expect.OK(t, err)
	in := frameReader{from: far}
	_, _, _, err = in.next(true)
	expect.OK(t, err)
	return p, func(kind frameKind, m message) (reply replyMessage) {
		_, err := far.Write(frame(kind, 1, encode(m)))
		expect.OK(t, err)
		for {
			kind, _, body, err := in.next(false)
			expect.OK(t, err)
			if kind == kindReply {
				expect.OK(t, decode(body, &reply))
				return reply
			}
		}
	}
}

func TestAPeerGetsOnlyWhatItWasGranted(t *testing.T) {
	s := newStage(t, Config{})
	p, call := s.converse(t)
	pull := func(segment, offset uint64) error {
		return replyErrors[call(kindPull, &pullMessage{segment, someKeys, []request{{remote: offset, length: 10}}}).code]
	}
	expect.Error(t, pull(2, 0), ErrNoSegment)
	call(kindOpen, &openMessage{[]byte("guarded")})
	call(kindOpen, &openMessage{[]byte("open")})
	expect.Error(t, pull(1, 0), ErrRefused)
	expect.Error(t, pull(2, 4995), errAtPeer)

	connect := func(link uint32) replyMessage {
		own := netip.MustParseAddr("10.0.0.1")
		return call(kindConnect, &connectMessage{link: link, to: own, from: uverbs.Endpoint{GID: own, QPN: 99}})
	}
	for link := range uint32(5) {
		if reply := connect(link); (reply.code == 0) != (link < 4) {
			t.Errorf("link %d of the 4 that are allowed: %+v", link, reply)
		}
	}

	// This peer never confirms that it has stopped using a segment, so it loses its queue pairs.
	expect.OK(t, s.named["open"].Close())
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.inbound) != 0 {
		t.Errorf("the peer still has %d queue pairs", len(p.inbound))
	}
}

func FuzzPeer(f *testing.F) {
	open := frame(kindOpen, 1, encode(&openMessage{[]byte("guarded")}))
	for i, kind := range []frameKind{kindPorts, kindGoodbye, kindKeys, kindReply, kindConnect, kindReply, kindRelease, kindOpen, kindRevoke, kindPull} {
		f.Add(slices.Concat(open, frame(kindNotify, 0, []byte("x")), frame(kind, 2, encode(goldenMessages[i].message))))
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		s := newStage(t, Config{})
		if s.play(t, append(s.hello, script...)).Err() == nil || slices.Max(s.guarded) != 0 {
			t.Error("the peer has ended without an error, or has changed memory that it may only read")
		}
	})
}
