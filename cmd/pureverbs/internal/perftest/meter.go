package perftest

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/progress"
	"github.com/pureverbs/pureverbs/work"
)

// errTimeUp ends the loop of a timed round.
var errTimeUp = errors.New("the time is up")

// A reading is a number of messages at a time.
type reading struct {
	at    time.Duration
	count uint64
}

// A phase is a part of a timed round. Only the messages of sampling count.
type phase uint8

const (
	waiting phase = iota // for the peer's first message
	warmingUp
	sampling
	coolingDown
)

// A meter runs the loop of one round. All that is not measuring (signals, the peer's
// death, progress, the end of a phase) costs the loop one load: that of attention,
// which a watchdog sets now and then.
type meter struct {
	*session
	ctx   context.Context
	epoch time.Time
	// yield is set where spinning would keep the other end of a loopback from running.
	yield bool
	batch [16]work.Completion

	count    uint64 // messages so far
	from, to reading
	phase    phase
	began    time.Duration
	alarm    *time.Timer

	attention atomic.Bool
	published atomic.Uint64 // count, as of the last attend
}

func (s *session) measure(ctx context.Context, size int) (Result, error) {
	ctx, stop := context.WithCancelCause(ctx)
	m := s.newMeter(ctx)
	var (
		loop   func() error
		result func() Result
	)
	if s.Test.Latency {
		l := newLatencyRound(m, size)
		loop, result = l.run, l.result
	} else {
		b := newBandwidthRound(m, size)
		loop, result = b.run, b.result
	}

	gone := make(chan error, 1)
	stopWatching := s.control.watch(func(err error) { gone <- err })
	var watchdog sync.WaitGroup
	watchdog.Go(func() {
		stop(m.supervise(size, gone))
		m.attention.Store(true)
	})
	err := loop()
	stop(nil)
	stopWatching()
	watchdog.Wait()

	switch {
	case err != nil && !errors.Is(err, errTimeUp):
		return Result{}, fmt.Errorf("after %d messages of %d bytes: %w", m.count, size, err)
	case m.to.count == m.from.count:
		return Result{}, fmt.Errorf("no message of %d bytes completed in the time measured; raise -D, or lower -s or -Q", size)
	}
	return result(), nil
}

func (s *session) newMeter(ctx context.Context) *meter {
	m := &meter{session: s, ctx: ctx, epoch: time.Now(), yield: runtime.GOMAXPROCS(0) == 1, alarm: time.NewTimer(time.Hour)}
	m.alarm.Stop()
	return m
}

// supervise shows progress until the round ends, or returns the reason to end it.
func (m *meter) supervise(size int, gone <-chan error) error {
	total := int64(m.Iterations) * int64(m.QPs)
	if m.Duration > 0 {
		total = int64(m.Duration)
	} else if m.sends && m.receives && !m.Test.Latency {
		total *= 2
	}
	bar := progress.Start(m.progress, fmt.Sprintf("%v, %d bytes", m.Test, size), total)
	defer bar.Finish()
	ticker := time.NewTicker(min(200*time.Millisecond, m.patience/8))
	defer ticker.Stop()

	// Even a slow link moves a byte in a microsecond, so this is ample for one completion.
	limit := m.patience + time.Duration(min(float64(size)*float64(m.CQMod*m.QPs), 1e11))*time.Microsecond
	var (
		last     reading
		shown    int64
		departed error
		graceEnd <-chan time.Time
	)
	for {
		select {
		case <-m.ctx.Done():
			return nil
		case departed = <-gone:
			if m.Test != (Test{Write, true}) {
				return departed
			}
			// That test has no closing exchange, so the peer may simply have finished.
			graceEnd = time.After(m.grace())
		case <-graceEnd:
			return departed
		case <-m.alarm.C:
		case <-ticker.C:
			now := reading{m.now(), m.published.Load()}
			if now.count != last.count {
				last = now
			} else if now.at-last.at > limit {
				return m.stalled(limit)
			}
			done := int64(now.count)
			if m.Duration > 0 {
				done = int64(now.at)
			}
			bar.Add(done - shown)
			shown = done
		}
		m.attention.Store(true)
	}
}

func (m *meter) stalled(limit time.Duration) error {
	cause := "check that RDMA traffic passes between the two GIDs"
	if !m.connection().reliable {
		cause = fmt.Sprintf("%v does not resend what is lost, so raise -r or lower -t; %s", m.Transport, cause)
	}
	return fmt.Errorf("nothing has completed for %v; %s, and %s", limit.Round(time.Second), cause, sameFlags)
}

func (m *meter) now() time.Duration { return time.Since(m.epoch) }

// begin starts the clock.
func (m *meter) begin() {
	m.began, m.phase = m.now(), warmingUp
	m.from = reading{m.began, m.count}
	if m.Margin == 0 {
		m.phase = sampling
	}
	if m.Duration > 0 {
		m.attention.Store(true)
	}
}

// check returns the reason to leave the loop, if there is one.
func (m *meter) check() error {
	if m.attention.Load() {
		return m.attend()
	}
	return nil
}

func (m *meter) attend() error {
	m.attention.Store(false)
	m.published.Store(m.count)
	if m.ctx.Err() != nil {
		return context.Cause(m.ctx)
	}
	if m.Duration == 0 || m.phase == waiting {
		return nil
	}
	ends := [...]time.Duration{warmingUp: m.Margin, sampling: m.Duration - m.Margin, coolingDown: m.Duration}
	now := reading{m.now(), m.count}
	for ; now.at-m.began >= ends[m.phase]; m.phase++ {
		switch m.phase {
		case warmingUp:
			m.from = now
		case sampling:
			m.to = now
		default:
			return errTimeUp
		}
	}
	m.alarm.Reset(m.began + ends[m.phase] - now.at)
	return nil
}

// poll returns at least one completion. They may have failed.
func (m *meter) poll() ([]work.Completion, error) {
	for {
		if err := m.check(); err != nil {
			return nil, err
		}
		if m.Events {
			n, err := m.cq.Wait(m.ctx, m.batch[:])
			if err != nil && m.ctx.Err() != nil {
				err = context.Cause(m.ctx)
			}
			return m.batch[:n], err
		}
		if n, err := m.cq.Poll(m.batch[:]); n > 0 || err != nil {
			return m.batch[:n], err
		}
		m.idle()
	}
}

func (m *meter) idle() {
	if m.yield {
		runtime.Gosched()
	}
}

// measured returns the messages that count, and the seconds that they took.
func (m *meter) measured() (messages uint64, seconds float64) {
	return m.to.count - m.from.count, max(m.to.at-m.from.at, 1).Seconds()
}
