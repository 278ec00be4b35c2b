package socket_test

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/socket"
)

func TestListenersDeadlineLosesNoConnection(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newRig(t, network, 0)
		expect.OK(t, r.listener.SetDeadline(time.Now().Add(time.Hour)))
		pending := make(chan error)
		go func() {
			_, err := r.listener.Accept()
			pending <- err
		}()
		expect.OK(t, r.listener.SetDeadline(time.Now().Add(time.Millisecond)))
		wantOpError(t, <-pending, os.ErrDeadlineExceeded, "accept")

		client, err := r.dialer.Dial(network, r.addr())
		expect.OK(t, err)
		if _, err := r.listener.Accept(); !os.IsTimeout(err) {
			t.Fatalf("after the deadline, got %v", err)
		}
		expect.OK(t, r.listener.SetDeadline(time.Time{}))
		checkCarries(t, own(t, client), r.accept(t))

		expect.OK(t, r.listener.Close())
		wantOpError(t, r.listener.SetDeadline(time.Time{}), net.ErrClosed, "set")
	})
}

func TestCloseReadLeavesWritingAlone(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		client, server := newRig(t, network, 0).connect(t)
		if isTCP := client.TCP() != nil; isTCP != (network == "tcp") {
			t.Errorf("TCP returns %v", client.TCP())
		}
		if network == "tcp" && runtime.GOOS != "linux" {
			t.Skip("other systems treat a pending read in their own ways")
		}
		pending := make(chan error)
		go func() {
			_, err := client.Read(make([]byte, 1))
			pending <- err
		}()
		expect.OK(t, client.CloseRead())
		expect.OK(t, client.SetReadDeadline(time.Time{}))
		first := <-pending
		if _, later := client.Read(make([]byte, 1)); first != io.EOF || later != io.EOF {
			t.Errorf("the reads got %v and %v", first, later)
		}
		checkCarries(t, client, server)
	})
}

func TestNetworksOfOneIPVersion(t *testing.T) {
	listener, err := socket.Listen("tcp4", "localhost:0")
	expect.OK(t, err)
	defer listener.Close()
	client, err := socket.Dial("TCP4", listener.Addr().String())
	expect.OK(t, err)
	checkCarries(t, own(t, client), (&rig{listener: listener.(*socket.Listener)}).accept(t))

	_, streamErr := socket.Dial("tcp6", listener.Addr().String())
	_, messageErr := socket.ListenMessages("tcp6", "127.0.0.1:0", socket.Config{})
	for _, err := range []error{streamErr, messageErr} {
		if _, wrongVersion := errors.AsType[*net.AddrError](err); !wrongVersion {
			t.Errorf("tcp6 with an IPv4 address gave %v", err)
		}
	}
}
