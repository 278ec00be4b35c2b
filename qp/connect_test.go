package qp_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestUserData(t *testing.T) {
	for _, size := range []int{0, 5, qp.MaxUserData} {
		a, b := testbed.Pair(t)
		first := qp.Config{UserData: testbed.Pattern(size, 1), MaxMessage: 1000}
		second := qp.Config{UserData: testbed.Pattern(size, 2), DirectRecv: size == 5}
		client, server := dial(t, a, listen(t, b, second), first)
		shaken, _ := shake(t, a, b, first, second)
		expect.OK(t, errors.Join(shaken[0].err, shaken[1].err))
		for _, ends := range [][2]*qp.Conn{{client, server}, {shaken[0].conn, shaken[1].conn}} {
			if !bytes.Equal(ends[0].PeerData(), second.UserData) || !bytes.Equal(ends[1].PeerData(), first.UserData) {
				t.Errorf("%d bytes of user data arrived as %d and %d others", size, len(ends[0].PeerData()), len(ends[1].PeerData()))
			}
			if info := ends[1].Info(); info.MaxSend != 1000 || info.Device != b.Name || info.QP.Remote.QPN != ends[0].Info().QPN || info.QP.Retries != b.DefaultRetries() {
				t.Errorf("Info = %+v", info)
			}
			if ends[0].RemoteAddr() != ends[1].LocalAddr() || ends[0].LocalAddr().Addr() != a.Addr {
				t.Errorf("%v sees %v, which is %v", ends[0].LocalAddr(), ends[0].RemoteAddr(), ends[1].LocalAddr())
			}
		}
	}
}

func TestBadConfigsAreRefused(t *testing.T) {
	node := testbed.One(t)
	for phrase, config := range map[string]qp.Config{
		"65537 bytes": {UserData: make([]byte, qp.MaxUserData+1)},
		"SendDepth":   {SendDepth: 1},
		"RecvDepth":   {RecvDepth: -1},
		"MaxMessage":  {MaxMessage: 1<<30 + 1},
		"AckTimeout":  {QP: uverbs.ConnectConfig{AckTimeout: -1}},
		"Retries":     {QP: uverbs.ConnectConfig{Retries: 99}},
		"MTU is 1500": {QP: uverbs.ConnectConfig{MTU: 1500}},
		"libibverbs":  {QP: uverbs.ConnectConfig{RNRDelay: 12}},
		"FlowLabel":   {QP: uverbs.ConnectConfig{Path: uverbs.Path{FlowLabel: 1 << 20}}},
		"Port":        {Port: -1},
		"NewDomain":   {Domain: new(qp.Domain)},
	} {
		_, err := qp.Loopback(on(node, config))
		expect.Error(t, err, uverbs.ErrInvalid, phrase)
		_, err = qp.Listen(":0", on(node, config))
		expect.Error(t, err, uverbs.ErrInvalid, phrase)
	}
}

func TestListenerSaysWhichSettingItsDeviceRefuses(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b, qp.Config{QP: uverbs.ConnectConfig{MaxReads: 1000}})
	_, err := qp.Dial(testbed.Context(t), listener.Addr().String(), on(a, qp.Config{}))
	expect.Error(t, err, uverbs.ErrRejected, "MaxReads is 1000")
}

func doorkeeper(_ context.Context, request *qp.Request) ([]byte, error) {
	if string(request.UserData) != "friend" {
		return nil, errors.New("strangers\x1b[2J stay out")
	}
	region, err := request.PD.Alloc(8, everyRight)
	if err != nil {
		return nil, err
	}
	return region.Remote().MarshalText()
}

func TestAcceptHook(t *testing.T) {
	a, b := testbed.Pair(t)
	guarded := qp.Config{Accept: doorkeeper}
	listener := listen(t, b, guarded)

	_, dialErr := qp.Dial(testbed.Context(t), listener.Addr().String(), on(a, qp.Config{}))
	refused, _ := shake(t, a, b, qp.Config{}, guarded)
	for _, err := range []error{dialErr, refused[0].err} {
		expect.Error(t, err, uverbs.ErrRejected, `"strangers\x1b[2J stay out"`)
		if rejected, is := errors.AsType[*qp.RejectError](err); !is || rejected.Reason != "strangers\x1b[2J stay out" {
			t.Errorf("the reason is lost in %#v", err)
		}
	}
	if refused[1].err == nil {
		t.Error("the side that rejected got a connection")
	}

	client, _ := dial(t, a, listener, qp.Config{UserData: []byte("friend")})
	shaken, _ := shake(t, a, b, qp.Config{UserData: []byte("friend")}, guarded)
	expect.OK(t, shaken[0].err)
	for _, conn := range []*qp.Conn{client, shaken[0].conn} {
		remote := alloc(t, conn.PD(), 1, 0).Remote()
		expect.OK(t, remote.UnmarshalText(conn.PeerData()))
		expect.OK(t, conn.Write(testbed.Context(t), remote, []byte("welcome!")))
	}
}

func TestClosingTheListenerCancelsTheAcceptHook(t *testing.T) {
	a, b := testbed.Pair(t)
	entered := make(chan struct{})
	listener := listen(t, b, qp.Config{HandshakeTimeout: time.Hour, Accept: func(ctx context.Context, _ *qp.Request) ([]byte, error) {
		close(entered)
		<-ctx.Done()
		return nil, ctx.Err()
	}})
	dialled := background(func() error {
		_, err := qp.Dial(testbed.Context(t), listener.Addr().String(), on(a, qp.Config{}))
		return err
	})
	<-entered
	expect.OK(t, listener.Close())
	if err := dialled(); err == nil || errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the dialer got %v", err)
	}
}

func TestAcceptHookThatRunsOutOfTimeStillRejects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		listener := listen(t, nodes[1], qp.Config{Accept: func(ctx context.Context, _ *qp.Request) ([]byte, error) {
			<-ctx.Done()
			return nil, errors.New("the directory is down")
		}})
		_, err := qp.Dial(t.Context(), listener.Addr().String(), on(nodes[0], qp.Config{}))
		expect.Error(t, err, uverbs.ErrRejected, "the directory is down")
	})
}

func TestNoListenerIsNotARejection(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b, qp.Config{})
	expect.OK(t, listener.Close())
	_, err := listener.Accept(testbed.Context(t))
	expect.Error(t, err, uverbs.ErrClosed)

	_, err = qp.Dial(testbed.Context(t), listener.Addr().String(), on(a, qp.Config{}))
	if expect.Error(t, err, syscall.ECONNREFUSED, listener.Addr().String()); errors.Is(err, uverbs.ErrRejected) {
		t.Errorf("%v counts as a rejection", err)
	}
}

// A logBook collects the records of a slog.Logger.
type logBook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBook) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBook) await(t *testing.T, phrase string) {
	t.Helper()
	testbed.Await(t, "a log record with "+phrase, func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return strings.Contains(b.text.String(), phrase)
	})
}

// rawDial connects with the given private data, and then does nothing.
func rawDial(t *testing.T, node *testbed.Node, addr netip.AddrPort, data string) error {
	ctx := testbed.Context(t)
	pd, err := node.Device.NewPD()
	expect.OK(t, err)
	cq, err := node.Device.NewCQ(uverbs.CQConfig{})
	expect.OK(t, err)
	queue, err := pd.NewQP(uverbs.QPConfig{SendCQ: cq})
	expect.OK(t, err)
	conn, err := cm.Resolve(ctx, addr.String(), cm.Config{Device: node.Device})
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, conn.Close()) })
	return conn.Connect(ctx, queue, cm.Params{UserData: []byte(data)})
}

// helloV1 is a hello of package qp that offers 8 buffers of 32 KiB.
const helloV1 = "pvrb\x01\x01\x01\x00\x00\x00\x00\x08\x00\x00\x80\x00"

func TestBadHandshakesDoNotHarmTheListener(t *testing.T) {
	a, b := testbed.Pair(t)
	var book logBook
	logger := slog.New(slog.NewTextHandler(&book, &slog.HandlerOptions{Level: slog.LevelDebug}))
	listener := listen(t, b, qp.Config{Logger: logger, HandshakeTimeout: time.Hour})

	expect.OK(t, rawDial(t, a, listener.Addr(), helloV1)) // and stalls
	for data, phrase := range map[string]string{
		"GET / HTTP/1.1":                        "does not speak",
		"pvrb\x07\x09" + helloV1[6:]:            "versions 7 to 9",
		helloV1[:6] + "\x03" + helloV1[7:]:      "package group",
		helloV1[:8] + strings.Repeat("\xff", 8): "4294967295 buffers",
	} {
		expect.Error(t, rawDial(t, a, listener.Addr(), data), uverbs.ErrRejected)
		book.await(t, phrase)
	}
	client, server := dial(t, a, listener, qp.Config{})
	expect.OK(t, client.Send(testbed.Context(t), []byte("served")))
	wantText(t, server, "served")
	book.await(t, "established")
}

func TestStalledHandshakeTimesOut(t *testing.T) {
	a, b := testbed.Pair(t)
	var book logBook
	listener := listen(t, b, qp.Config{Logger: slog.New(slog.NewTextHandler(&book, nil)), HandshakeTimeout: 50 * time.Millisecond})
	_ = rawDial(t, a, listener.Addr(), helloV1) // the listener may give up even before this is through
	book.await(t, "deadline exceeded")
}

func TestStalledHandshakesSpareLockedMemoryAndSoundDialers(t *testing.T) {
	const limit, stalled = 8 << 20, 30 // whose buffers would exceed it
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		a, b := nodes[0], nodes[1]
		b.System.(*sim.Device).SetLockLimit(limit)
		listener := listen(t, b, qp.Config{})
		var stallers sync.WaitGroup
		defer stallers.Wait()
		for range stalled {
			stallers.Go(func() { _ = rawDial(t, a, listener.Addr(), helloV1) }) // some are accepted, and the rest time out
		}
		synctest.Wait()
		start := time.Now()
		_, server := dial(t, a, listener, qp.Config{})
		if waited := time.Since(start); waited > 4*time.Second {
			t.Errorf("a sound dialer waited for %v of virtual time", waited)
		}
		alloc(t, server.PD(), limit/2, 0)
	})
}

func TestSlowAcceptHookIsNoStall(t *testing.T) {
	if testbed.Guest() {
		t.Skip("it runs in process, on the host")
	}
	const dialers = 130 // more than a listener has places
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		small := qp.Config{MaxMessage: 64, SendDepth: 2}
		slow := small
		slow.Accept = func(ctx context.Context, _ *qp.Request) ([]byte, error) {
			time.Sleep(4 * time.Second)
			return nil, ctx.Err()
		}
		listener := listen(t, nodes[1], slow)
		var all sync.WaitGroup
		defer all.Wait()
		for range dialers {
			all.Go(func() {
				client, err := qp.Dial(t.Context(), listener.Addr().String(), on(nodes[0], small))
				if err != nil {
					t.Error(err)
					return
				}
				keep(t, client, nil)
				server, err := listener.Accept(t.Context())
				keep(t, server, err)
			})
		}
	})
}

func TestHandshakeLeavesTheStreamUsable(t *testing.T) {
	a, b := testbed.Pair(t)
	shaken, ends := shake(t, a, b, qp.Config{}, qp.Config{})
	expect.OK(t, errors.Join(shaken[0].err, shaken[1].err))
	written := background(func() error { _, err := ends[0].Write([]byte("x")); return err })
	var got [1]byte
	if _, err := io.ReadFull(ends[1], got[:]); err != nil || got[0] != 'x' {
		t.Fatalf("read %q, %v", got, err)
	}
	expect.OK(t, written())

	// There is no connection manager to tell of a close, so the goodbye has to.
	expect.OK(t, shaken[0].conn.Close())
	expect.Error(t, awaitEnd(t, shaken[1].conn), qp.ErrPeerClosed)
}

func TestHandshakeWithTheWrongPeer(t *testing.T) {
	node := testbed.One(t)
	for name, peer := range map[string]struct {
		act  func(net.Conn)
		want error
	}{
		"silent":     {func(net.Conn) {}, context.DeadlineExceeded},
		"hangs up":   {func(c net.Conn) { _ = c.Close() }, io.ErrUnexpectedEOF},
		"web server": {func(c net.Conn) { _, _ = c.Write([]byte("HTTP/1.1 400 Bad")) }, qp.ErrProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			near, far := net.Pipe()
			defer near.Close()
			go peer.act(far)
			ctx := testbed.Context(t)
			if name == "silent" {
				ctx = shortly(t, 20*time.Millisecond)
			}
			_, err := qp.Handshake(ctx, near, on(node, qp.Config{}))
			expect.Error(t, err, peer.want)
		})
	}
}

func TestLoopback(t *testing.T) {
	conn, err := qp.Loopback(on(testbed.One(t), qp.Config{RecvDepth: 2}))
	keep(t, conn, err)
	for range 10 {
		expect.OK(t, conn.Send(testbed.Context(t), []byte("echo")))
		wantText(t, conn, "echo")
	}
}

func TestPrepare(t *testing.T) {
	a, b := testbed.Pair(t)
	var (
		pendings [2]*qp.Pending
		conns    [2]*qp.Conn
		err      error
	)
	for i, node := range []*testbed.Node{a, b} {
		pendings[i], err = qp.Prepare(on(node, qp.Config{LocalAddr: netip.AddrPortFrom(node.Addr, 0)}))
		expect.OK(t, err)
	}
	_, err = pendings[0].Connect(uverbs.Endpoint{}, uverbs.ConnectConfig{})
	expect.Error(t, err, uverbs.ErrInvalid, "QPN")
	for i, pending := range pendings {
		conn, err := pending.Connect(pendings[1-i].Endpoint(), uverbs.ConnectConfig{})
		conns[i] = keep(t, conn, err)
		expect.OK(t, pending.Close())
	}
	// More than the window, which a foreign peer does not know of.
	sent := background(func() error {
		for range 30 {
			if err := conns[0].Send(testbed.Context(t), []byte("plain")); err != nil {
				return err
			}
		}
		return conns[0].Shutdown(testbed.Context(t))
	})
	for range 30 {
		wantText(t, conns[1], "plain")
	}
	expect.OK(t, sent())
}
