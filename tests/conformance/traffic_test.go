package conformance

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// These tests stop a queue pair while its peer is writing. A reset at that moment corrupts the memory of Linux 6.1's
// rxe, and a guest fails when its kernel warns.

// flood has from write to its peer without a pause. It returns once some writes have completed, and stop ends the writing.
func flood(from, to *end) (stop func()) {
	from.t.Helper()
	const warmUp = 4 // more than are posted here, so that the goroutine is the one that drives the device
	write := work.Send{Op: work.OpWrite, Local: from.local(0, regionSize), Remote: to.remote(0, regionSize)}
	from.post(write, write, write)
	ctx, cancel := context.WithCancel(from.ctx)
	flowing := make(chan struct{})
	result := inBackground(func() error {
		flows := sync.OnceFunc(func() { close(flowing) })
		defer flows()
		done := make([]work.Completion, 1)
		for written := 0; ; written++ {
			if _, err := from.cq.Wait(ctx, done); err != nil {
				return err
			}
			if err := done[0].Err(); err != nil {
				if written < warmUp {
					return err
				}
				return nil // the peer has stopped
			}
			if written+1 == warmUp {
				flows()
			}
			if _, err := from.qp.PostSend(write); err != nil {
				return err
			}
		}
	})
	<-flowing
	return func() {
		cancel()
		if err := result(); !errors.Is(err, context.Canceled) {
			expect.OK(from.t, err)
		}
	}
}

func TestCloseWhileThePeerWrites(t *testing.T) {
	a, b := newEnds(t, uverbs.QPConfig{})
	for range scaled(100) {
		writer, target := connect(a.sibling(uverbs.QPConfig{SendCQ: a.cq}), b.sibling(uverbs.QPConfig{SendCQ: b.cq}), uverbs.ConnectConfig{})
		target.postRecv(1, nil)
		stop := flood(writer, target)
		expect.OK(t, target.qp.Close())
		stop()
		expect.OK(t, writer.qp.Close())
		target.expectNothing()
		writer.expectNothing()
	}
	connect(a, b, uverbs.ConnectConfig{})
	exchange(a, b, 100)
}

func TestFailAndResetWhileThePeerWrites(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	for range scaled(50) {
		stop := flood(a, b)
		expect.OK(t, errors.Join(b.qp.Fail(), b.qp.Reset()))
		stop()
		expect.OK(t, errors.Join(a.qp.Fail(), a.qp.Reset()))
		connect(a, b, uverbs.ConnectConfig{})
		exchange(a, b, 100)
	}
}
