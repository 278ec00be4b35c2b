package qp_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"testing"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Package tests/e2e/cluster has the meetings between separate hosts.

// tcpAddr returns where an ordinary program finds the TCP port of a listener.
func tcpAddr(listener *qp.Listener) string {
	if testbed.Real() {
		return listener.Addr().String()
	}
	return net.JoinHostPort("127.0.0.1", strconv.Itoa(int(listener.Addr().Port())))
}

func TestListenerServesBothWaysOfMeeting(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b, qp.Config{MeetOverTCP: true, UserData: []byte("server"), Accept: func(_ context.Context, r *qp.Request) ([]byte, error) {
		if string(r.UserData) != "friend" || r.RemoteAddr.Port() == 0 {
			return nil, errors.New("no strangers")
		}
		return nil, nil
	}})
	for _, overTCP := range []bool{true, false} {
		_, err := qp.Dial(testbed.Context(t), listener.Addr().String(), on(a, qp.Config{MeetOverTCP: overTCP}))
		if rejected, is := errors.AsType[*qp.RejectError](err); !is || rejected.Reason != "no strangers" {
			t.Errorf("a stranger got %v", err)
		}
		class := uverbs.ConnectConfig{Path: uverbs.Path{TrafficClass: 104}}
		client, server := dial(t, a, listener, qp.Config{MeetOverTCP: overTCP, UserData: []byte("friend"), QP: class})
		expect.OK(t, client.Send(testbed.Context(t), client.PeerData()))
		wantText(t, server, "server")
		if got := server.Info().QP.Path.TrafficClass; got != 104 || server.RemoteAddr() != client.LocalAddr() {
			t.Errorf("the server has the class %d and the peer %v, which is at %v", got, server.RemoteAddr(), client.LocalAddr())
		}
	}
}

func TestEndOfTheTCPConnectionEndsTheRDMAOne(t *testing.T) {
	a, b := testbed.Pair(t)
	// Without buffers posted ahead or probes, nothing else could tell.
	listener := listen(t, b, qp.Config{MeetOverTCP: true, DirectRecv: true, KeepAlive: -1})
	client, server := dial(t, a, listener, qp.Config{MeetOverTCP: true})
	expect.OK(t, client.Close())
	expect.Error(t, awaitEnd(t, server), cm.ErrDisconnected)
}

func TestHandshakeMeetsAListenerAndOutlivesItsStream(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx, listener := testbed.Context(t), listen(t, b, qp.Config{MeetOverTCP: true})
	stream, err := net.Dial("tcp", tcpAddr(listener))
	expect.OK(t, err)
	defer stream.Close()
	client, err := qp.Handshake(ctx, stream, on(a, qp.Config{}))
	keep(t, client, err)
	server, err := listener.Accept(ctx)
	keep(t, server, err)
	if _, err := stream.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("the listener has kept the stream: %v", err)
	}
	expect.OK(t, errors.Join(stream.Close(), client.Send(ctx, []byte("still here"))))
	wantText(t, server, "still here")
}

func TestStrangersOnTheTCPPortHoldNobodyUp(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b, qp.Config{MeetOverTCP: true, Backlog: 1})
	for _, words := range []string{"", "", "GET / HTTP/1.1\r\n\r\n", helloV1[:7] + "\x80" + helloV1[8:] + "\x05\xff\xff\xff\xff"} {
		stream, err := net.Dial("tcp", tcpAddr(listener))
		expect.OK(t, err)
		defer stream.Close()
		_, err = io.WriteString(stream, words)
		expect.OK(t, err)
	}
	dial(t, a, listener, qp.Config{MeetOverTCP: true})
}

func TestDialWritesNothingToAnotherProgram(t *testing.T) {
	node := testbed.One(t)
	other, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	defer other.Close()
	var heard []byte
	served := background(func() error {
		stream, err := other.Accept()
		if err != nil {
			return err
		}
		defer stream.Close()
		if _, err := io.WriteString(stream, "SSH-2.0-OpenSSH_"); err != nil {
			return err
		}
		heard, err = io.ReadAll(stream)
		return err
	})
	_, err = qp.Dial(testbed.Context(t), other.Addr().String(), on(node, qp.Config{MeetOverTCP: true}))
	expect.Error(t, err, qp.ErrProtocol, "check the address and port")
	if err := served(); err != nil || len(heard) > 0 {
		t.Errorf("the other program heard %q (%v)", heard, err)
	}
}
