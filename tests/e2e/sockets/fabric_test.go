//go:build kernel

package sockets

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

// A program is a running command, whose output can be read line by line.
type program struct {
	t      *testing.T
	cmd    *exec.Cmd
	output *bufio.Reader
}

func start(t *testing.T, format string, args ...any) *program {
	if testbed.Guest() {
		// libfabric looks through the kernel's symbols for GPU support, which takes seconds under emulation.
		const symbols = "/proc/kallsyms"
		expect.OK(t, syscall.Mount(os.DevNull, symbols, "", syscall.MS_BIND, ""))
		t.Cleanup(func() { expect.OK(t, syscall.Unmount(symbols, syscall.MNT_DETACH)) })
	}
	words := strings.Fields(fmt.Sprintf(format, args...))
	cmd := exec.CommandContext(testbed.Context(t), words[0], words[1:]...)
	cmd.Env, cmd.Stderr = append(cmd.Environ(), "FI_PROVIDER=verbs"), t.Output() // the others are slow to start
	output, err := cmd.StdoutPipe()
	expect.OK(t, errors.Join(err, cmd.Start()))
	t.Cleanup(func() { _ = cmd.Wait() }) // for a test that failed; its context has killed the program
	return &program{t, cmd, bufio.NewReader(output)}
}

func (p *program) scan(format string, args ...any) {
	p.t.Helper()
	line, err := p.output.ReadString('\n')
	if _, scanErr := fmt.Sscanf(line, format+"\n", args...); err != nil || scanErr != nil {
		p.t.Fatalf("%s printed %q (%v), want %q", p.cmd, line, err, format)
	}
}

func (p *program) wait() {
	p.t.Helper()
	rest, err := io.ReadAll(p.output)
	if err := errors.Join(err, p.cmd.Wait()); err != nil {
		p.t.Fatalf("%s: %v\n%s", p.cmd, err, rest)
	}
}

// An end is either of our message sockets, connected.
type end struct {
	peerData []byte
	send     func(message []byte)
	expect   func(message []byte)
	close    func()
}

const largestMessage = 64 << 10

func compare(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes %.20q, want %d bytes %.20q", len(got), got, len(want), want)
	}
}

// dialEnd sends from the pool and from registered memory by turns.
func dialEnd(t *testing.T, node *testbed.Node, addr string, userData []byte) end {
	ctx := testbed.Context(t)
	sender, err := socket.DialSender(ctx, "rdma", addr, socket.Config{Device: node.Device, Buffers: 2, MaxReply: largestMessage, UserData: userData})
	expect.OK(t, err)
	t.Cleanup(func() { sender.Close() })
	memory, pooled := make([]byte, largestMessage), false
	expect.OK(t, sender.Register(memory))
	return end{
		peerData: sender.PeerData(),
		send: func(message []byte) {
			if pooled = !pooled; pooled {
				b, err := sender.Buffer(ctx)
				expect.OK(t, err)
				b.Data = append(b.Data, message...)
				expect.OK(t, sender.SendBuffer(b))
				return
			}
			size, results := copy(memory, message), make([]socket.Result, 1)
			expect.OK(t, sender.Send(1, memory[:size/2], memory[size/2:size]))
			_, err := sender.Completed(ctx, results)
			expect.OK(t, errors.Join(err, results[0].Err))
		},
		expect: func(message []byte) {
			got := make([]byte, len(message))
			n, err := sender.Recv(ctx, got)
			expect.OK(t, err)
			compare(t, got[:n], message)
		},
		close: func() { sender.Close() },
	}
}

func listenEnd(t *testing.T, node *testbed.Node, userData []byte) (addr *net.TCPAddr, accept func() end) {
	ctx := testbed.Context(t)
	receiver, err := socket.ListenMessages("rdma", anyPort(node), socket.Config{Device: node.Device, Buffers: 4, UserData: userData})
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, receiver.Close()) })
	return receiver.Addr().(*net.TCPAddr), func() end {
		peer := next(ctx, t, receiver, socket.Connected).From
		return end{
			peerData: peer.UserData(),
			send:     func(message []byte) { expect.OK(t, peer.Reply(ctx, message)) },
			expect: func(message []byte) {
				m := next(ctx, t, receiver, socket.Received)
				defer m.Release()
				compare(t, m.Data, message)
			},
			close: func() {
				expect.OK(t, peer.Close())
				next(ctx, t, receiver, socket.Left)
			},
		}
	}
}

func next(ctx context.Context, t *testing.T, receiver *socket.Receiver, want socket.Kind) socket.Message {
	t.Helper()
	m, err := receiver.Next(ctx)
	if err != nil || m.Kind != want || m.Err != nil {
		t.Fatalf("got %v (%v) and %v, want %v", m.Kind, m.Err, err, want)
	}
	return m
}

// exchange plays one round, which the dialer opens.
func (e end) exchange(message []byte, dialed bool) {
	if dialed {
		e.send(message)
	}
	if e.expect(message); !dialed {
		e.send(message)
	}
}

func TestLibfabric(t *testing.T) {
	t.Parallel()
	const count = 24
	converse := func(t *testing.T, peer *program, ours end, dialed bool) {
		peer.scan("peer pureverbs")
		compare(t, ours.peerData, []byte("libfabric"))
		for i := range count {
			message := make([]byte, i*i*211%(largestMessage+1))
			for j := range message {
				message[j] = byte(i + j + j/251)
			}
			ours.exchange(message, dialed)
		}
		if !dialed {
			ours.close()
		}
		peer.wait()
	}
	t.Run("receives", func(t *testing.T) {
		t.Parallel()
		a, b := testbed.Pair(t)
		peer, addr := start(t, "fabric_peer receive %v 0 %d", b.Addr, count), net.TCPAddr{IP: b.Addr.AsSlice()}
		peer.scan("listening %d", &addr.Port)
		converse(t, peer, dialEnd(t, a, addr.String(), []byte("pureverbs")), true)
	})
	t.Run("sends", func(t *testing.T) {
		t.Parallel()
		addr, accept := listenEnd(t, testbed.One(t), []byte("pureverbs"))
		peer := start(t, "fabric_peer send %v %d %d", addr.IP, addr.Port, count)
		converse(t, peer, accept(), false)
	})
}
