package socket_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"reflect"
	"runtime"
	"testing"
	"testing/iotest"
	"time"

	"github.com/pureverbs/pureverbs/internal/tally"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

// wantStats compares the counters of an open socket of a network. Where want has ZeroCopyBytes, TCP is to copy them.
// It leaves out the number of receives on a stream, where want has none.
func wantStats(t *testing.T, name, network string, got, want socket.Stats) {
	t.Helper()
	switch {
	case network == "tcp":
		want.TCPConns, want.RDMAConns, want.CopiedBytes, want.ZeroCopyBytes = want.RDMAConns, 0, want.CopiedBytes+want.ZeroCopyBytes, 0
	case got.PinnedBytes > 0:
		want.PinnedBytes = got.PinnedBytes
	default:
		t.Errorf("%s pins no memory", name)
	}
	if want.Receives == 0 && want.BytesReceived > 0 {
		want.Receives = max(got.Receives, 1)
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s has\n%+v, want\n%+v", name, got, want)
	}
}

func TestStreamStats(t *testing.T) {
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		before := socket.TotalStats()
		r := newRig(t, network, 0)
		client, server := r.connect(t)
		checkCarries(t, client, server)
		_, err := client.ReadFrom(bytes.NewReader(make([]byte, 500)))
		expect.OK(t, errors.Join(err, client.CloseWrite()))
		_, err = server.WriteTo(io.Discard)
		expect.OK(t, errors.Join(err, client.SetReadDeadline(time.Unix(1, 0))))
		_, err = client.Read(make([]byte, 1))
		expect.Error(t, err, os.ErrDeadlineExceeded)
		_, err = server.Read(make([]byte, 1))
		expect.Error(t, err, io.EOF)

		wantStats(t, "the client", network, client.Stats(), socket.Stats{
			Conns: 1, RDMAConns: 1, Sends: 2, BytesSent: 1500, CopiedBytes: 1000, ZeroCopyBytes: 500, Errors: map[string]uint64{"timeout": 1},
		})
		want := socket.Stats{Conns: 1, RDMAConns: 1, BytesReceived: 1500, CopiedBytes: 1000, ZeroCopyBytes: 500}
		wantStats(t, "the server", network, server.Stats(), want)
		wantStats(t, "the listener", network, r.listener.Stats(), want)

		expect.OK(t, errors.Join(client.Close(), server.Close()))
		if s := r.listener.Stats(); s.Conns != 0 || s.PinnedBytes != 0 || s.BytesReceived != 1500 {
			t.Errorf("after Close the listener has %+v", s)
		}
		if after := socket.TotalStats(); after.Conns > before.Conns || after.BytesSent != before.BytesSent+1500 || after.BytesReceived != before.BytesReceived+1500 {
			t.Errorf("the process went from\n%+v to\n%+v", before, after)
		}
	})
}

func TestAProxyCountsBothItsConnections(t *testing.T) {
	skipInShortGuest(t)
	r := newRig(t, "auto", 0)
	for _, networks := range [][2]string{{"tcp", "tcp"}, {"tcp", "rdma"}, {"rdma", "tcp"}, {"rdma", "rdma"}} {
		for _, pull := range []bool{false, true} {
			r.network = networks[0]
			client, in := r.connect(t)
			r.network = networks[1]
			out, _ := r.connect(t)
			_, err := client.Write(make([]byte, 700))
			expect.OK(t, errors.Join(err, client.CloseWrite()))
			if pull {
				_, err = out.ReadFrom(in)
			} else {
				_, err = in.WriteTo(out)
			}
			if received, sent := in.Stats().BytesReceived, out.Stats().BytesSent; err != nil || received != 700 || sent != 700 {
				t.Errorf("%v, with ReadFrom %t: counted %d bytes in and %d out (%v), want 700", networks, pull, received, sent, err)
			}
		}
	}
}

func TestAStreamStallsWhileItsPeerDoesNotRead(t *testing.T) {
	client, server := newRig(t, "rdma", 16<<10).connect(t)
	wait := inBackground(t, func() error {
		_, err := client.Write(testbed.Pattern(64<<10, 1))
		return errors.Join(err, client.CloseWrite())
	})
	testbed.Await(t, "the write to stall", func() bool { return client.Stats().CreditStall > 0 })
	checkRest(t, server, 64<<10, 1)
	wait()
}

func TestADroppedTCPConnectionLeavesTheTotals(t *testing.T) {
	skipInShortGuest(t)
	r := newRig(t, "tcp", 0)
	client, err := net.Dial("tcp", plainAddr(r.listener))
	expect.OK(t, err)
	defer client.Close()
	_, err = r.listener.Accept()
	expect.OK(t, err)
	testbed.Await(t, "the collector to take the connection", func() bool {
		runtime.GC()
		return r.listener.Stats().Conns == 0
	})
	expect.OK(t, client.SetDeadline(time.Now().Add(patient)))
	_, err = client.Read(make([]byte, 1))
	expect.Error(t, err, io.EOF)
}

func TestMessageStats(t *testing.T) {
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newMessageRig(t, network, socket.Config{})
		s, peer := r.connect(socket.Config{})
		memory := testbed.Pattern(1000, 1)
		expect.OK(t, errors.Join(s.Register(memory), s.Send(1, memory[:300], memory[300:]), sendCopy(r.ctx, s, memory[:200]), sendCopy(r.ctx, s, memory[:8])))
		for _, size := range []int{1000, 200, 8} {
			r.expectData(memory[:size])
		}
		expect.OK(t, peer.Reply(r.ctx, memory[:40]))
		_, err := s.Recv(r.ctx, make([]byte, 64))
		expect.OK(t, err)
		if s.Send(2, make([]byte, 100)) == nil {
			t.Fatal("memory that is not registered was sent")
		}

		wantStats(t, "the sender", network, s.Stats(), socket.Stats{
			Conns: 1, RDMAConns: 1, Sends: 3, BytesSent: 1208, Receives: 1, BytesReceived: 40, CopiedBytes: 48, ZeroCopyBytes: 1200, Errors: map[string]uint64{"invalid": 1},
		})
		want := socket.Stats{Conns: 1, RDMAConns: 1, Sends: 1, BytesSent: 40, Receives: 3, BytesReceived: 1208, CopiedBytes: 40, ZeroCopyBytes: 1208}
		wantStats(t, "the receiver", network, r.Stats(), want)
		expect.OK(t, s.Close())
		r.expect(socket.Left)
		want.Conns = 0
		wantStats(t, "the receiver that was left", network, r.Stats(), want)
	})
}

func TestFailedHandshakesAreCountedOnBothSides(t *testing.T) {
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newMessageRig(t, network, socket.Config{})
		stream := newRig(t, "rdma", 0)
		if network == "tcp" {
			conn, err := net.Dial("tcp", r.Addr().String())
			expect.OK(t, err)
			defer conn.Close()
			_, err = conn.Write([]byte("GET / HTTP/1.1\r\n\r\n"))
			expect.OK(t, err)
			testbed.Await(t, "the receiver's count", func() bool { return r.Stats().FailedHandshakes["protocol"] == 1 })
			return
		}
		before := socket.TotalStats().FailedHandshakes["rejected"]
		if _, err := socket.DialSender(r.ctx, network, stream.addr(), socket.Config{Device: stream.client.Device}); err == nil {
			t.Fatal("a Sender connected to a listener for streams")
		}
		testbed.Await(t, "the listener's count", func() bool { return stream.listener.Stats().FailedHandshakes["protocol"] == 1 })
		if failed := socket.TotalStats().FailedHandshakes; failed["rejected"] != before+1 {
			t.Errorf("the process has the failed handshakes %v, want %d rejected", failed, before+1)
		}
	})
}

// A proxy closes both connections when one direction ends, while the copy in the other direction is still running.
func TestSumsIncludeCallsThatCloseInterrupts(t *testing.T) {
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		for _, pull := range []bool{false, true} {
			r := newRig(t, network, 0)
			client, in := r.connect(t)
			backend, out := r.connect(t)
			wait := inBackground(t, func() error {
				var err error
				if pull {
					_, err = out.ReadFrom(in)
				} else {
					_, err = in.WriteTo(out)
				}
				expect.Error(t, err, net.ErrClosed)
				return nil
			})
			checkCarries(t, client, backend)
			_ = out.Close() // it interrupts a copy, and so does not wait for an acknowledgement that TCP has delayed
			expect.OK(t, in.Close())
			wait()
			if s := r.listener.Stats(); s.BytesReceived != 1000 || s.BytesSent != 1000 || s.Conns != 0 || s.Errors != nil {
				t.Errorf("with ReadFrom %t, the listener has %+v, want 1000 bytes each way and no errors", pull, s)
			}
		}
	})
}

// A gate is a writer that reports each write on its channel, and then waits for an answer there.
type gate chan struct{}

func (g gate) Write(p []byte) (int, error) {
	g <- struct{}{}
	<-g
	return len(p), nil
}

func TestSumsIncludeACopyThatOutlastsClose(t *testing.T) {
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r, slow := newRig(t, network, 0), make(gate)
		client, server := r.connect(t)
		wait := inBackground(t, func() error {
			_, err := server.WriteTo(slow)
			expect.Error(t, err, net.ErrClosed)
			return nil
		})
		_, err := client.Write([]byte{1})
		expect.OK(t, err)
		<-slow
		expect.OK(t, server.Close())
		if s := r.listener.Stats(); s.Conns != 0 || s.PinnedBytes != 0 {
			t.Errorf("after Close the listener has %+v", s)
		}
		slow <- struct{}{}
		wait()
		if own, sum := server.Stats(), r.listener.Stats(); sum.BytesReceived != 1 || !reflect.DeepEqual(own, sum) {
			t.Errorf("the listener has\n%+v, and its only connection\n%+v, want 1 byte in both", sum, own)
		}
	})
}

func TestAProxyCountsAnErrorOnce(t *testing.T) {
	skipInShortGuest(t)
	r := newRig(t, "auto", 0)
	for _, networks := range [][2]string{{"tcp", "tcp"}, {"tcp", "rdma"}, {"rdma", "tcp"}, {"rdma", "rdma"}} {
		r.network = networks[0]
		_, in := r.connect(t)
		r.network = networks[1]
		out, _ := r.connect(t)
		expect.OK(t, in.SetReadDeadline(time.Unix(1, 0)))
		_, err := out.ReadFrom(in)
		expect.Error(t, err, os.ErrDeadlineExceeded)
		_, err = in.WriteTo(out)
		expect.Error(t, err, os.ErrDeadlineExceeded)
		_, err = out.ReadFrom(iotest.ErrReader(io.ErrNoProgress))
		expect.Error(t, err, io.ErrNoProgress)

		source, target := in.Stats().Errors, out.Stats().Errors
		if networks == [2]string{"tcp", "tcp"} { // a splice does not say which side has failed
			source, target = tally.Merge(source, target), nil
		}
		if !reflect.DeepEqual(source, map[string]uint64{"timeout": 2}) || target != nil {
			t.Errorf("%v: the source counts %v and the target %v, want only the source's two timeouts", networks, source, target)
		}
	}
}
