package pingpong

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// short is the time limit of a side that must run into it.
const short = 100 * time.Millisecond

// configs returns the settings of a server and a client in process. tests/interop runs real devices.
func configs(t *testing.T) (server, client Config) {
	var (
		both   [2]Config
		hosts  atomic.Uint32
		fabric = rdmatest.NewFabric(t)
	)
	open := func(netip.Addr) (*uverbs.Device, error) {
		return fabric.NewDevice(netip.AddrFrom4([4]byte{10, 0, 0, byte(hosts.Add(1))})), nil
	}
	for i := range both {
		both[i] = Config{
			Open: open, GIDIndex: -1, QueuePairs: 1, MTU: 1024, RecvDepth: 20, Size: 1000, Iterations: 30, Check: true, Events: true,
			Timeout: time.Minute, Output: new(bytes.Buffer), Progress: io.Discard,
		}
	}
	return both[0], both[1]
}

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// serve starts a server, and returns its address and a function that waits for its end.
func serve(ctx context.Context, t *testing.T, config Config) (address rendezvous.Client, result func() error) {
	listener, ended := listen(t), make(chan error, 1)
	go func() { ended <- Serve(ctx, listener, config) }()
	return rendezvous.Client{Address: listener.Addr().String()}, func() error { return <-ended }
}

func TestBothSidesFinish(t *testing.T) {
	for name, change := range map[string]func(*Config){
		"rc":        func(c *Config) { c.Size = 3*pageSize + 1 },
		"one byte":  func(c *Config) { c.Size, c.RecvDepth = 1, 1 },
		"polling":   func(c *Config) { c.Events, c.Iterations = false, 3 },
		"unchecked": func(c *Config) { c.Check = false },
		"by index":  func(c *Config) { c.GIDIndex = 0 },
		"uc":        func(c *Config) { c.Transport = uverbs.UC },
		"ud":        func(c *Config) { c.Transport = uverbs.UD },
		"srq":       func(c *Config) { c.SRQ, c.QueuePairs = true, 7 },
		"srq, few":  func(c *Config) { c.SRQ, c.QueuePairs, c.Iterations = true, 7, 2 },
	} {
		t.Run(name, func(t *testing.T) {
			server, client := configs(t)
			change(&server)
			change(&client)
			address, result := serve(t.Context(), t, server)
			expect.OK(t, errors.Join(Dial(t.Context(), address, client), result()))
			for _, config := range []Config{server, client} {
				if out := config.Output.(*bytes.Buffer).String(); !strings.Contains(out, " usec/iter\n") {
					t.Errorf("no result in:\n%s", out)
				}
			}
		})
	}
}

func TestMismatchesAreNamed(t *testing.T) {
	for want, change := range map[string]func(server, client *Config){
		"sent 999 bytes, not 1000":           func(_, c *Config) { c.Size-- },
		"with the same --transport, -s":      func(_, c *Config) { c.Size++ },
		"after 30 of 31 exchanges: nothing":  func(s, _ *Config) { s.Iterations, s.Timeout = 31, 10*short },
		"more addresses than this side":      func(_, c *Config) { c.SRQ = true },
		"give --srq to both sides":           func(s, _ *Config) { s.SRQ, s.Timeout = true, short },
		"has 3 queue pairs and this side 2":  func(s, c *Config) { s.SRQ, c.SRQ, s.QueuePairs, c.QueuePairs = true, true, 2, 3 },
		"has no GID 99; leave -g out, or -g": func(s, _ *Config) { s.GIDIndex = 99 },
	} {
		t.Run(want, func(t *testing.T) {
			server, client := configs(t)
			change(&server, &client)
			address, result := serve(t.Context(), t, server)
			ctx, cancel := context.WithCancel(t.Context())
			ended := make(chan error)
			go func() { ended <- Dial(ctx, address, client) }()
			expect.Text(t, result(), want)
			cancel()
			<-ended
		})
	}
}

func TestServerRefusesJunk(t *testing.T) {
	for junk, want := range map[string]string{
		"":                "hung up",
		sampleRecord[:20]: "hung up",
		"GET / \x1b[2J":   `"GET / \x1b[2J", which is not a pingpong address`,
		string(appendRecord(nil, uverbs.Endpoint{})):        "QP number 0",
		string(appendRecord(nil, uverbs.Endpoint{QPN: 17})): "sent no GID",
		sampleRecord + "hello":                              `"hello" in place of`,
	} {
		server, _ := configs(t)
		address, result := serve(t.Context(), t, server)
		conn, err := address.Dial(t.Context())
		expect.OK(t, err)
		_, err = io.WriteString(conn, junk)
		expect.OK(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
		expect.Text(t, result(), want)
		expect.OK(t, conn.Close())
	}
}

func TestClientWithoutAServer(t *testing.T) {
	_, client := configs(t)
	listener := listen(t) // it never answers
	client.Timeout = 5 * short
	address := rendezvous.Client{Address: listener.Addr().String()}
	expect.Text(t, Dial(t.Context(), address, client), "silent for 500ms")
	expect.OK(t, listener.Close())
	expect.Text(t, Dial(t.Context(), address, client), "start pingpong there")
}

func TestServerStopsWithItsContext(t *testing.T) {
	server, _ := configs(t)
	ctx, cancel := context.WithCancel(t.Context())
	_, result := serve(ctx, t, server)
	cancel()
	expect.Text(t, result(), context.Canceled.Error())
}

func TestEveryByteIsChecked(t *testing.T) {
	plain, patterned := make([]byte, pageSize+2), make([]byte, pageSize+2)
	checking := &Config{Check: true}
	new(Config).fillFirstMessage(plain)
	checking.fillFirstMessage(patterned)
	expect.OK(t, (&Config{SRQ: true}).checkFirstMessage(make([]byte, 9))) // as ibv_srq_pingpong sends it
	marked := bytes.Clone(plain)                                          // as a C client with -c sends it
	marked[0], marked[pageSize] = 0, 0
	for _, message := range [][]byte{plain, patterned, marked} {
		expect.OK(t, checking.checkFirstMessage(message))
		for _, at := range []int{0, 1, 2, pageSize - 1, pageSize, pageSize + 1} {
			spoiled := bytes.Clone(message)
			spoiled[at] = poison
			expect.Text(t, checking.checkFirstMessage(spoiled), "corrupted")
			expect.Text(t, checkEcho(spoiled, message), "corrupted")
		}
	}
}

func TestACompletionWithoutItsDataIsCaught(t *testing.T) {
	_, config := configs(t)
	s, err := newSide(&config, netip.Addr{}, true)
	expect.OK(t, err)
	expect.Text(t, s.take(&work.Completion{Len: uint32(config.Size)}), "byte 0 is 0xff")
}
