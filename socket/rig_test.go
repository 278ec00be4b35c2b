package socket_test

import (
	"cmp"
	"errors"
	"flag"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

var dialsAtOnce = flag.Int("dials", 160, "how many dials reach one listener at once in a guest; its backlog is 128") //nolint:unused // Every guest is given the flag, but only those with rxe use it.

func TestMain(m *testing.M) { testbed.Main(m) }

// patient keeps a slow machine from turning an "auto" dial into TCP.
const patient = time.Minute

func anyPort(n *testbed.Node) string { return netip.AddrPortFrom(n.Addr, 0).String() }

// skipInShortGuest marks a test that depends little on the kernel and the device.
func skipInShortGuest(t *testing.T) {
	t.Helper()
	if testing.Short() && testbed.Guest() {
		t.Skip("the host and the guest that runs at full length cover this")
	}
}

// skipOnShortMLX5 marks a test that makes many connections, which is slow on the model of mlx5.
func skipOnShortMLX5(t *testing.T) {
	t.Helper()
	if testing.Short() && testbed.Guest() && strings.HasPrefix(testbed.One(t).Name, "mlx5") {
		t.Skip("connecting is slow on the model")
	}
}

func eachOf(t *testing.T, networks string, test func(t *testing.T, network string)) {
	for network := range strings.FieldsSeq(networks) {
		t.Run(network, func(t *testing.T) {
			if network == "tcp" {
				skipInShortGuest(t)
			}
			test(t, network)
		})
	}
}

// wantOpError fails the test unless err is a *net.OpError that matches target and mentions text.
func wantOpError(t *testing.T, err, target error, text string) {
	t.Helper()
	if _, isOp := err.(*net.OpError); !isOp || !errors.Is(err, target) || !strings.Contains(err.Error(), text) { //nolint:errorlint // it must be the outermost
		t.Fatalf("got the %T %q, want a *net.OpError that matches %q and mentions %q", err, err, target, text)
	}
}

// A rig is a listener on one node, and a dialer on another.
type rig struct {
	client, server *testbed.Node
	network        string
	dialer         socket.Dialer
	listener       *socket.Listener
	addrToDial     string // by default the listener's
}

func newRig(t *testing.T, network string, bufferSize int) *rig {
	t.Helper()
	r := &rig{network: network}
	r.client, r.server = testbed.Pair(t)
	r.dialer = socket.Dialer{Device: r.client.Device, BufferSize: bufferSize, FallbackDelay: patient}
	r.listener = listen(t, socket.ListenConfig{Device: r.server.Device, BufferSize: bufferSize}, network, anyPort(r.server))
	return r
}

func listen(t *testing.T, config socket.ListenConfig, network, addr string) *socket.Listener {
	t.Helper()
	listener, err := config.Listen(t.Context(), network, addr)
	expect.OK(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener.(*socket.Listener)
}

func (r *rig) addr() string { return cmp.Or(r.addrToDial, r.listener.Addr().String()) }

func own(t *testing.T, conn net.Conn) *socket.Conn {
	t.Cleanup(func() { conn.Close() })
	expect.OK(t, conn.SetDeadline(time.Now().Add(patient)))
	return conn.(*socket.Conn)
}

func (r *rig) accept(t *testing.T) *socket.Conn {
	t.Helper()
	conn, err := r.listener.Accept()
	expect.OK(t, err)
	return own(t, conn)
}

func (r *rig) connect(t *testing.T) (client, server *socket.Conn) {
	t.Helper()
	conn, err := r.dialer.DialContext(testbed.Context(t), r.network, r.addr())
	expect.OK(t, err)
	return own(t, conn), r.accept(t)
}

// inBackground runs f, and returns the function that waits for it and fails the test if it did.
func inBackground(t *testing.T, f func() error) (wait func()) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() {
		t.Helper()
		expect.OK(t, <-done)
	}
}

// checkCarries passes bytes from one end to the other.
func checkCarries(t *testing.T, from io.Writer, to io.Reader) {
	t.Helper()
	_, err := from.Write(testbed.Pattern(1000, 7))
	expect.OK(t, err)
	got := make([]byte, 1000)
	_, err = io.ReadFull(to, got)
	expect.OK(t, err)
	testbed.Check(t, got, 7)
}

// checkRest reads until io.EOF, and expects size bytes of the pattern of seed.
func checkRest(t *testing.T, from io.Reader, size int, seed uint64) {
	t.Helper()
	got, err := io.ReadAll(from)
	if err != nil || len(got) != size {
		t.Fatalf("read %d bytes and %v, want %d and io.EOF", len(got), err, size)
	}
	testbed.Check(t, got, seed)
}
