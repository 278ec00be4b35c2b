package transfer_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestClosingASegmentFailsOnlyItsBatches(t *testing.T) {
	for _, side := range []string{"local", "remote"} {
		t.Run(side, func(t *testing.T) {
			onEveryDevice(t, func(t *bed) {
				const size = 1 << 20
				r := t.newRig(size/4, transfer.Config{Window: 64 << 10})
				source, doomed := t.alloc(r.a, "", size), t.alloc(r.b, "doomed", size)
				remote := t.open(r.peer, "doomed")
				endless, bystander := r.peer.NewBatch(), r.writeAll()
				for range 10_000 {
					endless.Write(remote.Slice(0, size), source.Slice(0, size))
				}
				expect.OK(t, errors.Join(endless.Submit(), bystander.Submit()))
				closed := map[string]*transfer.Segment{"local": source, "remote": doomed}[side]
				expect.OK(t, closed.Close())
				testbed.Fill(closed.Bytes(), 7) // no device may touch it now
				expect.Error(t, endless.Wait(t.ctx), transfer.ErrNoSegment, "closed")
				expect.Error(t, t.run(endless), transfer.ErrNoSegment, "closed")
				expect.OK(t, bystander.Wait(t.ctx))
				testbed.Check(t, r.far.Bytes(), r.seed)
				testbed.Check(t, closed.Bytes(), 7)
				expect.OK(t, closed.Close())
			})
		})
	}
}

func TestANameCanBeRegisteredAgain(t *testing.T) {
	onEveryDevice(t, func(t *bed) {
		r := t.newRig(1000, transfer.Config{})
		_, err := r.b.Register("far", make([]byte, 1), 0)
		expect.Error(t, err, uverbs.ErrInvalid, "has a segment of that name")
		expect.OK(t, r.far.Close())
		_, err = r.peer.Open(t.ctx, "far")
		expect.Error(t, err, transfer.ErrNoSegment, `"far"`)

		r.far = t.alloc(r.b, "far", 1000)
		expect.Error(t, t.run(r.writeAll()), transfer.ErrNoSegment, "open it again")
		r.remote = t.open(r.peer, "far")
		r.complete(r.writeAll())
	})
}

// A device's refusal ends an RC queue pair, with the requests of other batches in it.
func TestARefusedRequestFailsItsBatchAlone(t *testing.T) {
	onEveryDevice(t, func(t *bed) {
		r := t.newRig(1<<20, transfer.Config{Window: 64 << 10})
		expect.OK(t, transfer.Deregister(t.alloc(r.b, "hollow", 100)))
		refused, bystander := r.peer.NewBatch(), r.writeAll()
		refused.Read(t.alloc(r.a, "", 100).Slice(0, 100), t.open(r.peer, "hollow").Slice(0, 100))
		refused.Notify(nil)
		expect.OK(t, errors.Join(bystander.Submit(), refused.Submit()))
		expect.Error(t, refused.Wait(t.ctx), transfer.ErrRefused, "remote access error")
		expect.OK(t, bystander.Wait(t.ctx))
		testbed.Check(t, r.far.Bytes(), r.seed)
		t.noNotification(r.b)
		r.complete(r.readAll())
	})
}

func TestAuthorizeDecidesWhoOpensWhat(t *testing.T) {
	bed := newBed(t, ordered)
	asked := make(chan string, 3)
	server := bed.newHost(1, transfer.Config{Authorize: func(_ context.Context, peer *transfer.Peer, name string) error {
		asked <- peer.String()
		if name != "public" {
			return errors.New("ask \x1b[31mnicely")
		}
		return nil
	}})
	bed.alloc(server, "public", 1)
	bed.alloc(server, "secret", 1)
	peer := bed.dial(bed.newHost(1, transfer.Config{}), server)
	bed.open(peer, "public")
	for _, name := range []string{"secret", "absent"} {
		_, err := peer.Open(bed.ctx, name)
		expect.Error(t, err, transfer.ErrRefused, "ask  [31mnicely")
	}
	if got, want := <-asked, peer.Conn().LocalAddr().String(); got != want {
		t.Errorf("the hook saw the peer %s, want %s", got, want)
	}
}

func TestBadSegments(t *testing.T) {
	bed := newBed(t, ordered)
	r := bed.newRig(1, transfer.Config{})
	check := func(phrase string) func(*transfer.Segment, error) {
		return func(_ *transfer.Segment, err error) {
			t.Helper()
			expect.Error(t, err, uverbs.ErrInvalid, phrase)
		}
	}
	check("needs at least one")(r.a.Register("x", nil, 0))
	check("the limit is 1024")(r.a.Register(strings.Repeat("x", 1025), make([]byte, 1), 0))
	check("unknown flags")(r.a.Register("x", make([]byte, 1), 1<<30))
	check("between 1 and")(r.a.Alloc("x", -1, transfer.AnyNode, 0))
	check("no NUMA node 999")(r.a.Alloc("x", 1, 999, 0))
	check("do not name any memory")(r.a.RegisterDeviceMemory("x", 0, 1, 0))
	check("make several")(bed.newHost(1, transfer.WithRegionsOf(transfer.Config{}, 12)).Register("x", make([]byte, 513<<12), 0))
	expect.Error(t, r.near.Prefer("nothing"), uverbs.ErrInvalid, "no device", r.a.devices[1].Name())
	expect.Error(t, r.near.Near("../x"), uverbs.ErrInvalid, "not a PCI address")
	_, err := r.peer.Open(bed.ctx, "")
	expect.Error(t, err, uverbs.ErrInvalid)
}

func TestPreferenceOfEitherSideChoosesTheRail(t *testing.T) {
	inProcess(t, func(t *bed) {
		for _, nearestOnly := range []bool{false, true} {
			size := map[bool]int{false: 10_000, true: 1 << 20}[nearestOnly]
			r := t.newRig(size, transfer.Config{Window: 64 << 10, NearestOnly: nearestOnly})
			expect.OK(t, r.near.Prefer(r.a.devices[1].Name()))
			r.complete(r.readAll())
			if bytesBy(r.peer, r.a.devices[1]) != uint64(size) {
				t.Errorf("the local segment prefers the second rail, and the rails are %+v", r.peer.Rails())
			}
			expect.OK(t, r.near.Prefer())
			for port, device := range r.b.devices {
				expect.OK(t, r.far.Prefer(device.Name()))
				t.open(r.peer, "far") // its answer follows the news
				before := bytesBy(r.peer, device)
				r.complete(r.readAll())
				if bytesBy(r.peer, device)-before != uint64(size) {
					t.Errorf("the peer's segment prefers rail %d, and the rails are %+v", port, r.peer.Rails())
				}
			}
			t.fabric.Unplug(r.b.devices[1])
			r.complete(r.readAll())
		}
	})
}
