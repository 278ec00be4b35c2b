package qp_test

import (
	"context"
	"errors"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func shortly(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

func TestCancelledRecvLosesNoMessage(t *testing.T) {
	const count = 100
	client, server := pair(t, qp.Config{}, qp.Config{})
	ctx := testbed.Context(t)
	buf := make([]byte, 8)
	_, err := server.Recv(shortly(t, time.Millisecond), buf)
	expect.Error(t, err, context.DeadlineExceeded)

	sent := background(func() error {
		for i := range count {
			if err := client.Send(ctx, []byte(strconv.Itoa(i))); err != nil {
				return err
			}
			time.Sleep(time.Duration(i%5) * 20 * time.Microsecond) // so that arrivals and deadlines meet at every point
		}
		return nil
	})
	for next, try := 0, 0; next < count && ctx.Err() == nil; try++ {
		message, err := server.Recv(shortly(t, time.Duration(try%7)*50*time.Microsecond), buf)
		if errors.Is(err, context.DeadlineExceeded) {
			runtime.Gosched()
			continue
		}
		if err != nil || string(buf[:message.Len]) != strconv.Itoa(next) {
			t.Fatalf("message %d arrived as %q, %v", next, buf[:message.Len], err)
		}
		next++
	}
	expect.OK(t, sent())
}

func TestSlowReaderHoldsBackOnlySends(t *testing.T) {
	const window = 2
	client, server := pair(t, qp.Config{}, qp.Config{RecvDepth: window})
	ctx := testbed.Context(t)
	for i := range window {
		expect.OK(t, client.Send(ctx, []byte(strconv.Itoa(i))))
	}
	for _, size := range []int{1, 1000} {
		expect.Error(t, client.Send(shortly(t, 5*time.Millisecond), make([]byte, size)), context.DeadlineExceeded)
	}
	sent := background(func() error { return client.Send(ctx, []byte(strconv.Itoa(window))) })
	expect.OK(t, client.Write(ctx, alloc(t, server.PD(), 1000, everyRight).Remote(), make([]byte, 1000)))
	for i := range window + 1 {
		wantText(t, server, strconv.Itoa(i))
	}
	expect.OK(t, sent())
}

func TestCancellingASendOfRegisteredMemoryEndsTheConnection(t *testing.T) {
	// With DirectRecv at the peer, a send stays with the device until somebody receives.
	client, _ := pair(t, qp.Config{}, qp.Config{DirectRecv: true})
	bystander := background(func() error {
		_, err := client.Recv(testbed.Context(t), nil)
		return err
	})
	err := client.Send(&endsOnceWaitedOn{Context: t.Context()}, alloc(t, client.PD(), 1000, 0).Bytes())
	expect.Error(t, err, context.Canceled, "ended the connection")
	if err = bystander(); errors.Is(err, context.Canceled) {
		t.Errorf("another caller's error matches a context that is not its own: %v", err)
	}
	expect.Error(t, err, qp.ErrInterrupted)
	expect.Error(t, client.Send(testbed.Context(t), nil), qp.ErrInterrupted)
}

func TestCancellingASendOfACopyGivesUpOnlyTheWait(t *testing.T) {
	client, server := pair(t, qp.Config{}, qp.Config{DirectRecv: true})
	ctx, sizes := testbed.Context(t), []int{8, 1000, 200_000}
	for _, size := range sizes {
		message := testbed.Pattern(size, uint64(size))
		err := client.Send(&endsOnceWaitedOn{Context: t.Context()}, message)
		expect.Error(t, err, context.Canceled, "may still take effect")
		expect.Error(t, err, qp.ErrMayComplete)
		clear(message)
	}
	for _, size := range sizes {
		buf := make([]byte, 200_000)
		got, err := server.Recv(ctx, buf)
		if err != nil || got.Len != size {
			t.Fatalf("got %d bytes (%v), want %d", got.Len, err, size)
		}
		testbed.Check(t, buf[:size], uint64(size))
	}
	expect.OK(t, client.Write(ctx, work.Remote{}, nil))
}

// The calls wait behind a message that the peer has not received yet. With a shallow queue, some pieces are never posted.
func TestCancelledCallsOnPlainMemoryLeaveItAndTheConnectionAlone(t *testing.T) {
	const size = 100_000
	for _, depth := range []int{3, 0} {
		client, server := pair(t, qp.Config{SendDepth: depth}, qp.Config{DirectRecv: true})
		ctx, region, plain := testbed.Context(t), alloc(t, server.PD(), size, everyRight), testbed.Pattern(size, 1)
		for name, call := range map[string]func(context.Context) error{
			"short read": func(ctx context.Context) error { return client.Read(ctx, region.Remote(), plain[:100]) },
			"long read":  func(ctx context.Context) error { return client.Read(ctx, region.Remote(), plain) },
			"long write": func(ctx context.Context) error { return client.Write(ctx, region.Remote(), make([]byte, size)) },
			"atomic": func(ctx context.Context) error {
				_, err := client.FetchAdd(ctx, region.Remote(), 0)
				return err
			},
			"inline writes": func(ctx context.Context) error {
				write := work.Send{Op: work.OpWrite, Inline: []byte{0}, Remote: region.Remote()}
				return client.Do(ctx, write, write, write)
			},
		} {
			_, err := client.Start(work.Send{Op: work.OpSend})
			expect.OK(t, err)
			if err := call(&endsOnceWaitedOn{Context: t.Context()}); !errors.Is(err, context.Canceled) || !errors.Is(err, qp.ErrMayComplete) {
				t.Errorf("a %s ended with %v", name, err)
			}
			wantText(t, server, "")
			expect.OK(t, client.Write(ctx, work.Remote{}, nil))
			testbed.Check(t, plain, 1)
		}
	}
}

func TestCancelledDirectRecvIntoPlainMemoryLosesNoMessage(t *testing.T) {
	client, server := pair(t, qp.Config{}, qp.Config{DirectRecv: true})
	ctx, registered := testbed.Context(t), alloc(t, server.PD(), 100, uverbs.LocalWrite)
	for range 20 {
		_, err := server.Recv(&endsOnceWaitedOn{Context: t.Context()}, make([]byte, 100))
		expect.Error(t, err, context.Canceled)
	}
	_, err := server.RecvInto(ctx, registered.Slice(0, 100))
	expect.Error(t, err, uverbs.ErrInvalid, "take it with Recv")
	sent := background(func() error { return errors.Join(client.Send(ctx, []byte("one")), client.Send(ctx, []byte("two"))) })
	for _, want := range []string{"one", "two"} {
		if got, err := server.Recv(ctx, registered.Bytes()); err != nil || string(registered.Bytes()[:got.Len]) != want {
			t.Fatalf("got %q (%v), want %q", registered.Bytes()[:got.Len], err, want)
		}
	}
	expect.OK(t, sent())
}

// endsOnceWaitedOn is a context that is cancelled as soon as a call parks on it, and so after it has posted.
type endsOnceWaitedOn struct {
	context.Context
	ended bool
}

func (c *endsOnceWaitedOn) Done() <-chan struct{} {
	c.ended = true
	done := make(chan struct{})
	close(done)
	return done
}

func (c *endsOnceWaitedOn) Err() error {
	if c.ended {
		return context.Canceled
	}
	return nil
}

func TestCancelledDirectRecvGetsItsBufferBack(t *testing.T) {
	client, server := pair(t, qp.Config{}, qp.Config{DirectRecv: true})
	buf := alloc(t, server.PD(), 100, uverbs.LocalWrite).Bytes()
	_, err := server.Recv(&endsOnceWaitedOn{Context: t.Context()}, buf)
	expect.Error(t, err, context.Canceled)

	testbed.Fill(buf, 1)
	runtime.GC()
	if err := client.Send(testbed.Context(t), make([]byte, 100)); err == nil {
		t.Error("a send to the ended connection succeeded")
	}
	testbed.Check(t, buf, 1)
}

func TestEndedContextPostsNothing(t *testing.T) {
	client, server := pair(t, qp.Config{}, qp.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	expect.Error(t, client.Send(ctx, []byte("never")), context.Canceled)
	expect.Error(t, client.Send(ctx, make([]byte, 1000)), context.Canceled)
	expect.OK(t, client.Send(testbed.Context(t), []byte("first")))
	wantText(t, server, "first")
}
