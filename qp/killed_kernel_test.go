//go:build kernel

package qp_test

import (
	"bufio"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
)

// The kernel tells the peer of a dialled connection. Only keep-alive finds out about the other kind.
func TestKilledPeerIsNoticed(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx := testbed.Context(t)
	if addrs := strings.Fields(testbed.Role()); len(addrs) == 2 {
		_, err := qp.Dial(ctx, addrs[0], on(a, qp.Config{DirectRecv: true}))
		expect.OK(t, err)
		stream, err := net.Dial("tcp", addrs[1])
		expect.OK(t, err)
		_, err = qp.Handshake(ctx, stream, on(a, qp.Config{}))
		expect.OK(t, err)
		fmt.Println("connected")
		<-ctx.Done()
		return
	}
	listener := listen(t, b, qp.Config{})
	tcp, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	defer tcp.Close()
	child := testbed.Child(t, listener.Addr().String()+" "+tcp.Addr().String())
	output, err := child.StdoutPipe()
	expect.OK(t, err)
	expect.OK(t, child.Start())

	dialled, err := listener.Accept(ctx)
	keep(t, dialled, err)
	stream, err := tcp.Accept()
	expect.OK(t, err)
	defer stream.Close()
	var config qp.Config
	if !b.IsRxe() { // the default of hardware is to retry for 17 s
		config.QP.AckTimeout = 250 * time.Millisecond
	}
	shaken, err := qp.Handshake(ctx, stream, on(b, config))
	keep(t, shaken, err)
	for lines := bufio.NewScanner(output); lines.Scan() && lines.Text() != "connected"; {
		t.Log(lines.Text())
	}
	sending := background(func() error { return dialled.Send(ctx, []byte("nobody receives this")) })
	receiving := background(func() error { _, err := shaken.Recv(ctx, nil); return err })

	expect.OK(t, child.Process.Kill())
	_ = child.Wait() // reports the kill
	start := time.Now()
	for _, err := range []error{sending(), receiving(), dialled.Send(ctx, nil), shaken.Send(ctx, nil)} {
		if err == nil || !strings.Contains(err.Error(), "died") || !strings.Contains(err.Error(), a.Addr.String()) {
			t.Errorf("got %v, want an error that names the peer and its death", err)
		}
	}
	if took := time.Since(start); took > noticeLimit {
		t.Errorf("it took %v", took)
	}
}
