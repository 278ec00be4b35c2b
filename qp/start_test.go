package qp_test

import (
	"context"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestStartedRequestsKeepTheirOrderBeyondQueueAndWindow(t *testing.T) {
	const count = 60
	client, server := pair(t, qp.Config{SendDepth: 4}, qp.Config{RecvDepth: 2})
	ctx, words := testbed.Context(t), alloc(t, server.PD(), count, everyRight)
	var ops []*qp.Op
	for i := range count {
		inline := []byte{byte(i + 1)}
		op, err := client.Start(work.Send{Op: work.OpWrite, Inline: inline, Remote: words.Remote().Slice(i, i+1)}, work.Send{Op: work.OpSendImm, Imm: uint32(i)})
		expect.OK(t, err)
		ops, inline[0] = append(ops, op), 0
	}
	last := ops[count-1]
	expect.Error(t, last.Wait(&endsOnceWaitedOn{Context: t.Context()}), context.Canceled)
	expect.OK(t, last.Err())
	// Nobody waits at the client, whose requests must move on all the same.
	for i := range count {
		if got, err := server.Recv(ctx, nil); err != nil || got.Imm != uint32(i) || words.Bytes()[i] != byte(i+1) {
			t.Fatalf("message %d is %+v (%v), after the byte %d", i, got, err, words.Bytes()[i])
		}
	}
	<-last.Done()
	for _, op := range ops {
		expect.OK(t, op.Wait(ctx))
	}
}

func TestStartRefusesAllOrNothing(t *testing.T) {
	client, server := pair(t, qp.Config{}, qp.Config{})
	_, err := client.Start(work.Send{Op: work.OpSend, Inline: []byte("never")}, work.Send{Op: work.OpWrite, Inline: make([]byte, 8)})
	expect.Error(t, err, uverbs.ErrInvalid, "request 1")
	none, err := client.Start()
	expect.OK(t, err)
	<-none.Done()
	expect.OK(t, client.Send(testbed.Context(t), []byte("first")))
	wantText(t, server, "first")
}

func TestCloseEndsEveryOp(t *testing.T) {
	client, _ := pair(t, qp.Config{SendDepth: 2}, qp.Config{DirectRecv: true})
	var ops []*qp.Op
	for range 3 {
		op, err := client.Start(work.Send{Op: work.OpSend})
		expect.OK(t, err)
		ops = append(ops, op)
	}
	done := ops[1].Done()
	expect.OK(t, client.Close())
	<-done
	for _, op := range ops {
		expect.Error(t, op.Err(), uverbs.ErrClosed)
		expect.Error(t, op.Wait(testbed.Context(t)), uverbs.ErrClosed)
	}
	_, err := client.Start(work.Send{Op: work.OpSend})
	expect.Error(t, err, uverbs.ErrClosed)
}

func TestBuffersGoWithoutACopy(t *testing.T) {
	const size = 5000
	client, server := pair(t, qp.Config{}, qp.Config{})
	ctx, region := testbed.Context(t), alloc(t, server.PD(), size, everyRight)
	out, err := client.Buffer(size)
	expect.OK(t, err)
	in, err := client.Buffer(size)
	expect.OK(t, err)
	testbed.Fill(out.Bytes, 1)
	expect.OK(t, client.WriteFrom(ctx, region.Remote(), out.Slice(0, size)))
	expect.OK(t, client.ReadInto(ctx, region.Remote(), in.Slice(0, size)))
	testbed.Check(t, in.Bytes, 1)
	expect.Error(t, client.WriteFrom(ctx, region.Remote(), out.Slice(0, size+1)), uverbs.ErrInvalid, "Slice")

	out.Release()
	again, err := client.Buffer(size)
	expect.OK(t, err)
	out.Release() // which must not free it for its new holder
	other, err := client.Buffer(size)
	expect.OK(t, err)
	if &again.Bytes[0] != &out.Bytes[0] || &other.Bytes[0] == &again.Bytes[0] {
		t.Error("a buffer that was released once must be lent once")
	}
	for _, size := range []int{-1, 0, 1<<30 + 1} {
		_, err = client.Buffer(size)
		expect.Error(t, err, uverbs.ErrInvalid, "between 1 and")
	}
	expect.OK(t, client.Close())
	_, err = client.Buffer(1)
	expect.Error(t, err, uverbs.ErrClosed)
}
