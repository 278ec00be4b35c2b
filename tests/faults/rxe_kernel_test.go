//go:build kernel && linux

package faults

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func needRxe(t *testing.T) (a, b *testbed.Node) {
	t.Helper()
	a, b = testbed.Pair(t)
	if a.Device.Info().Driver != "rxe" {
		t.Skip("the fault is rxe's")
	}
	return a, b
}

// The engine's control messages are empty sends because of this.
func TestEmptySendSparesARepeatedRead(t *testing.T) {
	needRxe(t)
	if output := testbed.Shell(t, "repeated_read empty-send"); !strings.Contains(output, "success") {
		t.Error(output)
	}
}

// With its acknowledgements lost, the sender repeats writes that the peer has run together with the atomics behind them.
func TestAtomicsBehindWritesSurviveLoss(t *testing.T) {
	const rounds = 100
	a, b := needRxe(t)
	ctx := testbed.Context(t)
	listener, err := keep(qp.Listen(on(b).newAddr(), qp.Config{Device: b.Device}))(t)
	expect.OK(t, err)
	hasty := uverbs.ConnectConfig{AckTimeout: 8 * time.Millisecond, Retries: uverbs.RetryForever}
	client, err := keep(qp.Dial(ctx, listener.Addr().String(), qp.Config{Device: a.Device, QP: hasty}))(t)
	expect.OK(t, err)
	server, err := keep(listener.Accept(ctx))(t)
	expect.OK(t, err)
	shared, err := server.PD().Alloc(16, uverbs.RemoteWrite|uverbs.RemoteAtomic)
	expect.OK(t, err)
	old, err := client.PD().Alloc(8, uverbs.LocalWrite)
	expect.OK(t, err)
	netem := "tc qdisc replace dev " + b.Device.Info().Netdev + " root handle 1: netem limit 100000 loss "
	testbed.Configure(t, netem+"30%", netem+"0%")
	write := work.Send{Op: work.OpWrite, Inline: []byte("data"), Remote: shared.Remote().Slice(8, 16)}
	add := work.Send{Op: work.OpFetchAdd, Add: 1, Local: []work.SGE{old.Slice(0, 8)}, Remote: shared.Remote().Slice(0, 8)}
	for round := range uint64(rounds) {
		expect.OK(t, client.Do(ctx, write, add))
		if got := binary.NativeEndian.Uint64(old.Bytes()); got != round {
			t.Fatalf("round %d fetched %d", round, got)
		}
	}
}

const (
	streamers    = 8
	streamedSize = 64 << 10
)

// unhurried outlasts the queue of a shaped link.
var unhurried = uverbs.ConnectConfig{AckTimeout: 4 * time.Second}

// killStreamers starts a process that streams to addr over a slow link, and kills it, several times.
// Nearly every connection then ends in the middle of a message.
func killStreamers(t *testing.T, from *testbed.Node, addr string) {
	const shape = "tc qdisc replace dev %s root handle 1: netem limit 100000 rate %s"
	netdev := from.Device.Info().Netdev
	testbed.Configure(t, fmt.Sprintf(shape, netdev, "50mbit"), fmt.Sprintf(shape, netdev, "0bit"))
	for range 3 {
		child := testbed.Child(t, addr)
		output, err := child.StdoutPipe()
		expect.OK(t, errors.Join(err, child.Start()))
		var said []string
		for lines := bufio.NewScanner(output); lines.Scan() && lines.Text() != "streaming"; {
			said = append(said, lines.Text())
		}
		expect.OK(t, child.Process.Kill())
		_ = child.Wait() // the state says how it ended
		if child.ProcessState.Exited() {
			t.Fatalf("the senders ended by themselves:\n%s", strings.Join(said, "\n"))
		}
	}
}

// keepStreaming is the killed process. It says so once some messages have gone.
func keepStreaming(t *testing.T, dial func() (send func() error)) {
	var sends []func() error
	for range streamers {
		sends = append(sends, dial())
	}
	results := make(chan error)
	for _, send := range sends {
		go func() {
			for {
				results <- send()
			}
		}()
	}
	for sent := 0; ; sent++ {
		expect.OK(t, <-results)
		if sent == 3*streamers {
			fmt.Println("streaming")
		}
	}
}

func TestReceiverOutlivesSendersThatDieInMidMessage(t *testing.T) {
	a, b := needRxe(t)
	ctx := testbed.Context(t)
	dial := func(addr string, buffers int) (*socket.Sender, func() error) {
		sender, err := keep(socket.DialSender(ctx, "rdma", addr, socket.Config{Device: a.Device, QP: unhurried, Buffers: buffers}))(t)
		expect.OK(t, err)
		return sender, func() error {
			buffer, err := sender.Buffer(ctx)
			if err != nil {
				return err
			}
			buffer.Data = buffer.Data[:streamedSize]
			return sender.SendBuffer(buffer)
		}
	}
	if addr := testbed.Role(); addr != "" {
		keepStreaming(t, func() func() error {
			_, send := dial(addr, 2)
			return send
		})
	}
	const buffers = 2 * streamers
	receiver, err := keep(socket.ListenMessages("rdma", on(b).newAddr(), socket.Config{Device: b.Device, Buffers: buffers}))(t)
	expect.OK(t, err)
	allLeft := background(func() error {
		for left := 0; left < 3*streamers; {
			m, err := receiver.Next(ctx)
			if err != nil {
				return err
			}
			m.Release()
			if m.Kind == socket.Left {
				left++
			}
		}
		return nil
	})
	killStreamers(t, a, receiver.Addr().String())
	expect.OK(t, allLeft())

	// While nobody calls Next, it takes every buffer for all these to arrive.
	sender, send := dial(receiver.Addr().String(), buffers)
	for range buffers {
		expect.OK(t, send())
	}
	expect.OK(t, sender.Flush(ctx))
}

func TestDomainOutlivesPeersThatDieInMidMessage(t *testing.T) {
	a, b := needRxe(t)
	ctx := testbed.Context(t)
	dial := func(addr string) func() error {
		conn, err := keep(qp.Dial(ctx, addr, qp.Config{Device: a.Device, QP: unhurried}))(t)
		expect.OK(t, err)
		message := make([]byte, streamedSize)
		return func() error { return conn.Send(ctx, message) }
	}
	if addr := testbed.Role(); addr != "" {
		keepStreaming(t, func() func() error { return dial(addr) })
	}
	domain, err := keep(qp.NewDomain(b.Device, qp.DomainConfig{MaxMessage: streamedSize, RecvBuffers: streamers}))(t)
	expect.OK(t, err)
	listener, err := keep(qp.Listen(on(b).newAddr(), qp.Config{Domain: domain, RecvDepth: 64}))(t)
	expect.OK(t, err)
	killStreamers(t, a, listener.Addr().String())
	expect.OK(t, dial(listener.Addr().String())())
}

func TestReceiverLetsGoOfADeletedDevice(t *testing.T) {
	a, b := needRxe(t)
	const prefix = "10.79.2.1/24"
	ctx, self := testbed.Context(t), end{addr: netip.MustParsePrefix(prefix).Addr()}
	device := testlink.Rxe(t, "passing", prefix)
	listen := func(host string) *socket.Receiver {
		receiver, err := keep(socket.ListenMessages("rdma", net.JoinHostPort(host, "0"), socket.Config{Buffers: 2}))(t)
		expect.OK(t, err)
		return receiver
	}
	wildcard, bound := listen(""), listen(self.addr.String())
	next := func(want socket.Kind) socket.Message {
		m, err := wildcard.Next(ctx)
		if err != nil || m.Kind != want {
			t.Fatalf("got %v and %v, want %v", m.Kind, err, want)
		}
		return m
	}
	visit := func(from *uverbs.Device, to netip.Addr) *socket.Sender {
		addr := netip.AddrPortFrom(to, wildcard.Addr().(*net.TCPAddr).AddrPort().Port())
		sender, err := keep(socket.DialSender(ctx, "rdma", addr.String(), socket.Config{Device: from, Buffers: 1}))(t)
		expect.OK(t, err)
		buffer, err := sender.Buffer(ctx)
		expect.OK(t, err)
		buffer.Data = append(buffer.Data, greeting...)
		expect.OK(t, sender.SendBuffer(buffer))
		next(socket.Connected)
		return sender
	}

	first := visit(nil, self.addr)
	kept := next(socket.Received)
	expect.OK(t, first.Close())
	next(socket.Left)
	staying := visit(a.Device, b.Addr)
	next(socket.Received).Release()
	deleted := make(chan error, 1)
	go func() { deleted <- netlink.RdmaLinkDel(device.Name) }()
	select {
	case err := <-deleted:
		expect.OK(t, err)
	case <-ctx.Done():
		t.Fatal("a Receiver keeps the device from being deleted")
	}
	if string(kept.Data) != string(greeting) {
		t.Errorf("a message that was kept now reads %q", kept.Data)
	}
	kept.Release()
	_, err := bound.Next(ctx)
	expect.Error(t, err, uverbs.ErrDeviceLost)

	// The wildcard serves the other devices as before, and this one when it is back.
	expect.OK(t, staying.Close())
	next(socket.Left)
	testbed.Shell(t, "rdma link add passing type rxe netdev "+device.NIC.Attrs().Name)
	device.AwaitGID(t, prefix)
	visit(nil, self.addr)
	next(socket.Received).Release()
}

// A cable is two devices of a test's own, on a veth pair. Taking one end down takes the carrier from the other.
type cable struct{ near, far end }

const cableNeighbours = `
ip neighbor replace 10.79.3.2 dev nearnic lladdr 02:00:00:00:03:02
ip neighbor replace 10.79.3.1 dev farnic lladdr 02:00:00:00:03:01
`

func newCable(t *testing.T) cable {
	testbed.Configure(t, `
ip link add nearnic address 02:00:00:00:03:01 type veth peer name farnic address 02:00:00:00:03:02
ip address add 10.79.3.1/24 dev nearnic
ip address add 10.79.3.2/24 dev farnic
ip link set nearnic up
ip link set farnic up
rdma link add near type rxe netdev nearnic
rdma link add far type rxe netdev farnic
`+cableNeighbours, "rdma link del near; rdma link del far; ip link del nearnic")
	c := cable{end{addr: netip.MustParseAddr("10.79.3.1")}, end{addr: netip.MustParseAddr("10.79.3.2")}}
	c.await(t)
	return c
}

func (c cable) await(t *testing.T) {
	for name, e := range map[string]end{"near": c.near, "far": c.far} {
		device := testlink.Device{Name: name}
		device.AwaitState(t, "ACTIVE")
		device.AwaitGID(t, e.addr.String()+"/24")
	}
}

// connect returns both ends of a new connection across the cable, from near to far.
func (c cable) connect(t *testing.T, near qp.Config) (conns [2]*qp.Conn, err error) {
	ctx, cancel := context.WithTimeout(testbed.Context(t), 20*time.Second)
	defer cancel()
	listener, err := qp.Listen(c.far.newAddr(), qp.Config{})
	expect.OK(t, err)
	defer listener.Close()
	near.LocalAddr = netip.AddrPortFrom(c.near.addr, 0)
	conns[0], err = keep(qp.Dial(ctx, listener.Addr().String(), near))(t)
	if err == nil {
		conns[1], err = keep(listener.Accept(ctx))(t)
	}
	return conns, err
}

func TestDomainGetsItsBufferBackOnceTheLinkIsUp(t *testing.T) {
	needRxe(t)
	const size = 4 << 20 // half a minute's worth
	c, ctx := newCable(t), testbed.Context(t)
	device, err := keep(uverbs.Open("near"))(t)
	expect.OK(t, err)
	domain, err := keep(qp.NewDomain(device, qp.DomainConfig{MaxMessage: size, RecvBuffers: 1}))(t)
	expect.OK(t, err)
	conns, err := c.connect(t, qp.Config{Domain: domain})
	expect.OK(t, err)
	testbed.Shell(t, "tc qdisc replace dev farnic root netem limit 100000 rate 1mbit")
	arrived := func() uint64 {
		nic, err := netlink.LinkByName("nearnic")
		expect.OK(t, err)
		return nic.Attrs().Statistics.RxBytes
	}
	before := arrived()
	sent := background(func() error { return conns[1].Send(ctx, make([]byte, size)) })
	testbed.Await(t, "the start of the message", func() bool { return arrived() > before+8<<10 })

	testbed.Shell(t, "ip link set nearnic down")
	conns[0].Close()
	if sent() == nil {
		t.Fatal("the whole message has arrived")
	}
	testbed.Shell(t, "ip link set nearnic up"+cableNeighbours)
	c.await(t)
	self, err := keep(qp.Loopback(qp.Config{Domain: domain}))(t)
	expect.OK(t, err)
	expect.OK(t, self.Send(ctx, greeting))
}

func TestLinkFlapBreaksOnlyTheDeviceThatWentDown(t *testing.T) {
	needRxe(t)
	c := newCable(t)
	idle, err := c.connect(t, qp.Config{})
	expect.OK(t, err)
	closing, err := c.connect(t, qp.Config{})
	expect.OK(t, err)

	testbed.Shell(t, "ip link set nearnic down")
	closing[1].Close()
	for _, conn := range idle {
		select {
		case <-conn.Done():
		case <-testbed.Context(t).Done():
			t.Fatal("keep-alive has not noticed that the link is down")
		}
	}
	for _, conn := range append(idle[:], closing[0]) {
		conn.Close()
	}
	expect.Error(t, idle[1].Err(), syscall.ENETDOWN, "the link of farnic is down")
	ctx, cancel := context.WithTimeout(testbed.Context(t), 5*time.Second)
	defer cancel()
	_, err = qp.Dial(ctx, c.near.newAddr(), qp.Config{LocalAddr: netip.AddrPortFrom(c.far.addr, 0)})
	expect.Text(t, err, "down")
	testbed.Shell(t, "ip link set nearnic up"+cableNeighbours)
	c.await(t)

	// Not every kernel breaks the device that went down.
	conns, err := c.connect(t, qp.Config{})
	if err != nil {
		expect.Text(t, err, "pureverbs link del near", "pureverbs link add")
		testbed.Shell(t, "rdma link del near; rdma link add near type rxe netdev nearnic")
		c.await(t)
		conns, err = c.connect(t, qp.Config{})
	}
	expect.OK(t, err)
	expect.OK(t, conns[0].Send(testbed.Context(t), greeting))
}
