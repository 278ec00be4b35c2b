package cm_test

import (
	"bytes"
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func padded(text string, size int) []byte {
	return append([]byte(text), make([]byte, size-len(text))...)
}

func TestConnect(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx, listener := testbed.Context(t), listen(t, b)
	client := resolve(t, a.Device, listener.Addr().String())
	connected := client.start(ctx, cm.Params{UserData: []byte("request")})
	server := next(t, b.Device, listener)
	answer := bytes.Repeat([]byte{0xa5}, cm.MaxAcceptData)
	expect.OK(t, server.Accept(ctx, server.qp, cm.Params{UserData: answer}))
	expect.OK(t, <-connected)

	if !bytes.Equal(server.PeerData(), padded("request", cm.MaxConnectData)) || !bytes.Equal(client.PeerData(), answer) {
		t.Errorf("the server got %q and the client %q", server.PeerData(), client.PeerData())
	}
	if client.LocalAddr().Addr() != a.Addr || client.LocalAddr() != server.RemoteAddr() || client.RemoteAddr() != listener.Addr() || server.LocalAddr() != listener.Addr() {
		t.Errorf("the client has %v to %v, the server %v to %v", client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr())
	}
	for n, e := range map[*testbed.Node]*end{a: client, b: server} {
		if e.DeviceName() != n.Name || e.Port() != 1 || e.Err() != nil {
			t.Errorf("%s has device %s, port %d and error %v", n.Name, e.DeviceName(), e.Port(), e.Err())
		}
		got := e.query(t)
		if got.State != uverbs.StateReadyToSend || got.Source.Addr != n.Addr || got.Retries != n.DefaultRetries() || got.RNRRetries != uverbs.RetryForever || got.RNRDelay >= time.Millisecond {
			t.Errorf("the queue pair on %s has %+v", n.Name, got)
		}
	}
	converse(t, client, server)

	copy(server.mr.Bytes(), "read me")
	client.post(t, work.Send{Op: work.OpRead, Local: []work.SGE{client.mr.Slice(0, 64)}, Remote: server.mr.Remote()})
	expect.OK(t, client.completion(t).Err())
	if !bytes.HasPrefix(client.mr.Bytes(), []byte("read me")) {
		t.Errorf("read %q", client.mr.Bytes())
	}
}

func TestSendWaitsForALateReceive(t *testing.T) {
	a, b := testbed.Pair(t)
	client, server := connect(t, a, b)
	client.post(t, work.Send{Op: work.OpSend, Inline: []byte("early")})
	time.Sleep(5 * time.Millisecond) // several RNR delays
	server.postRecv(t)
	expect.OK(t, server.completion(t).Err())
	expect.OK(t, client.completion(t).Err())
}

func TestEachSideKeepsItsParams(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx, listener := testbed.Context(t), listen(t, b)
	client := resolve(t, a.Device, listener.Addr().String())
	ours := cm.Params{QP: uverbs.ConnectConfig{MaxReads: 2, Retries: uverbs.RetryForever, RNRRetries: uverbs.NoRetries, RNRDelay: 1280 * time.Microsecond, AckTimeout: 4096 << 12}}
	theirs := cm.Params{QP: uverbs.ConnectConfig{MaxReads: 8, Retries: 2, RNRRetries: 3, RNRDelay: 20 * time.Microsecond, AckTimeout: 4096 << 20}}
	connected := client.start(ctx, ours)
	server := next(t, b.Device, listener)
	expect.OK(t, server.Accept(ctx, server.qp, theirs))
	expect.OK(t, <-connected)
	for e, want := range map[*end]uverbs.ConnectConfig{client: ours.QP, server: theirs.QP} {
		got := e.query(t)
		if got.Retries != want.Retries || got.RNRRetries != want.RNRRetries || got.RNRDelay != want.RNRDelay || got.AckTimeout != want.AckTimeout || got.MaxReadsIssued != 2 {
			t.Errorf("asked for %+v, got %+v", want, got)
		}
	}
}

func TestDisconnect(t *testing.T) {
	for name, test := range map[string]struct {
		leave func(*cm.Conn) error
		want  error
	}{
		"Disconnect": {(*cm.Conn).Disconnect, cm.ErrDisconnected},
		"Close":      {(*cm.Conn).Close, uverbs.ErrClosed},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := testbed.Pair(t)
			for _, serverLeaves := range []bool{false, true} {
				leaver, stayer := connect(t, a, b)
				if serverLeaves {
					leaver, stayer = stayer, leaver
				}
				stayer.postRecv(t)
				expect.OK(t, test.leave(leaver.Conn))
				expect.OK(t, test.leave(leaver.Conn))
				expect.Error(t, ended(t, leaver.Conn), test.want)
				leaver.wantState(t, uverbs.StateError)
				expect.Error(t, stayer.completion(t).Err(), work.StatusFlushed)
				expect.Error(t, stayer.Err(), cm.ErrDisconnected, "by the peer")
				expect.OK(t, stayer.Disconnect())
			}
		})
	}
}

func TestCloseLeavesAReusedQPAlone(t *testing.T) {
	a, b := testbed.Pair(t)
	client, _ := connect(t, a, b)
	expect.OK(t, client.Disconnect())
	expect.OK(t, client.qp.Reset())
	expect.OK(t, client.qp.Init(uverbs.InitAttr{}))
	expect.OK(t, client.Close())
	client.wantState(t, uverbs.StateInit)
}

func TestRejectedAndRefused(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx, listener := testbed.Context(t), listen(t, b)
	client := resolve(t, a.Device, listener.Addr().String())
	connected := client.start(ctx, cm.Params{})
	server := next(t, b.Device, listener)
	tooLong := server.Reject(make([]byte, cm.MaxRejectData+1))
	expect.Error(t, tooLong, uverbs.ErrInvalid, "149", "148")
	if limit, is := errors.AsType[*uverbs.LimitError](tooLong); !is || limit.Limit != cm.MaxRejectData {
		t.Errorf("got %#v, want a LimitError", tooLong)
	}
	expect.OK(t, server.Reject([]byte("busy\x1b")))
	expect.Error(t, server.Accept(ctx, server.qp, cm.Params{}), uverbs.ErrClosed, "rejected")

	err := <-connected
	expect.Error(t, err, uverbs.ErrRejected, `"busy\x1b"`)
	if rejection, ok := errors.AsType[*cm.RejectError](err); !ok || !bytes.Equal(rejection.Data, padded("busy\x1b", cm.MaxRejectData)) || errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("got %#v", err)
	}
	expect.Error(t, ended(t, client.Conn), uverbs.ErrRejected)
	client.wantState(t, uverbs.StateInit)

	client = resolve(t, a.Device, listener.Addr().String())
	connected = client.start(ctx, cm.Params{})
	expect.OK(t, next(t, b.Device, listener).Close())
	expect.Error(t, <-connected, uverbs.ErrRejected, "closed the request without an answer")

	expect.OK(t, listener.Close())
	client = resolve(t, a.Device, listener.Addr().String())
	err = client.Connect(ctx, client.qp, cm.Params{})
	expect.Error(t, err, syscall.ECONNREFUSED, "nothing listens", listener.Addr().String())
	if errors.Is(err, uverbs.ErrRejected) {
		t.Errorf("%v matches ErrRejected", err)
	}
}

func TestRefusedArgumentsChangeNothing(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx, listener := testbed.Context(t), listen(t, b)
	client := resolve(t, a.Device, listener.Addr().String())
	expect.Error(t, client.Connect(ctx, client.qp, cm.Params{UserData: make([]byte, cm.MaxConnectData+1)}), uverbs.ErrInvalid, "57 bytes")
	for text, settings := range map[string]uverbs.ConnectConfig{
		"MaxReads": {MaxReads: 256}, "AckTimeout": {AckTimeout: 3 * time.Hour},
		"RNRDelay": {RNRDelay: time.Second}, "Retries is 8": {Retries: 8}, "RNRRetries -2": {RNRRetries: -2},
		"MTU is 1500": {MTU: 1500}, "libibverbs": {AckTimeout: 14}, "highest on RoCE": {Path: uverbs.Path{ServiceLevel: 8}},
	} {
		expect.Error(t, client.Connect(ctx, client.qp, cm.Params{QP: settings}), uverbs.ErrInvalid, text)
	}
	datagrams, err := client.qp.PD().NewQP(uverbs.QPConfig{SendCQ: client.cq, Transport: uverbs.UD})
	expect.OK(t, err)
	failed := newEnd(t, a.Device, nil).qp
	expect.OK(t, failed.Fail())
	elsewhere := newEnd(t, testbed.InProcess(t, 1)[0].Device, nil).qp
	expect.Error(t, client.Connect(ctx, nil, cm.Params{}), uverbs.ErrInvalid, "nil")
	expect.Error(t, client.Connect(ctx, datagrams, cm.Params{}), uverbs.ErrInvalid, "only RC")
	expect.Error(t, client.Connect(ctx, failed, cm.Params{}), uverbs.ErrState, "Reset")
	expect.Error(t, client.Connect(ctx, elsewhere, cm.Params{}), uverbs.ErrInvalid, "goes through "+a.Name)
	if a.Name != b.Name {
		expect.Error(t, client.Connect(ctx, newEnd(t, b.Device, nil).qp, cm.Params{}), uverbs.ErrInvalid, "is on "+b.Name)
	}
	expect.Error(t, client.Accept(ctx, client.qp, cm.Params{}), uverbs.ErrInvalid, "call Connect")
	expect.Error(t, client.Reject(nil), uverbs.ErrInvalid, "call Connect")
	expect.Error(t, client.Disconnect(), uverbs.ErrInvalid, "not established")

	server := join(t, client, b.Device, listener)
	expect.Error(t, client.Connect(ctx, client.qp, cm.Params{}), uverbs.ErrInvalid, "already")
	converse(t, client, server)
}

func TestAbandonedConnect(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b)
	for _, want := range []error{context.Canceled, uverbs.ErrClosed} {
		ctx, cancel := context.WithCancel(testbed.Context(t))
		client := resolve(t, a.Device, listener.Addr().String())
		connected := client.start(ctx, cm.Params{})
		server := next(t, b.Device, listener)
		if errors.Is(want, uverbs.ErrClosed) {
			expect.OK(t, client.Close())
		}
		cancel()
		expect.Error(t, <-connected, want)
		expect.Error(t, server.Accept(testbed.Context(t), server.qp, cm.Params{}), syscall.ECONNABORTED, "gave up")
	}
}

func TestAbandonedAcceptEndsAtOnce(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b)
	abandon := func(server *end) error {
		ctx, cancel := context.WithCancel(testbed.Context(t))
		defer cancel()
		return server.Accept(handshake.WithHooks(ctx, handshake.Hooks{Answered: cancel}), server.qp, cm.Params{})
	}

	// The dialer's confirmation races with the cancellation, so either side may succeed.
	connected := resolve(t, a.Device, listener.Addr().String()).start(testbed.Context(t), cm.Params{})
	if err := abandon(next(t, b.Device, listener)); err != nil {
		expect.Error(t, err, context.Canceled)
	}
	if err := <-connected; errors.Is(err, uverbs.ErrRejected) {
		expect.Error(t, err, uverbs.ErrRejected, "accepted, but closed")
	}

	// No confirmation can come now, and the kernel would repeat its answer for longer than a test's context lasts.
	ctx := testbed.Context(t)
	client := resolve(t, a.Device, listener.Addr().String())
	connected = client.start(ctx, cm.Params{})
	server := next(t, b.Device, listener)
	testbed.Cut(t, a, b)
	expect.Error(t, abandon(server), context.Canceled)
	expect.OK(t, errors.Join(context.Cause(ctx), client.Close()))
	expect.Error(t, <-connected, uverbs.ErrClosed)
}

func TestConnectAcrossACutLink(t *testing.T) {
	a, b := testbed.Pair(t)
	client := resolve(t, a.Device, listen(t, b).Addr().String())
	testbed.Cut(t, a, b)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	expect.Error(t, client.Connect(ctx, client.qp, cm.Params{}), context.DeadlineExceeded)
	client.wantState(t, uverbs.StateInit)
}
