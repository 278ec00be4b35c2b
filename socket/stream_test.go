package socket_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/net/nettest"

	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

const smallBuffer = 16 << 10

func TestConn(t *testing.T) {
	skipOnShortMLX5(t)
	networks := "rdma tcp auto"
	if testing.Short() && testbed.Guest() {
		networks = "auto"
	}
	eachOf(t, networks, func(t *testing.T, network string) {
		r := newRig(t, network, 0)
		nettest.TestConn(t, func() (client, server net.Conn, stop func(), err error) {
			if client, err = r.dialer.Dial(network, r.addr()); err != nil {
				return nil, nil, nil, err
			}
			if server, err = r.listener.Accept(); err == nil && client.(*socket.Conn).Fallback() != nil {
				err = client.(*socket.Conn).Fallback()
			}
			return client, server, func() { client.Close(); server.Close() }, err
		})
	})
}

// fill writes the pattern of seed in pieces until a write has to wait, and returns how much that was.
// The first atLeast bytes must go although nobody reads.
func fill(t *testing.T, conn net.Conn, piece, atLeast int, seed uint64) (total int) {
	t.Helper()
	data := testbed.Pattern(256<<10, seed)
	for total < atLeast {
		n, err := conn.Write(data[total:min(total+piece, atLeast)])
		if total += n; err != nil {
			t.Fatalf("writes of %d bytes stalled after %d, want room for %d: %v", piece, total, atLeast, err)
		}
	}
	var err error
	for err == nil {
		expect.OK(t, conn.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
		var n int
		n, err = conn.Write(data[total:][:piece])
		total += n
	}
	wantOpError(t, err, os.ErrDeadlineExceeded, "write")
	expect.OK(t, conn.SetWriteDeadline(time.Now().Add(patient)))
	return total
}

func TestCloseDeliversToAReaderThatHasStopped(t *testing.T) {
	skipInShortGuest(t)
	const bufferSize = 64 << 10
	r := newRig(t, "rdma", bufferSize)
	for _, piece := range []int{7, 3000, 100_000} {
		client, server := r.connect(t)
		total := fill(t, client, piece, bufferSize/2, 1)
		if total > bufferSize {
			t.Errorf("the peer took %d bytes without reading, with a buffer of %d", total, bufferSize)
		}
		expect.OK(t, client.Close())
		checkRest(t, server, total, 1)
	}
}

func TestASlowReaderSlowsOnlyItsWriter(t *testing.T) {
	skipInShortGuest(t)
	r := newRig(t, "rdma", smallBuffer)
	client, server := r.connect(t)
	total := fill(t, client, 500, smallBuffer/2, 2)
	checkCarries(t, server, client)
	other, otherServer := r.connect(t)
	checkCarries(t, other, otherServer)

	// The write that timed out has harmed nothing, and what is pending needs no further call.
	got := make([]byte, total)
	_, err := io.ReadFull(server, got)
	expect.OK(t, err)
	testbed.Check(t, got, 2)
	checkCarries(t, client, server)
}

func TestCloseWriteAndClose(t *testing.T) {
	skipOnShortMLX5(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		client, server := newRig(t, network, 0).connect(t)
		if client.Transport() != network || client.LocalAddr().String() != server.RemoteAddr().String() || client.RemoteAddr().(*net.TCPAddr).Port == 0 {
			t.Errorf("%s connects %v to %v, and the server sees %v", client.Transport(), client.LocalAddr(), client.RemoteAddr(), server.RemoteAddr())
		}
		_, err := client.Write(testbed.Pattern(5000, 3))
		expect.OK(t, errors.Join(err, client.CloseWrite()))
		checkRest(t, server, 5000, 3)
		_, err = client.Write([]byte{1})
		wantOpError(t, err, syscall.EPIPE, "broken pipe")
		checkCarries(t, server, client)

		expect.OK(t, client.Close())
		_, err = client.Read(make([]byte, 1))
		wantOpError(t, err, net.ErrClosed, "read")
		_, err = client.Write([]byte{1})
		wantOpError(t, err, net.ErrClosed, "write")
		wantOpError(t, client.Close(), net.ErrClosed, "close")
		wantOpError(t, client.CloseWrite(), net.ErrClosed, "")
		wantOpError(t, client.SetDeadline(time.Time{}), net.ErrClosed, "set")

		for err = nil; err == nil; {
			_, err = server.Write(make([]byte, 1000))
		}
		if network == "rdma" {
			wantOpError(t, err, syscall.EPIPE, "the peer closed")
		}
		expect.OK(t, server.Close())
	})
}

func TestCloseWakesAWriterAndDeliversItsPart(t *testing.T) {
	skipInShortGuest(t)
	client, server := newRig(t, "rdma", smallBuffer).connect(t)
	var written int
	var writeErr error
	wait := inBackground(t, func() error {
		written, writeErr = client.Write(testbed.Pattern(1<<20, 4))
		return nil
	})
	first := make([]byte, 1)
	_, err := server.Read(first)
	expect.OK(t, errors.Join(err, client.Close()))
	wait()
	wantOpError(t, writeErr, net.ErrClosed, "write")
	checkRest(t, io.MultiReader(bytes.NewReader(first), server), written, 4)
}

func TestAKilledPeerIsNoEOF(t *testing.T) {
	skipOnShortMLX5(t)
	if !testbed.Real() {
		client, server := newRig(t, "rdma", 0).connect(t)
		checkCarries(t, client, server)
		socket.Abort(client)
		_, err := server.Read(make([]byte, 1))
		wantOpError(t, err, syscall.ECONNRESET, "died")
		return
	}
	if addr := testbed.Role(); addr != "" {
		conn, err := (&socket.Dialer{Device: testbed.One(t).Device}).Dial("rdma", addr)
		expect.OK(t, err)
		_, err = io.Copy(conn, conn)
		t.Fatalf("the child outlived its connection: %v", err)
	}
	r := newRig(t, "rdma", 0)
	child := testbed.Child(t, r.addr())
	expect.OK(t, child.Start())
	server := r.accept(t)
	checkCarries(t, server, server)
	expect.OK(t, child.Process.Kill())
	_, err := server.Read(make([]byte, 1))
	wantOpError(t, err, syscall.ECONNRESET, "died")
	_ = child.Wait() // it was killed
}

func TestReadFromAndWriteTo(t *testing.T) {
	skipInShortGuest(t)
	const size = 200_000
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newRig(t, network, smallBuffer)
		source, proxyIn := r.connect(t)
		proxyOut, sink := r.connect(t)
		data := testbed.Pattern(size, 5)
		waitSource := inBackground(t, func() error {
			n, err := source.ReadFrom(io.MultiReader(
				iotest.OneByteReader(bytes.NewReader(data[:3000])), iotest.HalfReader(bytes.NewReader(data[3000:9000])), iotest.DataErrReader(bytes.NewReader(data[9000:]))))
			if n != size {
				t.Errorf("ReadFrom counted %d bytes, want %d", n, size)
			}
			return errors.Join(err, source.CloseWrite())
		})
		waitProxy := inBackground(t, func() error {
			n, err := io.Copy(proxyOut, proxyIn)
			if n != size {
				t.Errorf("WriteTo counted %d bytes, want %d", n, size)
			}
			return errors.Join(err, proxyOut.CloseWrite())
		})
		checkRest(t, sink, size, 5)
		waitSource()
		waitProxy()
		_, err := sink.ReadFrom(iotest.ErrReader(os.ErrPermission))
		wantOpError(t, err, os.ErrPermission, "readfrom")
	})
}

func TestCloseDoesNotWaitForTheSourceOfReadFrom(t *testing.T) {
	skipInShortGuest(t)
	client, server := newRig(t, "rdma", 0).connect(t)
	source, feed := io.Pipe()
	var copyErr error
	wait := inBackground(t, func() error {
		_, copyErr = client.ReadFrom(source)
		return source.Close()
	})
	checkCarries(t, feed, server)
	expect.OK(t, client.Close())
	_, _ = feed.Write([]byte("late")) // ReadFrom may have noticed already
	wait()
	wantOpError(t, copyErr, net.ErrClosed, "")
	checkRest(t, server, 0, 0)
}

// An idleSource tells when it is first read, and then waits for its one byte.
type idleSource struct{ asked, proceed chan struct{} }

func (s idleSource) Read(p []byte) (int, error) {
	s.asked <- struct{}{}
	<-s.proceed
	return copy(p, "x"), io.EOF
}

// checkIdleSources writes beside so many calls of ReadFrom whose sources have nothing yet.
func checkIdleSources(t *testing.T, client, server *socket.Conn, count int) {
	t.Helper()
	source := idleSource{make(chan struct{}), make(chan struct{})}
	for range count {
		defer inBackground(t, func() error {
			_, err := client.ReadFrom(source)
			return err
		})()
		<-source.asked
	}
	func() {
		defer close(source.proceed)
		checkCarries(t, client, server)
	}()
	_, err := io.ReadFull(server, make([]byte, count))
	expect.OK(t, err)
}

func TestIdleSourcesOfReadFromStopNoWrite(t *testing.T) {
	skipInShortGuest(t)
	client, server := newRig(t, "rdma", 0).connect(t)
	checkIdleSources(t, client, server, 8) // a stream has no more send buffers
}

func TestTheSmallestStreamThatMemlockAdmitsWritesBesideReadFrom(t *testing.T) {
	skipInShortGuest(t)
	const bufferSize, chunk = 128 << 10, 8 << 10
	nodes := testbed.InProcess(t, 2)
	r := &rig{listener: listen(t, socket.ListenConfig{Device: nodes[1].Device}, "rdma", anyPort(nodes[1]))}
	dialer := socket.Dialer{Device: nodes[0].Device, BufferSize: bufferSize}
	for limit := uint64(bufferSize); ; limit += chunk / 2 {
		nodes[0].System.(*sim.Device).SetLockLimit(limit)
		conn, err := dialer.Dial("rdma", r.addr())
		if err != nil {
			wantOpError(t, err, uverbs.ErrMemlock, "locked-memory")
			continue
		}
		client, server := own(t, conn), r.accept(t)
		for server.RemoteAddr().String() != client.LocalAddr().String() {
			server = r.accept(t) // that one was given up by a dial above
		}
		checkIdleSources(t, client, server, 1)
		return
	}
}
