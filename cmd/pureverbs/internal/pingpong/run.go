package pingpong

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/progress"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const sameSettings = "the same --transport, -s, -m and -n"

// run does the exchanges and prints what the C programs print.
func (s *side) run(ctx context.Context, remotes []uverbs.Endpoint) error {
	for _, e := range s.endpoints() {
		fmt.Fprintln(s.Output, "  local address: ", describe(e))
	}
	for _, e := range remotes {
		fmt.Fprintln(s.Output, "  remote address:", describe(e))
	}
	start := time.Now()
	if err := s.exchange(ctx); err != nil {
		return fmt.Errorf("after %d of %d exchanges: %w", s.received, s.Iterations, err)
	}
	seconds, bytes := time.Since(start).Seconds(), 2*int64(s.Size)*int64(s.Iterations)
	_, err := fmt.Fprintf(s.Output, "%d bytes in %.2f seconds = %.2f Mbit/sec\n%d iters in %.2f seconds = %.2f usec/iter\n",
		bytes, seconds, float64(bytes)*8e-6/seconds, s.Iterations, seconds, seconds*1e6/float64(s.Iterations))
	return err
}

// exchange counts as the C programs do: with several lanes a few more messages
// may be sent than asked for. It stops at the counts, since the peer may be gone by then.
func (s *side) exchange(ctx context.Context) error {
	var polls atomic.Uint32
	ctx, stop := s.watch(ctx, &polls)
	defer stop()
	bar := progress.Start(s.Progress, "exchanges", int64(s.Iterations))
	defer bar.Finish()

	for _, l := range s.lanes {
		if err := l.sendIfDue(); err != nil {
			return err
		}
	}
	completions, sent := make([]work.Completion, 2*len(s.lanes)), 0
	for {
		n, err := s.cq.Wait(ctx, completions)
		if ctx.Err() != nil { // Wait does not look while completions keep coming
			return context.Cause(ctx)
		} else if err != nil {
			return err
		}
		polls.Add(1)
		for i := range n {
			c := &completions[i]
			l := s.byQPN[c.QPN]
			err = c.Err()
			switch {
			case err != nil:
				return fmt.Errorf("%w; check that the peer still runs, with %s", err, sameSettings)
			case c.Op.IsRecv():
				err = s.take(c)
				l.awaiting = false
				bar.Add(1)
			default:
				l.sending = false
				sent++
			}
			if err == nil && sent < s.Iterations {
				err = l.sendIfDue()
			}
			if err != nil || min(sent, s.received) >= s.Iterations {
				return err
			}
		}
	}
}

func (l *lane) sendIfDue() error {
	if l.sending || l.awaiting {
		return nil
	}
	l.sending, l.awaiting = true, true
	_, err := l.qp.PostSend(l.send)
	return err
}

// take checks a message and gives its buffer back to the device.
func (s *side) take(c *work.Completion) (err error) {
	if size := int(c.Len) - s.header; size != s.Size {
		return fmt.Errorf("the peer sent %d bytes, not %d; give both sides the same -s", size, s.Size)
	}
	payload := s.mr.Bytes()[s.bufferStart(int(c.ID))+s.header:][:s.Size]
	if !s.client && s.received == 0 {
		copy(s.message(), payload)
		if s.Check {
			err = s.checkFirstMessage(payload)
		}
	}
	if s.Check {
		err = errors.Join(err, checkEcho(payload, s.message()))
		fill(payload, poison)
	}
	if err != nil {
		return err
	}
	s.received++
	return s.postRecv(int(c.ID))
}

// watch returns a context that ends once polls has stood still for the time
// limit. Nothing else tells a receiver that its peer has gone.
func (s *side) watch(parent context.Context, polls *atomic.Uint32) (ctx context.Context, stop func()) {
	const looks = 8
	ctx, cancel := context.WithCancelCause(parent)
	go func() {
		ticker := time.NewTicker(s.Timeout / looks)
		defer ticker.Stop()
		for last, still := uint32(0), 0; still < looks; still++ {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			if now := polls.Load(); now != last {
				last, still = now, -1
			}
		}
		cancel(fmt.Errorf("nothing came for %v: the peer has ended, a message was lost, or the two sides lack %s", s.Timeout, sameSettings))
	}()
	return ctx, func() { cancel(nil) }
}
