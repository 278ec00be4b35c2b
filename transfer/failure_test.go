package transfer_test

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var smallWindow = transfer.Config{Window: 64 << 10}

func awaitRail(t *testing.T, peer *transfer.Peer, local, remote *uverbs.Device) {
	t.Helper()
	testbed.Await(t, "the rail to come up", func() bool { return isUp(peer, local, remote) })
}

func isUp(peer *transfer.Peer, local, remote *uverbs.Device) bool {
	return slices.ContainsFunc(railsUp(peer), func(r transfer.Rail) bool { return r.Local == local.Name() && r.Remote == remote.Name() })
}

func TestACutRailHandsOverItsWorkAndReturns(t *testing.T) {
	inProcess(t, func(t *bed) {
		r := t.newRig(1<<20, smallWindow)
		heal := t.cut(r.a, 0, r.b)
		b := r.writeAll()
		b.Notify(nil)
		r.complete(b)
		t.notification(r.b)
		t.noNotification(r.b)
		r.complete(r.readAll())
		expect.Error(t, r.peer.Rails()[0].Err, work.StatusRetryExceeded)

		heal()
		awaitRail(t.T, r.peer, r.a.devices[0], r.b.devices[0])
		r.complete(r.readAll())
		if bytesBy(r.peer, r.a.devices[0]) == 0 {
			t.Errorf("the first rail is not used again: %+v", r.peer.Rails())
		}
	})
}

func TestCrossedCablesAreFound(t *testing.T) {
	inProcess(t, func(t *bed) {
		a, b := t.newHost(2, smallWindow), t.newHost(2, smallWindow)
		for port := range 2 {
			t.fabric.Partition(a.addrs[port], b.addrs[port])
		}
		peer := t.dial(a, b)
		awaitRail(t.T, peer, a.devices[0], b.devices[1])
		awaitRail(t.T, peer, a.devices[1], b.devices[0])
	})
}

func TestUnequalHostsUseAllTheirPorts(t *testing.T) {
	inProcess(t, func(t *bed) {
		small, large := t.newHost(1, smallWindow), t.newHost(3, smallWindow)
		out, back := t.dial(small, large), t.dial(large, small)
		for _, device := range large.devices {
			awaitRail(t.T, out, small.devices[0], device)
			awaitRail(t.T, back, device, small.devices[0])
		}
	})
}

func TestALostDeviceIsOpenedAgain(t *testing.T) {
	for _, side := range []string{"local", "remote"} {
		t.Run(side, func(t *testing.T) {
			inProcess(t, func(t *bed) {
				plugged := make(chan *uverbs.Device, 1)
				r := t.newRig(1<<20, transfer.WithReopen(smallWindow, func(string) (*uverbs.Device, error) {
					select {
					case device := <-plugged:
						return device, nil
					default:
						return nil, uverbs.ErrNoDevice
					}
				}))
				h := map[string]*host{"local": r.a, "remote": r.b}[side]
				b := r.writeAll()
				expect.OK(t, b.Submit())
				t.fabric.Unplug(h.devices[0])
				expect.OK(t, b.Wait(t.ctx))
				testbed.Check(t, r.far.Bytes(), r.seed)
				testbed.Await(t, "the loss to show", func() bool { return strings.Contains(fmt.Sprint(r.peer.Rails()[0].Err), "device lost") })
				// A segment from the time between must get keys too.
				expect.OK(t, r.far.Close())
				r.far = t.alloc(r.b, "far", r.far.Len())
				r.remote = t.open(r.peer, "far")

				plugged <- t.newDevice(h.addrs[0])
				awaitRail(t.T, r.peer, r.a.devices[0], r.b.devices[0])
				t.fabric.Unplug(h.devices[1])
				r.complete(r.writeAll())
				r.complete(r.readAll())
			})
		})
	}
}

func TestLosingTheLastRailFailsEveryBatch(t *testing.T) {
	inProcess(t, func(t *bed) {
		r := t.newRig(1<<20, smallWindow)
		heal := r.stall()
		first, second := r.writeAll(), r.peer.NewBatch()
		first.Notify(nil)
		second.Read(t.alloc(r.a, "", 1).Slice(0, 1), r.remote.Slice(0, 1))
		expect.OK(t, errors.Join(first.Submit(), second.Submit()))
		for _, b := range []*transfer.Batch{first, second} {
			expect.Error(t, b.Wait(t.ctx), transfer.ErrNoRail, r.a.devices[0].Name(), r.a.devices[1].Name(), "retries exceeded")
		}
		t.noNotification(r.b)
		heal()
		testbed.Await(t, "a batch to succeed", func() bool { return t.run(first) == nil })
		testbed.Check(t, r.far.Bytes(), r.seed)
	})
}

func TestDialExplainsAnUnreachablePeer(t *testing.T) {
	inProcess(t, func(t *bed) {
		a, b := t.newHost(1, smallWindow), t.newHost(1, smallWindow)
		t.cut(a, 0, b)
		_, err := a.Dial(t.ctx, b.address)
		expect.Error(t, err, transfer.ErrNoRail, a.devices[0].Name()+" to "+b.devices[0].Name(), "does not answer")

		t.kind = map[kind]kind{ordered: unordered, unordered: ordered, readOnly: ordered}[t.kind]
		_, err = a.Dial(t.ctx, t.newHost(1, smallWindow).address)
		expect.Error(t, err, transfer.ErrNoRail, "same kind of fabric")
	})
}

func TestAPeerThatGoesFailsEveryBatch(t *testing.T) {
	for how, test := range map[string]struct {
		leave  func(*rig) error
		want   error
		phrase string
	}{
		"it closes":       {func(r *rig) error { return r.b.Close() }, transfer.ErrPeerGone, "engine is closed"},
		"we close it":     {func(r *rig) error { return r.peer.Close() }, uverbs.ErrClosed, "peer was closed"},
		"we close":        {func(r *rig) error { return r.a.Close() }, uverbs.ErrClosed, "engine is closed"},
		"the stream ends": {func(r *rig) error { return r.peer.Conn().Close() }, transfer.ErrPeerGone, "closed network connection"},
	} {
		t.Run(how, func(t *testing.T) {
			onEveryDevice(t, func(t *bed) {
				r := t.newRig(1<<20, smallWindow)
				b := r.writeAll()
				for range 10_000 {
					b.Write(r.remote.Slice(0, 1<<20), r.near.Slice(0, 1<<20))
				}
				expect.OK(t, b.Submit())
				expect.OK(t, test.leave(r))
				expect.Error(t, b.Wait(t.ctx), test.want, test.phrase)
				<-r.peer.Done()
				expect.Error(t, r.peer.Err(), test.want)
				expect.Error(t, b.Submit(), test.want)
				_, err := r.peer.Open(t.ctx, "far")
				expect.Error(t, err, test.want)
			})
		})
	}
}

// On SRD, closing a target for one peer's sake interrupts those that share it.
func TestManyPeersShareQueuePairsAndSurviveEachOther(t *testing.T) {
	t.Parallel()
	const peers, size = 40, 100_000
	bed := newBed(t, unordered)
	client, server := bed.newHost(1, smallWindow), bed.newHost(1, smallWindow)
	source, sink := bed.alloc(client, "", size), bed.alloc(server, "sink", peers*size)
	testbed.Fill(source.Bytes(), 1)
	var all []*transfer.Peer
	var batches []*transfer.Batch
	for i := range peers {
		peer := bed.dial(client, server)
		b := peer.NewBatch()
		b.Write(bed.open(peer, "sink").Slice(i*size, (i+1)*size), source.Slice(0, size))
		all, batches = append(all, peer), append(batches, b)
	}
	if sending, serving := transfer.QueuePairs(client.Engine), transfer.QueuePairs(server.Engine); sending != 3 || serving != 16 {
		t.Errorf("%d peers take %d queue pairs to send and %d to serve, want 3 and 16", peers, sending, serving)
	}
	const victims = 16
	for _, b := range batches {
		expect.OK(t, b.Submit())
	}
	for _, peer := range all[:victims] {
		expect.OK(t, peer.Conn().Close())
		<-peer.Done()
	}
	for i := victims; i < peers; i++ {
		expect.OK(t, batches[i].Wait(bed.ctx))
		expect.OK(t, bed.run(batches[i]))
		testbed.Check(t, sink.Bytes()[i*size:][:size], 1)
	}
}

// Of three rails, two are cut and healed at random. The receiver reuses memory as soon as it is notified, so a late write would show.
func TestRailsFailAndHealAtRandom(t *testing.T) {
	for seed := range uint64(*seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { inProcess(t, func(t *bed) { failAndHeal(t, seed) }) })
	}
}

var seeds = flag.Int("seeds", 2, "run TestRailsFailAndHealAtRandom with `N` seeds")

func failAndHeal(t *bed, seed uint64) {
	const senders, size, pageSize = 3, 256 << 10, 4096
	a, b := t.newHost(3, smallWindow), t.newHost(3, smallWindow)
	peer := t.dial(a, b)
	awaitRails(t.T, peer, 3)
	far := t.alloc(b, "far", senders*size)
	remote := t.open(peer, "far")

	stop, verified := make(chan struct{}), make([]chan uint64, senders)
	var wg sync.WaitGroup
	for sender := range senders {
		verified[sender] = make(chan uint64, 1)
		near, there := t.alloc(a, "", size), remote.Slice(sender*size, (sender+1)*size)
		wg.Go(func() {
			random, batch := rand.New(rand.NewPCG(seed, uint64(sender))), peer.NewBatch()
			for round := uint64(0); !isClosed(stop); round++ {
				pages := random.Perm(size / pageSize)
				testbed.Fill(near.Bytes(), round)
				batch.WritePages(there, pages, near.Slice(0, size), pages, pageSize)
				batch.Notify(binary.BigEndian.AppendUint64([]byte{byte(sender)}, round))
				if err := errors.Join(t.run(batch), batch.Reset()); err != nil {
					t.Error(err)
					return
				}
				if got := <-verified[sender]; got != round {
					t.Errorf("sender %d: got notification %d, want %d", sender, got, round)
				}
				batch.ReadPages(near.Slice(0, size), pages, there, pages, pageSize)
				if err := errors.Join(t.run(batch), batch.Reset()); err != nil {
					t.Error(err)
					return
				}
				testbed.Check(t, near.Bytes(), ^round)
			}
		})
	}
	collecting, cancel := context.WithCancel(t.ctx)
	var collector sync.WaitGroup
	collector.Go(func() {
		for n, err := b.Notification(collecting); err == nil; n, err = b.Notification(collecting) {
			sender, round := int(n.Data[0]), binary.BigEndian.Uint64(n.Data[1:])
			testbed.Check(t, far.Bytes()[sender*size:][:size], round)
			testbed.Fill(far.Bytes()[sender*size:][:size], ^round)
			verified[sender] <- round
		}
	})

	random := rand.New(rand.NewPCG(seed, senders))
	for range 3 {
		port := random.IntN(2)
		awaitRail(t.T, peer, a.devices[port], b.devices[port])
		here, there := a, b
		if random.IntN(2) == 0 {
			here, there = b, a
		}
		brief, heal := t.cut(here, 1-port, there), t.cut(here, port, there)
		time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
		brief()
		testbed.Await(t, "the cut to fail its rail", func() bool { return t.Failed() || !isUp(peer, a.devices[port], b.devices[port]) })
		time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
		heal()
	}
	close(stop)
	wg.Wait()
	cancel()
	collector.Wait()
	for sender, extra := range verified {
		if len(extra) > 0 {
			t.Errorf("sender %d: notification %d came twice", sender, <-extra)
		}
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestABatchOutlivesManyRailsThatDiedUnnoticed(t *testing.T) {
	t.Parallel()
	const ports = 14
	bed := newBed(t, ordered)
	r := &rig{bed: bed, a: bed.newHost(ports, smallWindow), b: bed.newHost(ports, smallWindow)}
	r.near, r.far, r.peer = bed.alloc(r.a, "", 1), bed.alloc(r.b, "far", 1), bed.dial(r.a, r.b)
	r.remote = bed.open(r.peer, "far")
	awaitRails(t, r.peer, ports)
	var cut []string
	for port := range ports - 1 {
		bed.cut(r.a, port, r.b)
		cut = append(cut, r.a.devices[port].Name())
	}
	expect.OK(t, r.near.Prefer(cut...)) // so the one request meets each of them in turn
	r.complete(r.writeAll())
}

func TestCancelSaysIfThePeerCouldNotConfirm(t *testing.T) {
	inProcess(t, func(t *bed) {
		r := t.newRig(1<<20, patient(smallWindow))
		b := r.writeAll()
		r.stall()
		expect.OK(t, b.Submit())
		expired, cancel := context.WithCancel(t.ctx)
		cancel()
		expect.Error(t, b.Cancel(expired), context.Canceled)
		expect.OK(t, r.peer.Conn().Close())
		expect.Error(t, b.Cancel(t.ctx), transfer.ErrPeerGone, "canceled", "may still land")
	})
}

func TestRegisterNeedsADevice(t *testing.T) {
	bed := newBed(t, ordered)
	h := bed.newHost(1, smallWindow)
	bed.fabric.Unplug(h.devices[0])
	testbed.Await(t, "Register to fail", func() bool {
		_, err := h.Register("", make([]byte, 1), 0)
		return errors.Is(err, uverbs.ErrDeviceLost)
	})
}
