package qp_test

import (
	"context"
	"io"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// noticeLimit is the documented time within which the defaults notice a dead peer.
const noticeLimit = 5 * time.Second

func TestShutdownDeliversEverythingThenEOF(t *testing.T) {
	for _, direct := range []bool{false, true} {
		client, server := pair(t, qp.Config{}, qp.Config{DirectRecv: direct})
		ctx := testbed.Context(t)
		const count = 20
		sent := background(func() error {
			for i := range count {
				if err := client.Send(ctx, []byte(strconv.Itoa(i))); err != nil {
					return err
				}
			}
			return client.Shutdown(ctx)
		})
		for i := range count {
			wantText(t, server, strconv.Itoa(i))
		}
		for range 2 {
			_, err := server.Recv(ctx, nil)
			expect.Error(t, err, io.EOF)
		}
		expect.OK(t, sent())
		expect.OK(t, client.Shutdown(ctx))
		expect.Error(t, client.Send(ctx, nil), uverbs.ErrClosed, "Shutdown")

		expect.OK(t, server.Send(ctx, []byte("the other way")))
		wantText(t, client, "the other way")
	}
}

func TestMessagesOutliveTheirSender(t *testing.T) {
	for _, orderly := range []bool{true, false} {
		client, server := pair(t, qp.Config{}, qp.Config{})
		ctx := testbed.Context(t)
		expect.OK(t, client.Send(ctx, []byte("last words")))
		want := qp.ErrPeerClosed
		if orderly {
			expect.OK(t, client.Shutdown(ctx))
			want = io.EOF
		}
		expect.OK(t, client.Close())
		expect.Error(t, awaitEnd(t, server), qp.ErrPeerClosed, client.LocalAddr().String())
		wantText(t, server, "last words")
		_, err := server.Recv(ctx, nil)
		expect.Error(t, err, want)
	}
}

// A receiver that closes at once must not make the sender think that the message was lost.
func TestSendSucceedsIfThePeerClosesRightAfterRecv(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b, qp.Config{})
	for range 10 {
		client, server := dial(t, a, listener, qp.Config{})
		sent := background(func() error { return client.Send(testbed.Context(t), []byte("bye")) })
		wantText(t, server, "bye")
		expect.OK(t, server.Close())
		expect.OK(t, sent())
	}
}

func TestCloseFailsPendingCalls(t *testing.T) {
	client, server := pair(t, qp.Config{}, qp.Config{RecvDepth: 1})
	ctx := testbed.Context(t)
	remote := alloc(t, server.PD(), 100_000, everyRight).Remote()
	calls := []func() error{
		func() error { _, err := client.Recv(ctx, nil); return err },
		func() error { return client.Send(ctx, make([]byte, 1000)) },
		func() error { return client.Read(ctx, remote, make([]byte, 100_000)) },
		func() error { _, err := client.FetchAdd(ctx, remote, 1); return err },
	}
	var started sync.WaitGroup
	var results []func() error
	for _, call := range append(calls, calls...) {
		started.Add(1)
		results = append(results, background(func() error {
			for started.Done(); ; {
				if err := call(); err != nil {
					return err
				}
			}
		}))
	}
	started.Wait()
	closed := background(client.Close)
	expect.OK(t, client.Close())
	expect.OK(t, closed())
	for _, result := range results {
		expect.Error(t, result(), uverbs.ErrClosed)
	}
}

func TestCutLinkIsNoticed(t *testing.T) {
	a, b := testbed.Pair(t)
	if !testbed.CanCut(a, b) {
		t.Skip("one device serves both ends, so there is no link to cut")
	}
	ctx := testbed.Context(t)
	listener := listen(t, b, qp.Config{})
	idle, idlePeer := dial(t, a, listener, qp.Config{})
	busy, _ := dial(t, a, listener, qp.Config{})
	unwatched, _ := dial(t, a, listen(t, b, qp.Config{KeepAlive: -1}), qp.Config{KeepAlive: -1})
	receiving := background(func() error { _, err := idlePeer.Recv(ctx, nil); return err })

	testbed.Cut(t, a, b)
	start := time.Now()
	for _, err := range []error{busy.Send(ctx, nil), receiving(), awaitEnd(t, idle), idle.Send(ctx, nil)} {
		expect.Error(t, err, work.StatusRetryExceeded, "connection to", "died", "link")
	}
	if took := time.Since(start); took > noticeLimit {
		t.Errorf("it took %v", took)
	}
	expect.Error(t, idle.Err(), work.StatusRetryExceeded, b.Addr.String())
	expect.OK(t, unwatched.Err())
}

func TestIdleConnectionSendsOneProbeForEachKeepAlive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		client, _ := dial(t, nodes[0], listen(t, nodes[1], qp.Config{KeepAlive: -1}), qp.Config{})
		sent := func() uint64 {
			counters, err := nodes[0].Device.Counters(0)
			expect.OK(t, err)
			return counters["sent_pkts"]
		}
		before := sent()
		_, err := client.Recv(shortly(t, time.Minute), nil) // a spin for ever would stop the clock
		expect.Error(t, err, context.DeadlineExceeded)
		if probes := sent() - before; probes < 30 || probes > 40 {
			t.Errorf("%d packets in a minute, want one for every 1.5 to 2 s", probes)
		}
	})
}

func TestUnpluggedDeviceFailsEveryCall(t *testing.T) {
	nodes := testbed.InProcess(t, 2)
	client, _ := dial(t, nodes[0], listen(t, nodes[1], qp.Config{}), qp.Config{})
	receiving := background(func() error { _, err := client.Recv(testbed.Context(t), nil); return err })
	nodes[0].System.(*sim.Device).Unplug()
	expect.Error(t, receiving(), uverbs.ErrDeviceLost)
	expect.Error(t, client.Send(testbed.Context(t), nil), uverbs.ErrDeviceLost)
}

func TestClosingThePDFailsTheConnection(t *testing.T) {
	client, _ := pair(t, qp.Config{KeepAlive: -1}, qp.Config{KeepAlive: -1})
	receiving := background(func() error { _, err := client.Recv(testbed.Context(t), nil); return err })
	expect.OK(t, client.PD().Close())
	expect.Error(t, receiving(), uverbs.ErrClosed)
}
