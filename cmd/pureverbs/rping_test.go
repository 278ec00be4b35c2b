package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// startRpingServer returns a client for a new server, and a function that waits for the server's end.
func startRpingServer(ctx context.Context, t *testing.T, persistent bool) (client *rping, wait func() (stdout string, err error)) {
	t.Helper()
	nodes := testbed.InProcess(t, 2)
	var stdout strings.Builder
	log, stderr := io.Pipe()
	server := &rping{server: true, persistent: persistent, verbose: true, size: 100, config: cm.Config{Device: nodes[0].Device}, stdout: &stdout, stderr: stderr}
	result := make(chan error)
	go func() {
		err := server.run(ctx)
		stderr.CloseWithError(err)
		result <- err
	}()
	lines := bufio.NewReader(log)
	line, err := lines.ReadString('\n')
	expect.OK(t, err)
	go func() { _, _ = io.Copy(io.Discard, lines) }()
	port := netip.MustParseAddrPort(strings.TrimSpace(strings.TrimPrefix(line, "listening on "))).Port()
	client = &rping{client: true, validate: true, host: nodes[0].Addr.String(), port: port, size: 30, count: 2, config: cm.Config{Device: nodes[1].Device}}
	return client, func() (string, error) {
		err := <-result
		return stdout.String(), err
	}
}

func TestRping(t *testing.T) {
	ctx := testbed.Context(t)
	client, wait := startRpingServer(ctx, t, false)
	var stdout strings.Builder
	client.verbose, client.stdout = true, &stdout
	expect.OK(t, client.run(ctx))
	served, err := wait()
	expect.OK(t, err)
	const want = "ping data: rdma-ping-0: ABCDEFGHIJKLMNOP\nping data: rdma-ping-1: BCDEFGHIJKLMNOPQ\n"
	if stdout.String() != want || served != strings.ReplaceAll(want, "ping data", "server ping data") {
		t.Errorf("the client printed:\n%sand the server:\n%s", &stdout, served)
	}
}

func TestRpingTriesEachAddressOfAName(t *testing.T) {
	ctx := testbed.Context(t)
	client, wait := startRpingServer(ctx, t, false)
	own, _, err := client.config.Device.Source(0, uverbs.GID{}, netip.Addr{})
	expect.OK(t, err)
	expect.Error(t, client.pingFirst(ctx, []netip.Addr{own.Addr}), syscall.ECONNREFUSED)
	expect.OK(t, client.pingFirst(ctx, []netip.Addr{own.Addr, netip.MustParseAddr(client.host)}))
	_, err = wait()
	expect.OK(t, err)
}

func TestRpingPersistentServerOutlivesABadClient(t *testing.T) {
	ctx, stop := context.WithCancel(testbed.Context(t))
	defer stop()
	client, wait := startRpingServer(ctx, t, true)
	client.size = 101
	if err := client.run(ctx); !errors.Is(err, cm.ErrDisconnected) {
		t.Errorf("a ping that is too large gives %v", err)
	}
	client.size = 100
	expect.OK(t, client.run(ctx))
	stop()
	if _, err := wait(); !errors.Is(err, context.Canceled) {
		t.Errorf("the server ended with %v", err)
	}
}

func TestRpingServerChecksItsClient(t *testing.T) {
	const ping = "\x1b[2J\nno NUL"
	for want, sizes := range map[string][]uint64{
		"has 4294967295 bytes, but this server takes 1 to 100": {1<<32 - 1},
		"has 0 bytes": {0},
		"offers 3 bytes for the answer to a ping of 11": {uint64(len(ping)), 3},
	} {
		ctx := testbed.Context(t)
		client, wait := startRpingServer(ctx, t, false)
		conn, err := client.resolve(ctx, netip.AddrPortFrom(netip.MustParseAddr(client.host), client.port).String())
		expect.OK(t, err)
		err = client.converse(ctx, conn, conn.Connect, func(s *rpingSession, ctx context.Context) error {
			mr, err := s.pd.Register([]byte(ping), uverbs.RemoteRead)
			expect.OK(t, err)
			for _, size := range sizes {
				offer := mr.Remote()
				offer.Len = size
				_, err = s.exchange(ctx, offer)
			}
			return err
		})
		stdout, serverErr := wait()
		if !errors.Is(err, cm.ErrDisconnected) || serverErr == nil || !strings.Contains(serverErr.Error(), want) {
			t.Errorf("want %q; the server ended with %v, and the client with %v", want, serverErr, err)
		}
		if len(sizes) > 1 && stdout != `server ping data: \x1b[2J\nno NUL`+"\n" {
			t.Errorf("the server printed %q", stdout)
		}
	}
}

func TestRpingValidates(t *testing.T) {
	ctx, nodes := testbed.Context(t), testbed.InProcess(t, 1)
	config := cm.Config{Device: nodes[0].Device}
	listener, err := cm.Listen(":7174", config)
	expect.OK(t, err)
	defer listener.Close()
	result := make(chan error)
	go func() {
		result <- (&rping{client: true, validate: true, host: nodes[0].Addr.String(), port: rpingPort, size: 64, config: config}).run(ctx)
	}()
	conn, err := listener.Next(ctx)
	expect.OK(t, err)
	idler := &rping{server: true, config: config}
	expect.OK(t, idler.converse(ctx, conn, conn.Accept, func(s *rpingSession, ctx context.Context) error {
		_, err := s.receive(ctx)
		for err == nil {
			_, err = s.exchange(ctx, work.Remote{})
		}
		return err
	}))
	if err := <-result; err == nil || !strings.Contains(err.Error(), "ping 0: data mismatch") {
		t.Errorf("against a server that writes nothing back, the client ended with %v", err)
	}
}

// A hook is an output that calls a function when it is given a text.
type hook struct {
	text string
	call func()
}

func (h hook) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte(h.text)) {
		h.call()
	}
	return len(p), nil
}

// rpingPair returns a server and a client that have not started.
func rpingPair(a, b *testbed.Node) (server, client *rping) {
	server = &rping{server: true, port: rpingPort, size: 64, config: cm.Config{Device: a.Device}, stderr: io.Discard}
	client = &rping{
		client: true, validate: true, host: a.Addr.String(), port: rpingPort, size: 64, count: 2, config: cm.Config{Device: b.Device}, serverWait: time.Hour,
	}
	return server, client
}

func TestRpingClientWaitsForItsServer(t *testing.T) {
	ctx, nodes, served := testbed.Context(t), testbed.InProcess(t, 2), make(chan error, 1)
	server, client := rpingPair(nodes[0], nodes[1])
	client.stderr = hook{"waiting up to", func() { go func() { served <- server.run(ctx) }() }}
	expect.OK(t, client.run(ctx))
	expect.OK(t, <-served)
}

func TestRpingServerTellsASlowClientFromADeadOne(t *testing.T) {
	ctx, nodes := testbed.Context(t), testbed.InProcess(t, 2)
	server, client := rpingPair(nodes[0], nodes[1])
	probed, served, ended := make(chan struct{}, 100), make(chan error, 1), make(chan struct{})
	server.debug, server.stdout = true, hook{"probing", func() { probed <- struct{}{} }}
	go func() {
		defer close(ended)
		served <- server.run(ctx)
	}()
	pings := 0
	client.verbose, client.count, client.stdout = true, 3, hook{"ping data", func() {
		pings++
		if pings == 2 {
			testbed.Cut(t, nodes[0], nodes[1])
			<-ended
			return
		}
		select {
		case <-probed:
		case <-ended:
		}
	}}
	if client.run(ctx) == nil {
		t.Error("the client finished across a cut link")
	}
	expect.Text(t, <-served, "went away", "its host has died")
	if pings != 2 {
		t.Errorf("the server gave up on its client after %d pings, not 2", pings)
	}
}

func TestRpingUsage(t *testing.T) {
	for line, text := range map[string]string{
		"": "either -s", "-sc": "either -s", "-c": "-a HOST", "-s -S 25": "26 to 65535", "-s -S65536": "26 to 65535",
		"-s -C -1": "negative", "-s -p 70000": "out of range", "-c -a 127.0.0.1 -p 0": "not 0", "-s extra": "unexpected argument",
		"-c -a 127.0.0.1:7": "give that with -p", "-s -S 64K": "26 to 65535",
	} {
		execute(t.Context(), strings.Fields("rping "+line)...).want(t, exitUsage, text)
	}
}

func FuzzRpingMessage(f *testing.F) {
	f.Add([]byte("0123456789abcdef"))
	f.Add([]byte("short"))
	f.Fuzz(func(t *testing.T, message []byte) {
		buffer, err := parseRpingMessage(message)
		if (err == nil) != (len(message) == rpingMessageSize) || err == nil && !bytes.Equal(appendRpingMessage(nil, buffer), message) {
			t.Errorf("%x gives %v, %v", message, buffer, err)
		}
	})
}
