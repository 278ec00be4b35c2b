package session

import (
	"io"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/work"
)

func TestEmptySendThatLooksLikeControlArrives(t *testing.T) {
	for _, direct := range []bool{false, true} {
		a, b := joined(t, Config{}, Config{DirectRecv: direct})
		ctx, sent := testbed.Context(t), make(chan error, 1)
		if a.control(controlBye, 0).Op != work.OpSendImm {
			t.Fatal("the two sides have not agreed on sends")
		}
		go func() { sent <- a.Send(ctx, work.OpSendImm, nil, controlMark|controlBye) }()
		if got := b.Recv(ctx, make([]byte, 8)); got != (Result{Imm: controlMark | controlBye, HasImm: true}) {
			t.Errorf("with DirectRecv %t: got %+v", direct, got)
		}
		expect.OK(t, <-sent)
	}
}

// The buffers for control messages then have no place of their own.
func TestWindowAsDeepAsTheDeviceAllows(t *testing.T) {
	const depth = 16
	domain, err := NewDomain(testbed.One(t).Device, DomainConfig{MaxMessage: 64})
	expect.OK(t, err)
	defer domain.Close()
	domain.attr.MaxDepth = depth
	c, err := Loopback(Config{Protocol: ProtocolQP, Domain: domain, RecvDepth: depth})
	expect.OK(t, err)
	if got := c.qp.Config().RecvDepth; got != depth {
		t.Fatalf("the receive queue holds %d, want %d", got, depth)
	}
	ctx := testbed.Context(t)
	for imm := range uint32(depth) {
		expect.OK(t, c.Send(ctx, work.OpSendImm, nil, imm))
	}
	expect.OK(t, c.Shutdown(ctx))
	for imm := range uint32(depth) {
		if got := c.Recv(ctx, nil); got.Err != nil || got.Imm != imm {
			t.Fatalf("message %d is %+v", imm, got)
		}
	}
	expect.Error(t, c.Recv(ctx, nil).Err, io.EOF)
}
