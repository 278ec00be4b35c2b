package transfer_test

import (
	"errors"
	"io"
	"maps"
	"net"
	"net/netip"
	"reflect"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

type causes = map[string]uint64

func wantStats(t testing.TB, got, want transfer.Stats) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v,\nwant %+v", got, want)
	}
}

func TestStatsCountBatchesAndOutlastTheirPeer(t *testing.T) {
	onEveryDevice(t, func(t *bed) {
		r := t.newRig(1000, transfer.Config{})
		near, far := r.near.Slice(0, 1000), r.remote.Slice(0, 1000)
		b := r.peer.NewBatch()
		b.WritePages(far, []int{0, 1, 5}, near, []int{0, 1, 2}, 100)
		b.Read(r.near.Slice(900, 907), r.remote.Slice(900, 907))
		b.Notify(nil)
		expect.OK(t, errors.Join(t.run(b), t.run(b)))
		b.Write(far, near)
		expect.Error(t, b.Submit(), uverbs.ErrInvalid)
		_, err := r.peer.Open(t.ctx, "absent")
		expect.Error(t, err, transfer.ErrNoSegment)

		want := transfer.Stats{
			Peers: 1, Rails: 2, Batches: 2, Writes: 6, BytesWritten: 600, Reads: 2, BytesRead: 14, NotificationsSent: 2,
			Errors: causes{"invalid": 1, "no_segment": 1},
		}
		wantStats(t, r.peer.Stats(), want)
		if got := r.b.Stats(); got.Peers != 1 || got.NotificationsReceived != 2 || got.Batches != 0 {
			t.Errorf("the other side has %+v", got)
		}

		expect.OK(t, r.b.Close())
		<-r.peer.Done()
		expect.Error(t, r.peer.Err(), transfer.ErrPeerClosed)
		expect.Error(t, r.writeAll().Submit(), transfer.ErrPeerGone)
		expect.OK(t, r.a.Close())
		want.Peers, want.Rails, want.Errors["peer_gone"] = 0, 0, 1
		wantStats(t, r.peer.Stats(), want)
		wantStats(t, r.a.Stats(), want)
	})
}

// The fast path of Write and Read counts nothing, so the totals are worked out from where the direction changes.
func TestStatsSplitAnyBatchByDirection(t *testing.T) {
	r := newBed(t, ordered).newRig(4096, transfer.Config{})
	b, want := r.peer.NewBatch(), r.peer.Stats()
	rapid.Check(t, func(draw *rapid.T) {
		expect.OK(t, b.Reset())
		at := 0
		for range rapid.IntRange(0, 20).Draw(draw, "requests") {
			at += rapid.IntRange(0, 1).Draw(draw, "gap")
			size := rapid.IntRange(0, 3).Draw(draw, "size")
			near, far := r.near.Slice(at, at+size), r.remote.Slice(at, at+size)
			if rapid.Bool().Draw(draw, "read") {
				b.Read(near, far)
				want.Reads, want.BytesRead = want.Reads+1, want.BytesRead+uint64(size)
			} else {
				b.Write(far, near)
				want.Writes, want.BytesWritten = want.Writes+1, want.BytesWritten+uint64(size)
			}
			at += size
		}
		expect.OK(t, r.run(b))
		want.Batches++
		wantStats(t, r.peer.Stats(), want)
	})
}

func TestStatsShowARailFailureThatNoBatchReports(t *testing.T) {
	t.Parallel()
	for _, k := range []kind{ordered, unordered} {
		r := newBed(t, k).newRig(1<<20, smallWindow)
		r.cut(r.a, 0, r.b)
		r.complete(r.writeAll())
		got := r.a.Stats()
		if !maps.Equal(got.RailFailures, causes{"retry_exceeded": 1}) || !maps.Equal(got.RailFailures, r.peer.Stats().RailFailures) ||
			got.RetriedBytes == 0 || got.BytesWritten != 1<<20 || got.Errors != nil {
			t.Errorf("on %s: got %+v", k, got)
		}
		r.fabric.Unplug(r.b.devices[1])
		testbed.Await(t, "the second failure", func() bool { return r.a.Stats().RailFailures["port_down"] > 0 })
	}
}

func TestStatsNeverFallWhilePeersComeAndGo(t *testing.T) {
	r := newBed(t, ordered).newRig(10_000, transfer.Config{})
	var reader sync.WaitGroup
	reader.Go(func() {
		for last := r.a.Stats(); last.PinnedBytes > 0; { // until Close
			now := r.a.Stats()
			if now.BytesWritten < last.BytesWritten || now.NotificationsSent < last.NotificationsSent {
				t.Errorf("the counters went from %+v to %+v", last, now)
			}
			last = now
		}
	})
	const peers = 10
	for range peers {
		b := r.writeAll()
		b.Notify(nil)
		r.complete(b)
		expect.OK(t, r.peer.Close())
		r.peer = r.dial(r.a, r.b)
		r.remote = r.open(r.peer, "far")
	}
	expect.OK(t, r.a.Close())
	reader.Wait()
	wantStats(t, r.a.Stats(), transfer.Stats{Batches: peers, Writes: peers, BytesWritten: peers * 10_000, NotificationsSent: peers})
}

func TestStatsCountFailedHandshakesAndPeers(t *testing.T) {
	bed := newBed(t, ordered)
	server, client := bed.newHost(1, transfer.Config{MaxPeers: 1}), bed.newHost(1, transfer.Config{})
	stranger, err := net.Dial("tcp", server.address)
	expect.OK(t, err)
	_, err = io.WriteString(stranger, "GET / HTTP/1.0\r\n\r\n")
	expect.OK(t, err)
	defer stranger.Close()
	testbed.Await(t, "the stranger to be dropped", func() bool { return transfer.Peers(server.Engine) == 0 && server.Stats().FailedHandshakes != nil })

	peer := bed.dial(client, server)
	_, err = client.Dial(bed.ctx, server.address)
	expect.Error(t, err, transfer.ErrPeerGone, "MaxPeers")
	expect.OK(t, peer.Conn().Close())
	testbed.Await(t, "the peer to be missed", func() bool { return server.Stats().FailedPeers == 1 })
	if got := server.Stats(); !maps.Equal(got.FailedHandshakes, causes{"protocol": 1, "denied": 1}) || got.Peers != 0 {
		t.Errorf("the server has %+v", got)
	}
	if got := client.Stats().FailedHandshakes; !maps.Equal(got, causes{"peer_gone": 1}) {
		t.Errorf("the client has %v", got)
	}
}

func TestTotalStatsKeepClosedEngines(t *testing.T) {
	before := transfer.TotalStats()
	r := newBed(t, ordered).newRig(1000, transfer.Config{})
	r.complete(r.readAll())
	if got := transfer.TotalStats(); got.Peers-before.Peers != 2 || got.PinnedBytes-before.PinnedBytes != r.a.Stats().PinnedBytes+r.b.Stats().PinnedBytes {
		t.Errorf("the process had %+v,\nand now has %+v", before, got)
	}
	expect.OK(t, errors.Join(r.a.Close(), r.b.Close()))
	if got := transfer.TotalStats(); got.BytesRead-before.BytesRead != 1000 || got.Peers != before.Peers || got.PinnedBytes != before.PinnedBytes {
		t.Errorf("the process had %+v,\nand after Close has %+v", before, got)
	}
}

func TestTotalStatsCountWhatFailsAfterClose(t *testing.T) {
	r := newBed(t, ordered).newRig(1000, transfer.Config{})
	b := r.writeAll()
	expect.OK(t, r.a.Close())
	before := transfer.TotalStats()
	expect.Error(t, b.Submit(), uverbs.ErrClosed)
	_, err := r.a.Dial(r.ctx, r.b.address)
	expect.Error(t, err, uverbs.ErrClosed)
	if got := transfer.TotalStats(); got.Errors["closed"]-before.Errors["closed"] != 1 || got.FailedHandshakes["closed"]-before.FailedHandshakes["closed"] != 1 {
		t.Errorf("the process had %+v,\nand now has %+v", before, got)
	}
}

// The batch's error also says what is wrong with each rail, but that is not why it has failed.
func TestABatchThatCloseEndsIsNotBlamedOnAFailedRail(t *testing.T) {
	r := newBed(t, ordered).newRig(1000, transfer.Config{})
	r.fabric.Unplug(r.a.devices[0])
	testbed.Await(t, "the rail to fail", func() bool { return r.a.Stats().RailFailures != nil })
	b := r.peer.NewBatch()
	b.Notify(nil)
	for range 256 { // which fill the peer's queue, so that the next cannot end
		expect.OK(t, r.run(b))
	}
	expect.OK(t, b.Submit())
	expect.OK(t, r.peer.Close())
	err := b.Wait(r.ctx)
	expect.Error(t, err, uverbs.ErrClosed)
	expect.Error(t, err, uverbs.ErrDeviceLost)
	if got := r.a.Stats().Errors; !maps.Equal(got, causes{"closed": 1}) {
		t.Errorf("got %v", got)
	}
}

func TestUncollectedNotificationsAreACreditStall(t *testing.T) {
	if testbed.Real() {
		t.Skip("it needs the clock of a synctest bubble")
	}
	synctest.Test(t, func(t *testing.T) {
		const window = 256
		fabric := rdmatest.NewFabric(t)
		near, far := net.Pipe()
		peers, errs := make([]*transfer.Peer, 2), make([]error, 2)
		var wg sync.WaitGroup
		for i, conn := range []net.Conn{near, far} {
			engine, err := transfer.New(transfer.Config{Devices: []*uverbs.Device{fabric.NewDevice(netip.AddrFrom4([4]byte{10, 0, 0, byte(1 + i)}))}})
			expect.OK(t, err)
			defer engine.Close()
			wg.Go(func() { peers[i], errs[i] = engine.Attach(t.Context(), conn) })
		}
		wg.Wait()
		expect.OK(t, errors.Join(errs...))
		b := peers[0].NewBatch()
		b.Notify(nil)
		for range window {
			expect.OK(t, errors.Join(b.Submit(), b.Wait(t.Context())))
		}
		time.Sleep(time.Second) // nothing waits yet
		expect.OK(t, b.Submit())
		time.Sleep(3 * time.Second)
		during := peers[0].Stats().CreditStall
		expect.OK(t, b.Cancel(t.Context()))
		time.Sleep(time.Second)
		if after := peers[0].Stats(); during != 3*time.Second || after.CreditStall != during || after.Errors["canceled"] != 1 {
			t.Errorf("the stall is %v while it lasts, and afterwards the counters are %+v", during, after)
		}
	})
}
