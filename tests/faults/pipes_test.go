package faults

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A pipe carries data from the side that dialled to the side that listened, through any layer.
type pipe struct {
	send func([]byte) error
	// recv fills its buffer, which has the size of what was sent.
	recv           func(context.Context, []byte) error
	sender, reader io.Closer
}

// An end is where one side runs. Without a device, the layer finds its own.
type end struct {
	device *uverbs.Device
	addr   netip.Addr
	qp     uverbs.ConnectConfig
	// patience, if set, limits the dial from this end.
	patience time.Duration
}

func on(node *testbed.Node) end { return end{device: node.Device, addr: node.Addr} }

// lastPort stays below the range that the kernel picks from.
var lastPort atomic.Uint32

func (e end) newAddr() string {
	return net.JoinHostPort(e.addr.String(), strconv.Itoa(int(12000+lastPort.Add(1)%8000)))
}

// sees returns the address of another end as e must write it: a zone names an interface of one's own.
func (e end) sees(addr string) string {
	seen := netip.MustParseAddrPort(addr)
	if seen.Addr().Zone() == "" {
		return addr
	}
	return netip.AddrPortFrom(seen.Addr().WithZone(e.addr.Zone()), seen.Port()).String()
}

func (e end) dialing(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(testbed.Context(t), cmp.Or(e.patience, time.Hour))
	t.Cleanup(cancel)
	return ctx
}

type layer struct {
	name    string
	closed  error // what a call gets once its side is closed
	connect func(t *testing.T, from, to end) (*pipe, error)
}

var (
	qpLayer        = layer{"qp", uverbs.ErrClosed, qpPipe}
	messageLayer   = layer{"messages", net.ErrClosed, messagePipe}
	streamLayer    = layer{"stream", net.ErrClosed, streamPipe}
	multicastLayer = layer{"group", uverbs.ErrClosed, groupPipe}
	layers         = []layer{qpLayer, streamLayer, messageLayer, multicastLayer, {"shmem", uverbs.ErrClosed, heapPipe}}
)

// openAll returns a pipe through each layer.
func openAll(t *testing.T, from, to end) (pipes []*pipe) {
	for _, l := range layers {
		pipes = append(pipes, l.open(t, from, to))
	}
	return pipes
}

func inEveryLayer(t *testing.T, test func(*testing.T, layer)) {
	for _, l := range layers {
		t.Run(l.name, func(t *testing.T) { test(t, l) })
	}
}

// open returns a pipe that has carried some data.
func (l layer) open(t *testing.T, from, to end) *pipe {
	t.Helper()
	p, err := l.connect(t, from, to)
	expect.OK(t, err)
	expect.OK(t, p.carry(t, greeting))
	return p
}

func (p *pipe) carry(t *testing.T, data []byte) error {
	sent, got := background(func() error { return p.send(data) }), make([]byte, len(data))
	if err := errors.Join(p.recv(testbed.Context(t), got), sent()); err != nil {
		return err
	}
	if string(got) != string(data) {
		t.Errorf("%d bytes arrived damaged", len(data))
	}
	return nil
}

// await starts a receive for which nothing will come.
func (p *pipe) await(t *testing.T) (result func() error) {
	ctx := testbed.Context(t)
	return background(func() error { return p.recv(ctx, make([]byte, 1)) })
}

func background(run func() error) (result func() error) {
	done := make(chan error, 1)
	go func() { done <- run() }()
	return func() error { return <-done }
}

// keep has a new object closed when the test ends, whatever has become of it by then.
func keep[T io.Closer](object T, err error) func(*testing.T) (T, error) {
	return func(t *testing.T) (T, error) {
		if err == nil {
			t.Cleanup(func() { object.Close() })
		}
		return object, err
	}
}

func qpPipe(t *testing.T, from, to end) (*pipe, error) {
	ctx, addr := testbed.Context(t), to.newAddr()
	listener, err := qp.Listen(addr, qp.Config{Device: to.device, QP: to.qp})
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	near, err := keep(qp.Dial(from.dialing(t), from.sees(addr), qp.Config{Device: from.device, QP: from.qp}))(t)
	if err != nil {
		return nil, err
	}
	far, err := keep(listener.Accept(ctx))(t)
	send := func(data []byte) error { return near.Send(ctx, data) }
	recv := func(ctx context.Context, buffer []byte) error {
		_, err := far.Recv(ctx, buffer)
		return err
	}
	return &pipe{send, recv, near, far}, err
}

func streamPipe(t *testing.T, from, to end) (*pipe, error) {
	const window = 32 << 10
	ctx, addr := testbed.Context(t), to.newAddr()
	listener, err := (&socket.ListenConfig{Device: to.device, QP: to.qp, BufferSize: window}).Listen(ctx, "rdma", addr)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	near, err := keep((&socket.Dialer{Device: from.device, QP: from.qp, BufferSize: window}).DialContext(from.dialing(t), "rdma", from.sees(addr)))(t)
	if err != nil {
		return nil, err
	}
	far, err := keep(listener.Accept())(t)
	send := func(data []byte) error {
		_, err := near.Write(data)
		return err
	}
	recv := func(ctx context.Context, buffer []byte) error {
		deadline, _ := ctx.Deadline()
		err := far.SetReadDeadline(deadline)
		if err == nil {
			_, err = io.ReadFull(far, buffer)
		}
		return err
	}
	return &pipe{send, recv, near, far}, err
}

func messagePipe(t *testing.T, from, to end) (*pipe, error) {
	ctx, addr := testbed.Context(t), to.newAddr()
	receiver, err := keep(socket.ListenMessages("rdma", addr, socket.Config{Device: to.device, QP: to.qp, Buffers: 4}))(t)
	if err != nil {
		return nil, err
	}
	sender, err := keep(socket.DialSender(from.dialing(t), "rdma", from.sees(addr), socket.Config{Device: from.device, QP: from.qp, Buffers: 4, Linger: time.Second}))(t)
	send := func(data []byte) error {
		buffer, err := sender.Buffer(ctx)
		if err != nil {
			return err
		}
		buffer.Data = append(buffer.Data, data...)
		return sender.SendBuffer(buffer)
	}
	recv := func(ctx context.Context, buffer []byte) error {
		for {
			message, err := receiver.Next(ctx)
			copy(buffer, message.Data)
			switch message.Release(); {
			case message.Kind == socket.Left:
				return cmp.Or(message.Err, io.EOF)
			case err != nil || message.Kind == socket.Received:
				return err
			}
		}
	}
	return &pipe{send, recv, sender, receiver}, err
}

// join makes a group of two, whose members then each call setUp. The higher rank dials.
func join(t *testing.T, from, to end, setUp func(context.Context, *group.Group, int) error) (groups [2]*group.Group, err error) {
	joining, cancel := context.WithCancel(from.dialing(t))
	defer cancel()
	listening, dialing := to.newAddr(), from.newAddr()
	joinAs := func(rank int, e end) (err error) {
		members := map[int]string{0: e.sees(listening), 1: e.sees(dialing)}
		if groups[rank], err = keep(group.Join(joining, group.Config{Rank: rank, Members: members, Device: e.device, QP: e.qp}))(t); err == nil {
			err = setUp(joining, groups[rank], rank)
		}
		if err != nil {
			cancel()
		}
		return err
	}
	other := background(func() error { return joinAs(0, to) })
	err = errors.Join(joinAs(1, from), other())
	return groups, err
}

// groupPipe is a multicast between two members.
func groupPipe(t *testing.T, from, to end) (*pipe, error) {
	var casts [2]*group.Multicast
	groups, err := join(t, from, to, func(ctx context.Context, g *group.Group, rank int) (err error) {
		casts[rank], err = g.NewMulticast(ctx, group.MulticastConfig{Members: []int{1, 0}, BlockSize: 16 << 10})
		return err
	})
	ctx := testbed.Context(t)
	send := func(data []byte) error { return casts[1].Send(ctx, data) }
	recv := func(ctx context.Context, buffer []byte) error {
		_, err := casts[0].Recv(ctx, buffer)
		return err
	}
	return &pipe{send, recv, groups[1], groups[0]}, err
}

// heapPipe puts data into the other member's heap, behind a word that counts the puts.
func heapPipe(t *testing.T, from, to end) (*pipe, error) {
	const wordSize, size = 8, 16 << 10
	var (
		heaps    [2]*shmem.Heap
		blocks   [2]shmem.Block
		received uint64
	)
	groups, err := join(t, from, to, func(ctx context.Context, g *group.Group, rank int) (err error) {
		if heaps[rank], err = keep(shmem.New(ctx, g, size))(t); err == nil {
			blocks[rank], err = heaps[rank].Alloc(ctx, size)
		}
		return err
	})
	ctx := testbed.Context(t)
	send := func(data []byte) error {
		return heaps[1].PutSignal(ctx, 0, blocks[1].Slice(wordSize, size), data, blocks[1].Word(0), shmem.SignalAdd, 1)
	}
	recv := func(ctx context.Context, buffer []byte) error {
		puts, err := heaps[0].WaitUntil(ctx, blocks[0].Word(0), func(puts uint64) bool { return puts > received })
		if err == nil {
			received = puts
			copy(buffer, blocks[0].Bytes()[wordSize:])
		}
		return err
	}
	return &pipe{send, recv, groups[1], groups[0]}, err
}
