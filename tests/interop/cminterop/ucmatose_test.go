//go:build kernel

package cminterop

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// On each connection the server sends its messages, then the client its own, and the server disconnects.
const connections, messages, messageSize = 3, 10, 100

var ucmatose = fmt.Sprintf("ucmatose -c %d -C %d -S %d", connections, messages, messageSize)

// A player takes one of ucmatose's two parts.
type player struct {
	pd     *uverbs.PD
	cq     *uverbs.CQ
	buffer *uverbs.MR
	qps    []*uverbs.QP
	conns  []*cm.Conn
}

func newPlayer(t *testing.T, device *uverbs.Device) *player {
	t.Helper()
	pd, err := device.NewPD()
	expect.OK(t, err)
	cq, err := device.NewCQ(uverbs.CQConfig{})
	expect.OK(t, err)
	buffer, err := pd.Alloc(messageSize, uverbs.LocalWrite)
	expect.OK(t, err)
	return &player{pd: pd, cq: cq, buffer: buffer}
}

// add returns a queue pair for conn, with all its receives posted.
func (p *player) add(t *testing.T, conn *cm.Conn) *uverbs.QP {
	t.Helper()
	t.Cleanup(func() { expect.OK(t, conn.Close()) })
	qp, err := p.pd.NewQP(uverbs.QPConfig{SendCQ: p.cq})
	expect.OK(t, err)
	for range messages {
		_, err := qp.PostRecv(work.Recv{Local: []work.SGE{p.buffer.Slice(0, messageSize)}})
		expect.OK(t, err)
	}
	p.qps, p.conns = append(p.qps, qp), append(p.conns, conn)
	return qp
}

func (p *player) sendAll(t *testing.T) {
	t.Helper()
	for _, qp := range p.qps {
		for range messages {
			_, err := qp.PostSend(work.Send{Op: work.OpSend, Flags: work.Unsignaled, Local: []work.SGE{p.buffer.Slice(0, messageSize)}})
			expect.OK(t, err)
		}
	}
}

func (p *player) receiveAll(t *testing.T) {
	t.Helper()
	for range connections * messages {
		var done [1]work.Completion
		_, err := p.cq.Wait(testbed.Context(t), done[:])
		expect.OK(t, err)
		if expect.OK(t, done[0].Err()); done[0].Op != work.OpRecv || done[0].Len != messageSize {
			t.Fatalf("got %+v", done[0])
		}
	}
}

func wantTransfers(t *testing.T, p *process) {
	t.Helper()
	if output := p.succeeds(t); !strings.Contains(output, "data transfers complete") || !strings.Contains(output, "return status 0") {
		t.Error("ucmatose did not finish its transfers")
	}
}

func TestUcmatoseAsServer(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx, server, us := testbed.Context(t), startServer(t, ucmatose, "7471"), newPlayer(t, a.Device)
	for range connections {
		conn, err := cm.Resolve(ctx, netip.AddrPortFrom(b.Addr, 7471).String(), cm.Config{Device: a.Device})
		expect.OK(t, err)
		expect.OK(t, conn.Connect(ctx, us.add(t, conn), cm.Params{}))
	}
	us.receiveAll(t)
	us.sendAll(t)
	wantTransfers(t, server) // which ends only when each of its disconnects is answered
	for _, conn := range us.conns {
		if err := conn.Err(); !errors.Is(err, cm.ErrDisconnected) {
			t.Errorf("the connection ended with %v", err)
		}
	}
}

func TestUcmatoseAsClient(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx, us := testbed.Context(t), newPlayer(t, b.Device)
	listener, err := cm.Listen(":0", cm.Config{})
	expect.OK(t, err)
	defer listener.Close()
	client := start(t, fmt.Sprintf("%s -b %v -s %v -p %d", ucmatose, a.Addr, b.Addr, listener.Addr().Port()))
	for range connections {
		conn, err := listener.Next(ctx)
		expect.OK(t, err)
		qp := us.add(t, conn)
		expect.OK(t, conn.Accept(ctx, qp, cm.Params{}))
		// ucmatose asks for 5 and 0.
		if attr, err := qp.Query(); err != nil || attr.Retries != b.DefaultRetries() || attr.RNRRetries != uverbs.RetryForever {
			t.Errorf("the queue pair has %+v (%v)", attr, err)
		}
	}
	us.sendAll(t)
	us.receiveAll(t)
	for _, conn := range us.conns {
		expect.OK(t, conn.Disconnect())
	}
	wantTransfers(t, client)
}
