//go:build kernel && !mlx5

package socket_test

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

func wantTransport(t *testing.T, listener *socket.Listener, network, want string) {
	t.Helper()
	r := &rig{network: network, listener: listener, dialer: socket.Dialer{FallbackDelay: patient}}
	client, server := r.connect(t)
	if client.Transport() != want {
		t.Fatalf("got %s because of %v, want %s", client.Transport(), client.Fallback(), want)
	}
	checkCarries(t, client, server)
	expect.OK(t, errors.Join(client.Close(), server.Close()))
}

func TestListenerOutlivesAFailoverOfItsBond(t *testing.T) {
	testbed.Configure(t, `
		ip -batch - <<-LINKS
			link add first type dummy
			link add second type dummy
			link add bond7 type bond mode active-backup fail_over_mac active miimon 100
			link set first master bond7
			link set second master bond7
			link set bond7 up
			address add 10.7.0.1/24 dev bond7
		LINKS
		rdma link add rxe7 type rxe netdev bond7`, "rdma link del rxe7; ip link del bond7; ip link del first; ip link del second")
	// The kernel may take a second to declare a new link running.
	testbed.Await(t, "the bond to run", func() bool {
		bond, err := net.InterfaceByName("bond7")
		return err == nil && bond.Flags&net.FlagRunning != 0
	})
	for _, name := range []string{"bond7", "second"} {
		device, err := uverbs.Open(name)
		expect.OK(t, err)
		expect.OK(t, device.Close())
	}
	listener := listen(t, socket.ListenConfig{}, "rdma", "10.7.0.1:0")
	wantTransport(t, listener, "rdma", "rdma")
	testbed.Shell(t, `
		ip link set bond7 type bond active_slave second
		until dmesg | grep -q 'addr change for ndev bond7'; do sleep 0.1; done`)
	wantTransport(t, listener, "rdma", "rdma")
}

func TestAutoListenerOutlivesItsDevice(t *testing.T) {
	const add, remove = "rdma link add rxe7 type rxe netdev spare", "rdma link del rxe7"
	testbed.Configure(t, "ip link add spare up type dummy; ip address add 10.7.0.1/24 dev spare", "ip link del spare")
	listener := listen(t, socket.ListenConfig{}, "auto", "10.7.0.1:0")
	for range 2 {
		testbed.Await(t, "the listener to serve only TCP", func() bool { return listener.Fallback() != nil })
		wantTransport(t, listener, "auto", "tcp")
		testbed.Shell(t, add)
		testbed.Await(t, "the listener to serve RDMA", func() bool { return listener.Fallback() == nil })
		wantTransport(t, listener, "auto", "rdma")
		testbed.Shell(t, remove)
	}
}

func TestAutoDialOfLoopbackReachesTheServiceThere(t *testing.T) {
	other := listen(t, socket.ListenConfig{}, "auto", "10.77.0.1:0")
	port := other.Addr().(*net.TCPAddr).Port
	own := listen(t, socket.ListenConfig{}, "auto", fmt.Sprint("127.0.0.1:", port))
	for _, host := range []string{"127.0.0.1", "localhost", "", "0.0.0.0"} {
		conn, err := new(socket.Dialer).Dial("auto", fmt.Sprint(host, ":", port))
		expect.OK(t, err)
		defer conn.Close()
		if conn.(*socket.Conn).Transport() != "tcp" {
			t.Fatalf("%q led to %v over RDMA", host, conn.RemoteAddr())
		}
		checkCarries(t, conn, (&rig{listener: own}).accept(t))
	}
}

func TestManyDialsAtOnce(t *testing.T) {
	skipInShortGuest(t)
	const smallest = 16 << 10
	dials := *dialsAtOnce
	a, b := testbed.Pair(t)
	listener := listen(t, socket.ListenConfig{Device: b.Device, BufferSize: smallest, KeepAlive: -1}, "rdma", anyPort(b))
	dialer := socket.Dialer{Device: a.Device, BufferSize: smallest, KeepAlive: -1}
	var all sync.WaitGroup
	conns := make(chan net.Conn, 2*dials)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			conns <- conn
		}
	}()
	errs := make([]error, dials)
	for i := range errs {
		all.Go(func() {
			var conn net.Conn
			if conn, errs[i] = dialer.DialContext(t.Context(), "rdma", listener.Addr().String()); errs[i] == nil {
				conns <- conn
			}
		})
	}
	all.Wait()
	expect.OK(t, errors.Join(errs...))
	for range 2 * dials {
		expect.OK(t, (<-conns).Close())
	}
}
