package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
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
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// withVirtualClock runs a test for every layer, on in-process devices. It can wait for seconds, and for every goroutine to park.
func withVirtualClock(t *testing.T, test func(t *testing.T, l layer, a, b *testbed.Node)) {
	needInProcess(t)
	inEveryLayer(t, func(t *testing.T, l layer) {
		synctest.Test(t, func(t *testing.T) {
			nodes := testbed.InProcess(t, 2)
			test(t, l, nodes[0], nodes[1])
		})
	})
}

// onAnyDevice is withVirtualClock that takes real devices, and the real clock, where there are any. The layers then run at once.
func onAnyDevice(t *testing.T, test func(t *testing.T, l layer, a, b *testbed.Node)) {
	if !testbed.Real() {
		withVirtualClock(t, test)
		return
	}
	var running sync.WaitGroup
	for _, l := range layers {
		running.Go(func() {
			t.Run(l.name, func(t *testing.T) {
				a, b := testbed.Pair(t)
				test(t, l, a, b)
			})
		})
	}
	running.Wait()
}

// letPark gives waiting calls the time to stop polling. On the real clock it may fall short, which only tests another order.
func letPark() { time.Sleep(20 * time.Millisecond) }

func TestNoDevice(t *testing.T) {
	if devices, _ := uverbs.Devices(); len(devices) > 0 {
		t.Skip("this machine has a device")
	}
	inEveryLayer(t, func(t *testing.T, l layer) {
		nowhere := end{addr: netip.IPv6Loopback()}
		_, err := l.connect(t, nowhere, nowhere)
		if !errors.Is(err, uverbs.ErrUnsupported) || runtime.GOOS == "linux" {
			expect.Error(t, err, uverbs.ErrNoDevice)
		}
	})
}

func TestLinkLocalAddressNeedsItsZone(t *testing.T) {
	onAnyDevice(t, func(t *testing.T, l layer, a, b *testbed.Node) {
		from, to := linkLocal(t, a), linkLocal(t, b)
		l.open(t, from, to)
		to.addr = to.addr.WithZone("")
		_, err := l.connect(t, from, to)
		expect.Error(t, err, uverbs.ErrInvalid, "zone")
	})
}

func linkLocal(t *testing.T, node *testbed.Node) end {
	gids, err := node.Device.GIDs(0)
	expect.OK(t, err)
	for _, gid := range gids {
		if gid.Addr.IsLinkLocalUnicast() {
			return end{device: node.Device, addr: gid.Addr.WithZone(gid.Netdev)}
		}
	}
	t.Fatalf("%s has no link-local address", node.Name)
	return end{}
}

func TestUnreachablePeerIsNamed(t *testing.T) {
	if testbed.Real() {
		a, b := testbed.Pair(t)
		testbed.Cut(t, a, b) // once for all layers
	}
	onAnyDevice(t, func(t *testing.T, l layer, a, b *testbed.Node) {
		if !testbed.Real() {
			testbed.Cut(t, a, b)
		}
		says := []string{"from " + a.Addr.String() + " on " + a.Device.Info().Netdev, "4791", b.Addr.String()}
		// The deadline must fall after the request has left, and how long that takes depends on the machine.
		var err error
		from := on(a)
		for from.patience = 250 * time.Millisecond; from.patience < time.Minute; from.patience *= 2 {
			if _, err = l.connect(t, from, on(b)); !errors.Is(err, context.DeadlineExceeded) || strings.Contains(err.Error(), "4791") {
				break
			}
		}
		expect.Error(t, err, context.DeadlineExceeded, says...)
	})
}

func TestMemlockIsExplained(t *testing.T) {
	withVirtualClock(t, func(t *testing.T, l layer, a, b *testbed.Node) {
		a.System.(*sim.Device).SetLockLimit(4096)
		_, err := l.connect(t, on(a), on(b))
		expect.Error(t, err, uverbs.ErrMemlock, "4096", "ulimit -l")
	})
}

func TestAbandonedReceiveLeavesItsBufferAlone(t *testing.T) {
	onAnyDevice(t, func(t *testing.T, l layer, a, b *testbed.Node) {
		p, abandoned := l.open(t, on(a), on(b)), make([]byte, len(greeting))
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		if err := p.recv(ctx, abandoned); err == nil {
			t.Fatal("it received what nobody sent")
		}
		runtime.GC()
		expect.OK(t, p.carry(t, greeting))
		if !bytes.Equal(abandoned, make([]byte, len(greeting))) {
			t.Error("the message also went into the abandoned buffer")
		}
	})
}

func TestLateReceiveIsServedAtOnce(t *testing.T) {
	onAnyDevice(t, func(t *testing.T, l layer, a, b *testbed.Node) {
		p, got := l.open(t, on(a), on(b)), make([]byte, len(greeting))
		sent := background(func() error { return p.send(greeting) })
		time.Sleep(5 * time.Millisecond)
		start := time.Now()
		expect.OK(t, errors.Join(p.recv(testbed.Context(t), got), sent()))
		if testbed.Check(t, got, 1); !testbed.Real() && time.Since(start) > 2*time.Millisecond {
			t.Errorf("it took %v of virtual time", time.Since(start))
		}
	})
}

func TestCloseWakesAParkedReceive(t *testing.T) {
	onAnyDevice(t, func(t *testing.T, l layer, a, b *testbed.Node) {
		p := l.open(t, on(a), on(b))
		received := p.await(t)
		letPark()
		expect.OK(t, p.reader.Close())
		expect.Error(t, received(), l.closed)
	})
}

// The fabric, or in a guest TestMain, fails the test if anything is left.
func TestCloseInEveryOrderTwice(t *testing.T) {
	// The orders run at once, since on the real clock some wait for a peer's retries to run out.
	var running sync.WaitGroup
	orders := [][3]int{{0, 1, 2}, {2, 1, 0}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}}
	if testbed.Real() && !*everyCall {
		orders = orders[:2]
	}
	for _, order := range orders {
		running.Go(func() { t.Run(fmt.Sprint(order), func(t *testing.T) { closeInOrder(t, order) }) })
	}
	running.Wait()
}

func closeInOrder(t *testing.T, order [3]int) {
	onAnyDevice(t, func(t *testing.T, l layer, a, b *testbed.Node) {
		p := l.open(t, on(a), on(b))
		closers := [...]func() error{p.sender.Close, p.reader.Close, b.Device.Close}
		for _, i := range order {
			// A sender whose peer has lost its device cannot deliver the end of its data.
			if err := closers[i](); ignore(ignore(err, cm.ErrDisconnected), work.StatusRetryExceeded) != nil {
				t.Errorf("Close %d: %v", i, err)
			}
			expect.OK(t, ignore(closers[i](), l.closed))
		}
	})
}

func TestUnpluggedDeviceFailsBothEnds(t *testing.T) {
	withVirtualClock(t, func(t *testing.T, l layer, a, b *testbed.Node) {
		p := l.open(t, on(a), on(b))
		received := p.await(t)
		synctest.Wait()
		b.System.(*sim.Device).Unplug()
		expect.Error(t, received(), uverbs.ErrDeviceLost)
		time.Sleep(5 * time.Second)
		expect.Error(t, p.send(greeting), work.StatusRetryExceeded, b.Addr.String())
	})
}

func TestCutLinkIsNoticedWhileIdle(t *testing.T) {
	withVirtualClock(t, func(t *testing.T, l layer, a, b *testbed.Node) {
		p := l.open(t, on(a), on(b))
		testbed.Cut(t, a, b)
		start := time.Now()
		expect.Error(t, p.await(t)(), work.StatusRetryExceeded, a.Addr.String(), "died", "link")
		if time.Since(start) > 5*time.Second {
			t.Errorf("it took %v of virtual time", time.Since(start))
		}
	})
}

func TestMoreWaitersThanProcessors(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	a, b := testbed.Pair(t)
	pipes := openAll(t, on(a), on(b))
	for _, processors := range []int{1, 2} {
		runtime.GOMAXPROCS(processors)
		carryAtOnce(t, pipes, 5)
	}
}

func carryAtOnce(t *testing.T, pipes []*pipe, rounds int) {
	var results []func() error
	for _, p := range pipes {
		results = append(results, background(func() (err error) {
			for i := 0; i < rounds && err == nil; i++ {
				err = p.carry(t, bulk[:8<<10])
			}
			return err
		}))
	}
	for _, result := range results {
		if err := result(); err != nil {
			t.Error(err)
		}
	}
}

// The in-process device counts packets, and fails a message that is cut for another MTU than the receiver's.
func TestSmallerMTUWinsFromEitherSide(t *testing.T) {
	const mtu, size = 256, 8 << 10
	for small := range 2 {
		withVirtualClock(t, func(t *testing.T, l layer, a, b *testbed.Node) {
			ends := [...]end{on(a), on(b)}
			ends[small].qp.MTU = mtu
			p := l.open(t, ends[0], ends[1])
			expect.OK(t, p.carry(t, bulk[:size]))
			counters, err := a.Device.Counters(0)
			if expect.OK(t, err); counters["sent_pkts"] < size/mtu {
				t.Errorf("%d bytes took %d packets", size, counters["sent_pkts"])
			}
			ends[small].qp.MTU = 1500
			_, err = l.connect(t, ends[0], ends[1])
			expect.Error(t, err, uverbs.ErrInvalid, "MTU is 1500")
		})
	}
}

func TestSocketsTellNoListenerFromARejection(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx, dialer, addr := testbed.Context(t), socket.Dialer{Device: a.Device}, on(b).newAddr()
	_, err := dialer.DialContext(ctx, "rdma", addr)
	expect.Error(t, err, syscall.ECONNREFUSED)
	_, err = socket.DialSender(ctx, "rdma", addr, socket.Config{Device: a.Device})
	expect.Error(t, err, syscall.ECONNREFUSED)

	_, err = keep((&socket.ListenConfig{Device: b.Device}).Listen(ctx, "rdma", addr))(t)
	expect.OK(t, err)
	if _, err = socket.DialSender(ctx, "rdma", addr, socket.Config{Device: a.Device}); err == nil || errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a listener of the wrong kind gave %v", err)
	}
}
