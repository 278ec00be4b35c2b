package transfer_test

import (
	"strconv"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestNotificationFollowsTheData(t *testing.T) {
	onEveryDevice(t, func(t *bed) {
		r := t.newRig(500_000, transfer.Config{Window: 64 << 10})
		for _, size := range []int{0, 1, transfer.MaxNotification} {
			b, note := r.writeAll(), testbed.Pattern(size, 9)
			b.Notify(note)
			clear(note)
			expect.OK(t, b.Submit())
			n := t.notification(r.b)
			testbed.Check(t, r.far.Bytes(), r.seed)
			testbed.Check(t, n.Data, 9)
			if len(n.Data) != size {
				t.Errorf("the notification has %d bytes, want %d", len(n.Data), size)
			}
			expect.OK(t, b.Wait(t.ctx))
		}
		t.noNotification(r.b)
	})
}

func TestASlowCollectorHoldsBackOnlyItsSender(t *testing.T) {
	const window, count = 256, 700
	r := newBed(t, ordered).newRig(1, transfer.Config{})
	var batches []*transfer.Batch
	for i := range count {
		b := r.peer.NewBatch()
		b.Notify([]byte(strconv.Itoa(i)))
		expect.OK(t, b.Submit())
		batches = append(batches, b)
	}
	expect.OK(t, batches[window-1].Wait(r.ctx))
	r.complete(r.writeAll())
	other := r.dial(r.a, r.b).NewBatch()
	other.Notify([]byte("other"))
	expect.OK(t, r.run(other))
	expect.OK(t, batches[window].Cancel(r.ctx))
	expect.Error(t, batches[window].Wait(r.ctx), transfer.ErrCanceled)

	for i := range count {
		want := strconv.Itoa(i)
		if i == window {
			want = "other"
		}
		if got := r.notification(r.b).Data; string(got) != want {
			t.Fatalf("got the notification %q, want %q", got, want)
		}
	}
	expect.OK(t, batches[count-1].Wait(r.ctx))
}

func TestTheSenderSucceedsIfTheReceiverLeavesAtOnce(t *testing.T) {
	bed := newBed(t, ordered)
	for range 20 {
		a, b := bed.newHost(1, transfer.Config{}), bed.newHost(1, transfer.Config{})
		batch := bed.dial(a, b).NewBatch()
		batch.Notify(nil)
		expect.OK(t, batch.Submit())
		bed.notification(b)
		expect.OK(t, b.Close())
		expect.OK(t, batch.Wait(bed.ctx))
		_, err := b.Notification(bed.ctx)
		expect.Error(t, err, uverbs.ErrClosed)
	}
}

func TestUncollectedNotificationsCountAgainstMaxPeers(t *testing.T) {
	bed := newBed(t, ordered)
	a, b := bed.newHost(1, transfer.Config{}), bed.newHost(1, transfer.Config{MaxPeers: 1})
	peer := bed.dial(a, b)
	batch := peer.NewBatch()
	batch.Notify([]byte("last words"))
	expect.OK(t, bed.run(batch))
	expect.OK(t, peer.Close())
	_, err := a.Dial(bed.ctx, b.address)
	expect.Error(t, err, transfer.ErrPeerGone, "MaxPeers of 1")
	<-bed.notification(b).From.Done()
	bed.dial(a, b)
}
