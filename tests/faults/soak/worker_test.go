package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
)

var errWrongBytes = errors.New("wrong bytes")

// A worker runs one session of a workload after the other.
type worker struct {
	*site
	name    string
	run     func(context.Context, *session) error
	port    func() int // the first of the peer's
	excuses []*trouble
	random  *rand.Rand

	progressed atomic.Bool
	sessions   int
	verified   atomic.Int64
	failures   map[string]int // of those with an excuse
	// longest has the most time that each phase of a session has taken.
	longest [phases]time.Duration
}

const (
	settingUp = iota
	inRound
	closingDown
	phases
)

// A session lasts from a connection's set-up to its Close.
type session struct {
	*worker
	firstPort int
	length    time.Duration // of its rounds
	stop      <-chan struct{}
	watchdog  *watchdog
	phase     int
}

// enter ends a phase.
func (s *session) enter(phase int) {
	s.longest[s.phase], s.phase = max(s.longest[s.phase], s.watchdog.feed()), phase
}

// work has sessions last from one round to twice the given time.
func (w *worker) work(t *testing.T, typical time.Duration, stop <-chan struct{}) {
	watchdog := watch(w.name)
	defer watchdog.Stop()
	for !stopped(stop) {
		watchdog.feed()
		began := time.Now()
		s := &session{worker: w, firstPort: w.port(), length: 2 * typical >> w.random.IntN(8), stop: stop, watchdog: watchdog}
		w.sessions++
		err := w.run(t.Context(), s)
		s.enter(settingUp)
		switch {
		case err == nil:
		case errors.Is(err, errWrongBytes), errors.Is(err, qp.ErrProtocol): // for which no fault is an excuse
			t.Errorf("%s: %v", w.name, err)
		case !slices.ContainsFunc(w.excuses, func(e *trouble) bool { return e.since(began) }):
			t.Errorf("%s failed although nothing disturbed it: %v", w.name, err)
			time.Sleep(typical)
		default:
			w.failures[numbers.ReplaceAllString(fmt.Sprintf("%.200s", err), "N")]++
			time.Sleep(typical / 4) // as a client would before it dials again
		}
	}
}

var numbers = regexp.MustCompile(`\d+`)

func stopped(stop <-chan struct{}) bool {
	select {
	case <-stop:
		return true
	default:
		return false
	}
}

func (s *session) addr(service int) string { return s.peer.at(s.firstPort + service) }

// rounds calls round once, and then until the session's time is up.
func (s *session) rounds(round func() error) error {
	s.enter(inRound)
	for end := time.Now().Add(s.length); ; s.watchdog.feed() {
		err := round()
		s.enter(closingDown)
		if err != nil {
			return err
		}
		s.progressed.Store(true)
		if stopped(s.stop) || time.Now().After(end) {
			return nil
		}
		s.phase = inRound
	}
}

// payload fills the start of buffer with new data. Every order of magnitude of its size is as likely.
func (s *session) payload(buffer []byte) []byte {
	data := buffer[:1+s.random.IntN(len(buffer)>>s.random.IntN(12))]
	testbed.Fill(data, s.random.Uint64())
	return data
}

func (s *session) verify(what string, got, want []byte) error {
	if !bytes.Equal(got, want) {
		return fmt.Errorf("%w in %s: %d that begin %.16x, in place of %d that begin %.16x", errWrongBytes, what, len(got), got, len(want), want)
	}
	s.verified.Add(int64(len(want)))
	return nil
}
