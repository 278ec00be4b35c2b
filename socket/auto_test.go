package socket_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

// plainAddr returns where a program that knows nothing of this package finds a listener.
func plainAddr(l net.Listener) string {
	addr := *l.Addr().(*net.TCPAddr)
	if !testbed.Real() {
		addr.IP = net.IPv4(127, 0, 0, 1)
	}
	return addr.String()
}

func TestAutoServesBothOnOnePort(t *testing.T) {
	skipOnShortMLX5(t)
	r := newRig(t, "auto", 0)
	for dialed, want := range map[string]string{"rdma": "rdma", "tcp": "tcp", "auto": "rdma", "RDMA": "rdma"} {
		r.network = dialed
		client, server := r.connect(t)
		if client.Transport() != want || server.Transport() != want || client.Fallback() != nil {
			t.Errorf("%q gave %s and %s (%v), want %s", dialed, client.Transport(), server.Transport(), client.Fallback(), want)
		}
		checkCarries(t, client, server)
	}
	plain, err := net.Dial("tcp", plainAddr(r.listener))
	expect.OK(t, err)
	defer plain.Close()
	server := r.accept(t)
	expect.OK(t, errors.Join(r.listener.Fallback(), r.listener.Close()))
	checkCarries(t, server, plain)

	_, err = r.listener.Accept()
	wantOpError(t, err, net.ErrClosed, "accept")
	wantOpError(t, r.listener.Close(), net.ErrClosed, "close")
	_, err = r.dialer.Dial("auto", r.addr())
	wantOpError(t, err, syscall.ECONNREFUSED, "over RDMA")
}

func checkFallsBack(t *testing.T, r *rig, why error, cause string) {
	t.Helper()
	before := socket.TotalStats().Fallbacks[cause]
	var log bytes.Buffer
	r.network, r.dialer.Logger = "auto", slog.New(slog.NewTextHandler(&log, nil))
	client, server := r.connect(t)
	if client.Transport() != "tcp" || !errors.Is(client.Fallback(), why) || !strings.Contains(log.String(), "falling back") {
		t.Fatalf("got %s because of %v, and the log %q; want tcp because of %v", client.Transport(), client.Fallback(), &log, why)
	}
	if own, total := client.Stats().Fallbacks, socket.TotalStats().Fallbacks; len(own) != 1 || own[cause] != 1 || total[cause] != before+1 {
		t.Errorf("the connection counts the fallbacks %v and the process %v, want one more for %q", own, total, cause)
	}
	checkCarries(t, client, server)
}

func TestAutoFallsBackToAPlainServer(t *testing.T) {
	skipInShortGuest(t)
	r := newRig(t, "tcp", 0)
	r.addrToDial = netip.AddrPortFrom(r.server.Addr, uint16(r.listener.Addr().(*net.TCPAddr).Port)).String() // in process, the listener's own address is that of loopback
	checkFallsBack(t, r, syscall.ECONNREFUSED, "refused")
}

func TestASilentPeer(t *testing.T) {
	if testbed.Real() {
		t.Skip("only in process can RDMA be cut while TCP works")
	}
	r := newRig(t, "auto", 0)
	testbed.Cut(t, r.client, r.server)
	r.dialer.FallbackDelay = 20 * time.Millisecond
	checkFallsBack(t, r, context.DeadlineExceeded, "timeout")

	r.dialer.Timeout = 20 * time.Millisecond
	if _, err := r.dialer.Dial("rdma", r.addr()); !os.IsTimeout(err) {
		t.Errorf("got %v, want a timeout", err)
	}
}

func TestAutoListensOnTCPAloneWithoutRDMA(t *testing.T) {
	skipInShortGuest(t)
	node := testbed.One(t)
	r := &rig{dialer: socket.Dialer{Device: node.Device, FallbackDelay: patient}}
	r.listener = listen(t, socket.ListenConfig{Device: node.Device}, "auto", "127.0.0.1:0")
	if !errors.Is(r.listener.Fallback(), uverbs.ErrNoDevice) {
		t.Errorf("the listener's reason is %v, want ErrNoDevice", r.listener.Fallback())
	}
	r.network = "auto"
	client, server := r.connect(t)
	expect.Error(t, client.Fallback(), uverbs.ErrNoDevice, "no loopback interface")
	if dialed, listened := client.Stats().Fallbacks, r.listener.Stats().Fallbacks; dialed["loopback"] != 1 || listened["loopback"] != 1 {
		t.Errorf("the dialer counts the fallbacks %v, and the listener %v", dialed, listened)
	}
	checkCarries(t, client, server)
}

func TestAutoRefusesAPortThatRDMAHas(t *testing.T) {
	skipInShortGuest(t)
	r := newRig(t, "auto", 0)
	expect.OK(t, r.listener.Close()) // it has found a port that is free for TCP
	config := socket.ListenConfig{Device: r.server.Device}
	listen(t, config, "rdma", r.addr())
	_, err := config.Listen(t.Context(), "auto", r.addr())
	wantOpError(t, err, syscall.EADDRINUSE, "RDMA port")
	listen(t, config, "tcp", r.addr())
}

func TestStreamsWithinEightMiB(t *testing.T) {
	if testbed.Real() {
		t.Skip("tests/e2e/sockets does this under a real limit")
	}
	for _, side := range []string{"client", "server"} {
		t.Run(side, func(t *testing.T) {
			r := &rig{network: "auto"}
			r.client, r.server = testbed.Pair(t)
			limited, why := r.client, uverbs.ErrMemlock
			if side == "server" {
				limited, why = r.server, uverbs.ErrRejected
			}
			limited.System.(*sim.Device).SetLockLimit(8 << 20)
			r.dialer = socket.Dialer{Device: r.client.Device, FallbackDelay: patient}
			r.listener = listen(t, socket.ListenConfig{Device: r.server.Device}, "auto", anyPort(r.server))
			for count := 0; ; count++ {
				client, server := r.connect(t)
				checkCarries(t, client, server)
				checkCarries(t, server, client)
				if got := client.Fallback(); got != nil {
					if count < 46 || !errors.Is(got, why) || !strings.Contains(got.Error(), "locked-memory") {
						t.Errorf("fell back after %d streams, because of %v", count, got)
					}
					return
				}
			}
		})
	}
}

func TestLocalAddr(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newRig(t, network, 0)
		vacant := listen(t, socket.ListenConfig{Device: r.client.Device}, "auto", anyPort(r.client))
		expect.OK(t, vacant.Close())
		port := vacant.Addr().(*net.TCPAddr).Port
		r.dialer.LocalAddr = netip.AddrPortFrom(r.client.Addr, uint16(port))
		if _, server := r.connect(t); server.RemoteAddr().(*net.TCPAddr).Port != port {
			t.Errorf("the client is at %v, want port %d", server.RemoteAddr(), port)
		}
	})
}

func TestBadStreamArguments(t *testing.T) {
	skipInShortGuest(t)
	r := newRig(t, "rdma", 0)
	_, err := r.dialer.Dial("udp", r.addr())
	wantOpError(t, err, net.UnknownNetworkError("udp"), `"rdma" "tcp" "auto"`)
	_, err = r.dialer.Dial("rdma", "no-port")
	wantOpError(t, err, uverbs.ErrInvalid, "host:port")
	_, err = (&socket.ListenConfig{Device: r.server.Device, BufferSize: 100}).Listen(t.Context(), "auto", anyPort(r.server))
	wantOpError(t, err, uverbs.ErrInvalid, "BufferSize")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = r.dialer.DialContext(ctx, "auto", r.addr())
	wantOpError(t, err, context.Canceled, "dial")
}
