package socket_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

const loopback = "127.0.0.1:0"

// cutTCP has this process's socket from local to remote drop every packet that comes for it. That needs no privilege.
func cutTCP(t *testing.T, local, remote net.Addr) {
	t.Helper()
	hasPort := func(query func(int) (unix.Sockaddr, error), fd int, want net.Addr) bool {
		got, _ := query(fd) // most descriptors are something else
		addr, isIPv4 := got.(*unix.SockaddrInet4)
		return isIPv4 && addr.Port == want.(*net.TCPAddr).Port
	}
	entries, err := os.ReadDir("/proc/self/fd")
	expect.OK(t, err)
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if hasPort(unix.Getsockname, fd, local) && hasPort(unix.Getpeername, fd, remote) {
			dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
			expect.OK(t, unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll))
			return
		}
	}
	t.Fatalf("no socket leads from %v to %v", local, remote)
}

// tcpMessages returns the two ends of a connection.
func tcpMessages(t *testing.T, config socket.Config) (*socket.Sender, *socket.Receiver, *socket.Peer) {
	t.Helper()
	receiver, err := socket.ListenMessages("tcp", loopback, config)
	expect.OK(t, err)
	t.Cleanup(func() { receiver.Close() })
	sender, err := socket.DialSender(testbed.Context(t), "tcp", receiver.Addr().String(), config)
	expect.OK(t, err)
	t.Cleanup(func() { sender.Close() })
	connected, err := receiver.Next(testbed.Context(t))
	expect.OK(t, err)
	return sender, receiver, connected.From
}

// A tcpWay sends over a new connection. confirm promises that received will return everything.
type tcpWay func(t *testing.T) (send func([]byte) error, cut func(), confirm func() error, received io.Reader)

func overSender(confirm func(context.Context, *socket.Sender) error) tcpWay {
	return func(t *testing.T) (func([]byte) error, func(), func() error, io.Reader) {
		const patience = 300 * time.Millisecond
		ctx := testbed.Context(t)
		sender, receiver, _ := tcpMessages(t, socket.Config{Linger: patience})
		r, w := io.Pipe()
		t.Cleanup(func() { r.Close() })
		go func() {
			defer w.Close()
			for m, err := receiver.Next(ctx); err == nil && m.Kind == socket.Received; m, err = receiver.Next(ctx) {
				_, _ = w.Write(m.Data) // the test may have ended
				m.Release()
			}
		}()
		return func(data []byte) error { return sendCopy(ctx, sender, data) },
			func() { cutTCP(t, sender.RemoteAddr(), sender.LocalAddr()) },
			func() error {
				ctx, cancel := context.WithTimeout(ctx, patience)
				defer cancel()
				return confirm(ctx, sender)
			}, r
	}
}

func tcpStream(t *testing.T) (client, server *socket.Conn) {
	r := &rig{network: "tcp", listener: listen(t, socket.ListenConfig{}, "tcp", loopback)}
	return r.connect(t)
}

func overTCPStream(t *testing.T) (func([]byte) error, func(), func() error, io.Reader) {
	client, server := tcpStream(t)
	send := func(data []byte) error {
		_, err := client.Write(data)
		return err
	}
	return send, func() { cutTCP(t, server.LocalAddr(), server.RemoteAddr()) }, client.Close, server
}

func TestNilMeansDeliveredOverTCP(t *testing.T) {
	skipInShortGuest(t)
	t.Parallel()
	const seeds, pieces = 8, 3
	var running sync.WaitGroup
	defer running.Wait()
	for name, way := range map[string]tcpWay{
		"Sender Flush": overSender(func(ctx context.Context, s *socket.Sender) error { return s.Flush(ctx) }),
		"Sender Close": overSender(func(_ context.Context, s *socket.Sender) error { return s.Close() }),
		"stream Close": overTCPStream,
	} {
		for seed := range uint64(seeds) {
			running.Go(func() {
				t.Run(fmt.Sprint(name, " ", seed), func(t *testing.T) {
					send, cut, confirm, received := way(t)
					random := rand.New(rand.NewPCG(seed, 0))
					var sent []byte
					var err error
					cutAfter := random.IntN(pieces + 1)
					for i := 0; ; i++ {
						if i == cutAfter {
							cut()
						}
						if i == pieces {
							break
						}
						piece := testbed.Pattern(1+random.IntN(4000), seed)
						sent, err = append(sent, piece...), cmp.Or(err, send(piece))
					}
					if cmp.Or(err, confirm()) != nil {
						return
					}
					if cutAfter < pieces {
						t.Fatalf("the sender saw only nil, although the link was cut after %d of %d pieces", cutAfter, pieces)
					}
					got := make([]byte, len(sent))
					_, err = io.ReadFull(received, got)
					if err != nil || !bytes.Equal(got, sent) {
						t.Errorf("the sender saw only nil, but the receiver lacks some of the %d bytes: %v", len(sent), err)
					}
				})
			})
		}
	}
}

func TestSenderCloseReportsASlowReceiver(t *testing.T) {
	skipInShortGuest(t)
	ctx := testbed.Context(t)
	sender, _, _ := tcpMessages(t, socket.Config{Buffers: 1, Linger: 100 * time.Millisecond})
	// The kernels take all this, but most of it stays in the sender's. With more buffers the receiver would read ahead,
	// for which its kernel may enlarge the window until everything fits.
	for range 120 {
		expect.OK(t, sendCopy(ctx, sender, make([]byte, 4096)))
	}
	wantOpError(t, sender.Close(), net.ErrClosed, "Config.Linger")
}

func TestSenderCloseReportsAReceiverThatClosedFirst(t *testing.T) {
	skipInShortGuest(t)
	ctx := testbed.Context(t)
	sender, receiver, _ := tcpMessages(t, socket.Config{Buffers: 1})
	for range 4 {
		expect.OK(t, sendCopy(ctx, sender, make([]byte, 8192)))
	}
	expect.OK(t, sender.Flush(ctx))
	expect.OK(t, receiver.Close())
	_, err := sender.Recv(ctx, nil)
	expect.Error(t, err, syscall.ECONNRESET)
	wantOpError(t, sender.Close(), syscall.ECONNRESET, "may not have read the last messages")
}

func TestClosingAReceiverReportsLostReplies(t *testing.T) {
	skipInShortGuest(t)
	for _, wholly := range []bool{false, true} {
		sender, receiver, peer := tcpMessages(t, socket.Config{Linger: 100 * time.Millisecond})
		cutTCP(t, sender.LocalAddr(), sender.RemoteAddr())
		expect.OK(t, peer.Reply(testbed.Context(t), []byte("done")))
		closing := peer.Close
		if wholly {
			closing = receiver.Close
		}
		expect.Error(t, closing(), syscall.ETIMEDOUT, "the last 8 bytes")
	}
}

func TestStreamCloseReportsWhatAClosedPeerMissed(t *testing.T) {
	skipInShortGuest(t)
	client, server := tcpStream(t)
	expect.OK(t, server.Close())
	checkRest(t, client, 0, 0)
	_, err := client.Write([]byte("late"))
	expect.OK(t, err)
	wantOpError(t, client.Close(), syscall.ECONNRESET, "the last 4 bytes")
}
