//go:build kernel

package qp_test

import (
	"bufio"
	"context"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
)

// The stopped server has fewer buffers than it has granted credits, so half of the sends to it stay with the device.
func TestStoppedServerHoldsUpNoOther(t *testing.T) {
	const connections, messages, size = 16, 8, 1000
	a, b := testbed.Pair(t)
	ctx := testbed.Context(t)
	if testbed.Role() == "server" {
		listener := listen(t, b, qp.Config{Domain: newDomain(t, b, qp.DomainConfig{RecvBuffers: 64})})
		fmt.Println("listening on", listener.Addr())
		<-ctx.Done()
		return
	}
	child := testbed.Child(t, "server")
	output, err := child.StdoutPipe()
	expect.OK(t, err)
	expect.OK(t, child.Start())
	addr, found := "", false
	for lines := bufio.NewScanner(output); !found && lines.Scan(); {
		addr, found = strings.CutPrefix(lines.Text(), "listening on ")
	}
	config := qp.Config{Domain: newDomain(t, a, qp.DomainConfig{MaxMessage: 1024})}
	var stalled []*qp.Conn
	for range connections {
		conn, err := qp.Dial(ctx, addr, config)
		expect.OK(t, err)
		stalled = append(stalled, conn)
	}
	sound, peer := dial(t, a, listen(t, b, qp.Config{}), config)
	expect.OK(t, child.Process.Signal(syscall.SIGSTOP))

	sending, cancel := context.WithCancel(ctx)
	var senders, waiting sync.WaitGroup
	for _, conn := range stalled {
		for range messages {
			waiting.Add(1)
			senders.Go(func() {
				parked := sync.OnceFunc(waiting.Done)
				defer parked()
				_ = conn.Send(reportsParking{sending, parked}, make([]byte, size))
			})
		}
	}
	waiting.Wait()
	for range 4 * messages {
		message := make([]byte, size)
		expect.OK(t, sound.Send(ctx, message))
		_, err := peer.Recv(ctx, message)
		expect.OK(t, err)
	}
	cancel()
	senders.Wait()
	expect.OK(t, child.Process.Kill())
	_ = child.Wait() // reports the kill
}

// A reportsParking context tells when a call parks on it.
type reportsParking struct {
	context.Context
	parked func()
}

func (c reportsParking) Done() <-chan struct{} {
	c.parked()
	return c.Context.Done()
}
