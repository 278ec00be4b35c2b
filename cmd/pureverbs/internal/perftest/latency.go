package perftest

import (
	"time"

	"github.com/pureverbs/pureverbs/work"
)

// A latencyRound has one message under way at a time. A sample is the time from
// one post to the next.
type latencyRound struct {
	*meter
	size int
	lane *lane

	lastPost time.Duration
	samples  []time.Duration // of a counted round
	spread   histogram       // of a timed one, whose length has no bound
}

func newLatencyRound(m *meter, size int) *latencyRound {
	r := &latencyRound{meter: m, size: size, lane: &m.lanes[0], samples: make([]time.Duration, max(m.Iterations-1, 0))}
	clear(r.samples) // takes the page faults now
	return r
}

func (r *latencyRound) run() error {
	exchange := r.fetch
	switch r.Test.Verb {
	case Send:
		exchange = r.swapSends
	case Write:
		exchange = r.swapWrites
	}
	for r.count < r.lane.quota {
		if err := exchange(r.count + 1); err != nil {
			return err
		}
		// The first exchange includes the wait for the peer to start.
		r.count++
		if r.phase == waiting {
			r.begin()
		}
	}
	r.to = reading{r.now(), r.count}
	return r.await(r.count, 0)
}

func (r *latencyRound) fetch(n uint64) error {
	if err := r.post(); err != nil {
		return err
	}
	return r.await(n, 0)
}

// swapSends is exchange number n of send_lat, where the client goes first.
func (r *latencyRound) swapSends(n uint64) error {
	answered := n - 1
	if r.control.server {
		answered = n
	}
	if err := r.await(n-min(n, uint64(r.TxDepth)), answered); err != nil {
		return err
	}
	if err := r.post(); err != nil {
		return err
	}
	return r.await(0, n)
}

// swapWrites is exchange number n of write_lat, where the server goes first.
// The last byte of a message holds its number.
func (r *latencyRound) swapWrites(n uint64) error {
	if !r.control.server {
		if err := r.awaitByte(byte(n)); err != nil {
			return err
		}
	}
	r.lane.outBytes[r.size-1] = byte(n)
	if err := r.fetch(n); err != nil || !r.control.server {
		return err
	}
	return r.awaitByte(byte(n))
}

// post reads the clock once the message is on its way, where that delays nothing.
func (r *latencyRound) post() error {
	err := r.lane.post()
	now := r.now()
	if i := r.lane.posted - 2; i < uint64(len(r.samples)) {
		r.samples[i] = now - r.lastPost
	} else if r.Duration > 0 && r.phase == sampling {
		r.spread.add((now - r.lastPost) / time.Duration(r.trips()))
	}
	r.lastPost = now
	return err
}

// await polls until so many sends and receives have completed.
func (r *latencyRound) await(sends, receives uint64) error {
	for l := r.lane; l.completed < sends || l.filled < receives; {
		batch, err := r.poll()
		for i := 0; err == nil && i < len(batch); i++ {
			switch c := &batch[i]; {
			case c.Status != work.StatusSuccess:
				err = l.failure(c)
			case c.Op == work.OpRecv:
				l.filled++
				err = l.offer()
			default:
				l.retire()
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *latencyRound) awaitByte(want byte) error {
	for last := &r.memory.Bytes()[r.lane.inbox+r.size-1]; peek(last) != want; r.idle() {
		if err := r.check(); err != nil {
			return err
		}
	}
	return nil
}

// peek reads a byte that a device is writing. Go has no atomic load of one byte,
// so this is a call that can be neither hoisted out of a loop nor called a race.
//
//go:noinline
//go:norace
func peek(b *byte) byte { return *b }

// trips returns the number of latencies in one sample.
func (r *latencyRound) trips() int {
	if r.Test.Verb.fetches() {
		return 1
	}
	return 2
}

func (r *latencyRound) result() Result {
	if r.Duration == 0 {
		return Result{Bytes: uint64(r.size), Iterations: r.count, Latency: summarize(r.samples, r.trips())}
	}
	exchanges, seconds := r.measured()
	rate := float64(exchanges) / seconds
	return Result{Bytes: uint64(r.size), Iterations: exchanges, Latency: &Latency{
		Average: 1e6 / rate / float64(r.trips()), PerSecond: rate, Histogram: r.spread.buckets(),
	}}
}
