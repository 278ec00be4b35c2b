package soak

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// An exposure sums up the spells of one kind.
type exposure struct {
	name     string
	spells   int
	time     time.Duration
	verified int64  // bytes
	upsets   uint64 // as network.upsets counts them
}

// endure runs a spell, and adds it to the exposure of its name.
func (s *soak) endure(name string, spell func()) {
	s.keepStep(name)
	s.log(name)
	i := slices.IndexFunc(s.exposures, func(e *exposure) bool { return e.name == name })
	if i < 0 {
		i, s.exposures = len(s.exposures), append(s.exposures, &exposure{name: name})
	}
	e, began, verified, upsets := s.exposures[i], time.Now(), s.verified(), s.network.upsets()
	spell()
	e.spells++
	e.time += time.Since(began)
	e.verified += s.verified() - verified
	e.upsets += s.network.upsets() - upsets
}

func (s *soak) verified() (bytes int64) {
	for _, w := range s.workers {
		bytes += w.verified.Load()
	}
	return bytes
}

// wantBitten fails the test if the faults have missed the traffic, since the run then proves nothing.
func (s *soak) wantBitten() {
	for _, e := range s.exposures {
		if _, impairs := impairments[e.name]; impairs && (e.verified == 0 || e.upsets == 0) {
			s.t.Errorf("%s met no traffic: %d bytes were verified, and %d packets repeated or out of order", e.name, e.verified, e.upsets)
		}
	}
	var bySteady, byKilled int
	for _, w := range s.workers {
		if slices.Contains(w.excuses, &s.victim.trouble) {
			byKilled += w.broken()
		} else {
			bySteady += w.broken()
		}
	}
	if byKilled == 0 {
		s.t.Error("killing the peer broke no session")
	}
	// In process an outage is too short for the retries to run out.
	if testbed.Guest() && bySteady == 0 {
		s.t.Error("the outages of the link broke no session")
	}
}

func (w *worker) broken() (sessions int) {
	for _, count := range w.failures {
		sessions += count
	}
	return sessions
}

// logFailures lists how the sessions ended that a fault broke.
func logFailures(t *testing.T, workers []*worker) {
	var b strings.Builder
	for _, w := range workers {
		for _, text := range slices.Sorted(maps.Keys(w.failures)) {
			fmt.Fprintf(&b, "\n%s: %d times %q", w.name, w.failures[text], text)
		}
	}
	t.Logf("errors that the faults caused:%s", &b)
}

func (s *soak) summary(cycles int, first, last usage) string {
	var b strings.Builder
	sessions, broken := 0, 0
	for _, w := range s.workers {
		sessions, broken = sessions+w.sessions, broken+w.broken()
		fmt.Fprintf(&b, "%-28s %5d sessions, %4d broken, %8d KiB; slowest set-up %.1fs, round %.1fs, close %.1fs\n", w.name, w.sessions, w.broken(),
			w.verified.Load()>>10, w.longest[settingUp].Seconds(), w.longest[inRound].Seconds(), w.longest[closingDown].Seconds())
	}
	for _, e := range s.exposures {
		fmt.Fprintf(&b, "%-28s %5d times, %9v, %8d KiB", e.name, e.spells, e.time.Round(time.Second), e.verified>>10)
		if s.network.netem {
			fmt.Fprintf(&b, ", %d packets repeated or out of order", e.upsets)
		}
		b.WriteByte('\n')
	}
	return fmt.Sprintf("%v on %s: %d cycles, %d sessions of which faults broke %d, %d KiB verified, %d peers killed, %d collections\n%sfirst: %v\nlast:  %v",
		time.Since(s.began).Round(time.Second), s.clients.Name, cycles, sessions, broken, s.verified()>>10, s.victim.lives.Load(), collections(), &b, first, last)
}
