package cm_test

import (
	"context"
	"net/netip"
	"testing"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// An end is one side of a connection. Closing its device frees all but the Conn.
type end struct {
	*cm.Conn
	qp *uverbs.QP
	cq *uverbs.CQ
	mr *uverbs.MR
}

func newEnd(t *testing.T, device *uverbs.Device, conn *cm.Conn) *end {
	t.Helper()
	e := &end{Conn: conn}
	pd, err := device.NewPD()
	expect.OK(t, err)
	e.cq, err = device.NewCQ(uverbs.CQConfig{Size: 8})
	expect.OK(t, err)
	e.qp, err = pd.NewQP(uverbs.QPConfig{SendCQ: e.cq, SendDepth: 4, RecvDepth: 4})
	expect.OK(t, err)
	e.mr, err = pd.Alloc(64, uverbs.LocalWrite|uverbs.RemoteRead)
	expect.OK(t, err)
	return e
}

func (e *end) postRecv(t *testing.T) {
	t.Helper()
	_, err := e.qp.PostRecv(work.Recv{Local: []work.SGE{e.mr.Slice(0, 64)}})
	expect.OK(t, err)
}

func (e *end) post(t *testing.T, request work.Send) {
	t.Helper()
	_, err := e.qp.PostSend(request)
	expect.OK(t, err)
}

func (e *end) completion(t *testing.T) *work.Completion {
	t.Helper()
	var got [1]work.Completion
	_, err := e.cq.Wait(testbed.Context(t), got[:])
	expect.OK(t, err)
	return &got[0]
}

func (e *end) query(t *testing.T) uverbs.QPAttr {
	t.Helper()
	attr, err := e.qp.Query()
	expect.OK(t, err)
	return attr
}

func (e *end) wantState(t *testing.T, want uverbs.State) {
	t.Helper()
	if got := e.query(t).State; got != want {
		t.Errorf("the queue pair is in state %q, want %q", got, want)
	}
}

// ended waits for the end of a connection and returns its reason.
func ended(t *testing.T, conn *cm.Conn) error {
	t.Helper()
	select {
	case <-conn.Done():
	case <-testbed.Context(t).Done():
		t.Fatal("the connection did not end")
	}
	return conn.Err()
}

func listenOn(t *testing.T, addr string, config cm.Config) *cm.Listener {
	t.Helper()
	listener, err := cm.Listen(addr, config)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, listener.Close()) })
	return listener
}

func at(addr netip.Addr, port uint16) string { return netip.AddrPortFrom(addr, port).String() }

func listen(t *testing.T, n *testbed.Node) *cm.Listener {
	t.Helper()
	return listenOn(t, at(n.Addr, 0), cm.Config{Device: n.Device})
}

func resolve(t *testing.T, device *uverbs.Device, addr string) *end {
	t.Helper()
	conn, err := cm.Resolve(testbed.Context(t), addr, cm.Config{Device: device})
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, conn.Close()) })
	return newEnd(t, device, conn)
}

func next(t *testing.T, device *uverbs.Device, listener *cm.Listener) *end {
	t.Helper()
	conn, err := listener.Next(testbed.Context(t))
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, conn.Close()) })
	return newEnd(t, device, conn)
}

// start runs Connect in the background.
func (e *end) start(ctx context.Context, params cm.Params) <-chan error {
	result := make(chan error, 1)
	go func() { result <- e.Connect(ctx, e.qp, params) }()
	return result
}

// join connects client to the listener, whose requests arrive on device.
func join(t *testing.T, client *end, device *uverbs.Device, listener *cm.Listener) (server *end) {
	t.Helper()
	connected := client.start(testbed.Context(t), cm.Params{})
	server = next(t, device, listener)
	expect.OK(t, server.Accept(testbed.Context(t), server.qp, cm.Params{}))
	expect.OK(t, <-connected)
	return server
}

func connect(t *testing.T, a, b *testbed.Node) (client, server *end) {
	t.Helper()
	listener := listen(t, b)
	client = resolve(t, a.Device, listener.Addr().String())
	return client, join(t, client, b.Device, listener)
}

// converse sends a message each way.
func converse(t *testing.T, a, b *end) {
	t.Helper()
	for text, ends := range map[string][2]*end{"ping": {a, b}, "pong!": {b, a}} {
		from, to := ends[0], ends[1]
		to.postRecv(t)
		from.post(t, work.Send{Op: work.OpSend, Inline: []byte(text)})
		expect.OK(t, from.completion(t).Err())
		got := to.completion(t)
		expect.OK(t, got.Err())
		if received := string(to.mr.Bytes()[:got.Len]); received != text {
			t.Fatalf("received %q, want %q", received, text)
		}
	}
}
