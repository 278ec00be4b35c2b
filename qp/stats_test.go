package qp_test

import (
	"context"
	"errors"
	"io"
	"maps"
	"net/netip"
	"reflect"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// wantStats compares all but the pinned memory, which depends on the machine's limits.
func wantStats(t *testing.T, name string, got, want qp.Stats) {
	t.Helper()
	got.PinnedBytes = 0
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s has\n%+v, want\n%+v", name, got, want)
	}
}

func TestStatsLeaveOutTheHandshake(t *testing.T) {
	config := qp.Config{UserData: make([]byte, 5000)}
	client, server := pair(t, config, config)
	a, b := testbed.Pair(t)
	shaken, _ := shake(t, a, b, config, config)
	expect.OK(t, errors.Join(shaken[0].err, shaken[1].err))
	for name, conn := range map[string]*qp.Conn{"Dial": client, "Accept": server, "Handshake": shaken[0].conn} {
		wantStats(t, "the connection from "+name, conn.Stats(), qp.Stats{Conns: 1})
	}
}

func TestStatsCountEveryOperation(t *testing.T) {
	ctx := testbed.Context(t)
	client, server := pair(t, qp.Config{}, qp.Config{})
	remote := alloc(t, server.PD(), 4096, uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RemoteAtomic).Remote()
	own := alloc(t, client.PD(), 4096, uverbs.LocalWrite)
	registered, plain := own.Bytes(), make([]byte, 4096)

	expect.OK(t, errors.Join(client.Send(ctx, plain[:10]), client.Send(ctx, plain[:200]), client.SendImm(ctx, registered[:3000], 1)))
	expect.OK(t, errors.Join(client.Write(ctx, remote, plain[:8]), client.WriteImm(ctx, remote, plain[:400], 2), client.Write(ctx, remote, registered[:1000])))
	expect.OK(t, errors.Join(client.Read(ctx, remote, plain[:50]), client.Read(ctx, remote, registered[:700])))
	_, err := client.FetchAdd(ctx, remote, 1)
	expect.OK(t, err)
	write := work.Send{Op: work.OpWrite, Remote: remote, Local: []work.SGE{own.Slice(0, 20), own.Slice(100, 130)}}
	expect.OK(t, errors.Join(client.Do(ctx, write, write), client.Shutdown(ctx)))
	for err == nil {
		_, err = server.Recv(ctx, plain)
	}
	expect.Error(t, err, io.EOF)

	wantStats(t, "the client", client.Stats(), qp.Stats{
		Conns: 1, Sends: 3, BytesSent: 3210, Writes: 5, BytesWritten: 1508, Reads: 2, BytesRead: 750, Atomics: 1,
		CopiedBytes: 10 + 200 + 8 + 400 + 50, ZeroCopyBytes: 3000 + 1000 + 700 + 2*50,
	})
	wantStats(t, "the server", server.Stats(), qp.Stats{Conns: 1, Receives: 4, BytesReceived: 3210, CopiedBytes: 3210})
}

func TestStatsCountThePiecesOfALongTransfer(t *testing.T) {
	const size = 300 << 10
	ctx := testbed.Context(t)
	client, server := pair(t, qp.Config{}, qp.Config{})
	remote := alloc(t, server.PD(), size, uverbs.RemoteRead|uverbs.RemoteWrite).Remote()
	expect.OK(t, errors.Join(client.Write(ctx, remote, make([]byte, size)), client.Read(ctx, remote, make([]byte, size))))
	if s := client.Stats(); s.Writes < 2 || s.BytesWritten != size || s.BytesRead != size || s.CopiedBytes != 2*size || s.ZeroCopyBytes != 0 {
		t.Errorf("got %+v, want %d bytes copied each way, in several requests", s, size)
	}
}

func TestStatsCountReceivesWithoutACopy(t *testing.T) {
	ctx := testbed.Context(t)
	client, server := pair(t, qp.Config{}, qp.Config{DirectRecv: true})
	sent := background(func() error {
		return errors.Join(client.Send(ctx, make([]byte, 100)), client.Send(ctx, make([]byte, 30)))
	})
	for _, p := range [][]byte{alloc(t, server.PD(), 128, uverbs.LocalWrite).Bytes(), make([]byte, 128)} {
		_, err := server.Recv(ctx, p)
		expect.OK(t, err)
	}
	expect.OK(t, sent())
	wantStats(t, "the server", server.Stats(), qp.Stats{Conns: 1, Receives: 2, BytesReceived: 130, ZeroCopyBytes: 100, CopiedBytes: 30})
}

func TestCreditStallRunsOnlyWhileAMessageWaits(t *testing.T) {
	ctx := testbed.Context(t)
	for name, send := range map[string]func(*qp.Conn) error{
		"Send": func(c *qp.Conn) error { return c.Send(ctx, []byte("next")) },
		"Start": func(c *qp.Conn) error {
			op, err := c.Start(work.Send{Op: work.OpSend, Inline: []byte("next")})
			if err != nil {
				return err
			}
			return op.Wait(ctx)
		},
	} {
		client, server := pair(t, qp.Config{}, qp.Config{RecvDepth: 2})
		for range 2 {
			expect.OK(t, client.Send(ctx, []byte("first")))
		}
		before := client.Stats().CreditStall
		sent := background(func() error { return send(client) })
		testbed.Await(t, name+" to stall", func() bool { return client.Stats().CreditStall > before })
		for _, text := range []string{"first", "first", "next"} {
			wantText(t, server, text)
		}
		expect.OK(t, sent())
		stalled := client.Stats().CreditStall
		expect.OK(t, client.Shutdown(ctx))
		if later := client.Stats().CreditStall; later != stalled {
			t.Errorf("after %s, the stall grew from %v to %v while nothing waited", name, stalled, later)
		}
	}
}

func TestStatsCountErrorsByCause(t *testing.T) {
	ctx := testbed.Context(t)
	client, server := pair(t, qp.Config{}, qp.Config{})
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	_, err := client.Recv(cancelled, nil)
	expect.Error(t, err, context.Canceled)
	expect.Error(t, client.Send(ctx, make([]byte, 1<<20)), uverbs.ErrInvalid)
	expect.OK(t, server.Close())
	for range 2 {
		_, err = client.Recv(ctx, nil)
		expect.Error(t, err, qp.ErrPeerClosed)
	}
	expect.OK(t, client.Close())
	wantStats(t, "the client", client.Stats(), qp.Stats{Errors: map[string]uint64{"canceled": 1, "invalid": 1, "peer_closed": 2}})
}

func TestSumsKeepWhatIsClosed(t *testing.T) {
	ctx, before := testbed.Context(t), qp.TotalStats()
	a, b := testbed.Pair(t)
	domain := newDomain(t, b, qp.DomainConfig{})
	listener := listen(t, b, qp.Config{Domain: domain, Accept: func(_ context.Context, r *qp.Request) ([]byte, error) {
		if len(r.UserData) > 0 {
			return nil, errors.New("not you")
		}
		return nil, nil
	}})
	_, err := qp.Dial(ctx, listener.Addr().String(), on(a, qp.Config{UserData: []byte("stranger")}))
	expect.Error(t, err, uverbs.ErrRejected)
	testbed.Await(t, "the failed handshake", func() bool { return domain.Stats().FailedHandshakes != nil })

	var clients [2]*qp.Conn
	for i := range clients {
		clients[i], _ = dial(t, a, listener, qp.Config{})
		expect.OK(t, clients[i].Send(ctx, make([]byte, 100)))
		delivery, err := domain.Recv(ctx)
		expect.OK(t, err)
		delivery.Release()
		if i == 0 {
			expect.OK(t, delivery.Conn.Close())
		}
	}
	want := qp.Stats{Conns: 1, Receives: 2, BytesReceived: 200, ZeroCopyBytes: 200, FailedHandshakes: map[string]uint64{"rejected": 1}}
	wantStats(t, "the listener", listener.Stats(), want)
	wantStats(t, "the domain", domain.Stats(), want)

	pinned := domain.Stats().PinnedBytes
	alloc(t, domain.PD(), 8192, uverbs.LocalWrite)
	if grown := domain.Stats().PinnedBytes - pinned; pinned < 64*32<<10 || grown != 8192 {
		t.Errorf("the domain pins %d bytes, and %d more for a region of 8192", pinned, grown)
	}
	wantPinned := pinned + 8192 + clients[0].Stats().PinnedBytes + clients[1].Stats().PinnedBytes
	if got := qp.TotalStats().PinnedBytes - before.PinnedBytes; got != wantPinned {
		t.Errorf("the process pins %d bytes more, want %d", got, wantPinned)
	}

	expect.OK(t, errors.Join(domain.Close(), clients[0].Close(), clients[1].Close()))
	after := qp.TotalStats()
	if after.Conns != before.Conns || after.PinnedBytes != before.PinnedBytes || after.BytesSent != before.BytesSent+200 ||
		after.BytesReceived != before.BytesReceived+200 || after.FailedHandshakes["rejected"] != before.FailedHandshakes["rejected"]+2 {
		t.Errorf("the process went from\n%+v to\n%+v", before, after)
	}
	clear(after.FailedHandshakes)
	if maps.Equal(qp.TotalStats().FailedHandshakes, after.FailedHandshakes) {
		t.Error("a snapshot shares its map with the counters")
	}
}

func TestCallsThatTheProgramEndsByClosingAreNoErrors(t *testing.T) {
	ctx := testbed.Context(t)
	client, _ := pair(t, qp.Config{}, qp.Config{})
	received := background(func() error {
		_, err := client.Recv(ctx, nil)
		return err
	})
	expect.OK(t, client.Close())
	expect.Error(t, received(), uverbs.ErrClosed)
	expect.Error(t, client.Send(ctx, nil), uverbs.ErrClosed)
	wantStats(t, "the client", client.Stats(), qp.Stats{})
}

func TestGaugesReturnWhenTheDeviceIsClosedFirst(t *testing.T) {
	before := qp.TotalStats()
	device := rdmatest.NewFabric(t).NewDevice(netip.MustParseAddr("10.0.0.1"))
	domain, err := qp.NewDomain(device, qp.DomainConfig{})
	expect.OK(t, err)
	_, err = qp.Loopback(qp.Config{Domain: domain})
	expect.OK(t, err)
	conn, err := qp.Loopback(qp.Config{Device: device})
	expect.OK(t, err)
	_, _, _ = device.Close(), domain.Close(), conn.Close() // only the gauges matter here
	if after := qp.TotalStats(); after.Conns != before.Conns || after.PinnedBytes != before.PinnedBytes {
		t.Errorf("the process went from\n%+v to\n%+v", before, after)
	}
}

func TestAHandshakeInAClosedDomainCountsInTheProcess(t *testing.T) {
	a, b := testbed.Pair(t)
	domain, listener := newDomain(t, a, qp.DomainConfig{}), listen(t, b, qp.Config{})
	expect.OK(t, domain.Close())
	before := qp.TotalStats().FailedHandshakes["closed"]
	_, err := qp.Dial(testbed.Context(t), listener.Addr().String(), qp.Config{Domain: domain})
	expect.Error(t, err, uverbs.ErrClosed)
	if own, all := domain.Stats().FailedHandshakes["closed"], qp.TotalStats().FailedHandshakes["closed"]-before; own != 1 || all != 1 {
		t.Errorf("the domain counts %d failed handshakes and the process %d, want 1", own, all)
	}
}
