// Package perftest runs the bandwidth and latency tests of linux-rdma/perftest on
// package uverbs. It speaks perftest's protocol, so the other end may be either.
package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
)

// A Verb is the operation that a test measures.
type Verb string

// The verbs, as they appear in the names of tests.
const (
	Send   Verb = "send"
	Write  Verb = "write"
	Read   Verb = "read"
	Atomic Verb = "atomic"
)

// fetches reports whether the verb brings data back, so that one request is a round trip.
func (v Verb) fetches() bool { return v == Read || v == Atomic }

// A Test is one of perftest's programs.
type Test struct {
	Verb    Verb
	Latency bool
}

// Tests lists the eight tests.
func Tests() []Test {
	return []Test{{Send, false}, {Write, false}, {Read, false}, {Atomic, false}, {Send, true}, {Write, true}, {Read, true}, {Atomic, true}}
}

// String returns the name of perftest's program without its "ib_".
func (t Test) String() string {
	if t.Latency {
		return string(t.Verb) + "_lat"
	}
	return string(t.Verb) + "_bw"
}

// MaxIterations is the limit of -n. It is lower for a latency test, which keeps every sample.
func (t Test) MaxIterations() int {
	if t.Latency {
		return 100_000_000
	}
	return min(1<<32, math.MaxInt)
}

// Auto is the default of the options for which 0 is a value.
const Auto = -1

// Options are a test's flags. Start from Defaults; a number that is then 0 or
// Auto stands for what perftest would choose.
type Options struct {
	Test Test

	Device       string // -d
	Port         int    // -i
	GIDIndex     int    // -x
	PKeyIndex    int
	Transport    uverbs.Transport
	MTU          int
	QPs          int
	Timeout      int // -u: 4.096 µs times two to this power, or for ever if 0
	ServiceLevel int
	TrafficClass int

	Size          int
	AllSizes      bool
	Iterations    int
	Duration      time.Duration // if set, it replaces Iterations
	Margin        time.Duration // at each end of Duration, not measured
	Bidirectional bool
	CompareSwap   bool // instead of fetch-and-add

	TxDepth  int
	RxDepth  int
	PostList int
	CQMod    int
	Inline   int
	Reads    int // -o
	Events   bool

	NoPeak    bool
	Gbits     bool
	Histogram bool
	Figure    Figure // if set, it replaces the table

	// patience is how long a peer may be silent when it should not be.
	patience time.Duration
}

// Defaults returns the options of a test that is given no flags.
func Defaults(test Test) Options {
	return Options{Test: test, GIDIndex: Auto, PKeyIndex: Auto, Inline: Auto, Margin: Auto, Timeout: 14, patience: 20 * time.Second}
}

const (
	maxSize      = math.MaxInt32
	largestOfAll = 1 << 23 // the last size of -a
	atomicSize   = 8
)

// ParseSize reads a number of bytes such as 4096, 0x1000, 64K, 1M or 1G.
func ParseSize(text string) (int, error) {
	digits, shift := strings.ToUpper(strings.TrimSpace(text)), 0
	if rest, ok := strings.CutSuffix(digits, "K"); ok {
		digits, shift = rest, 10
	} else if rest, ok := strings.CutSuffix(digits, "M"); ok {
		digits, shift = rest, 20
	} else if rest, ok := strings.CutSuffix(digits, "G"); ok {
		digits, shift = rest, 30
	}
	size, err := strconv.ParseInt(digits, 0, 64)
	if err != nil || size < 1 || size > maxSize>>shift {
		return 0, fmt.Errorf("want 1 to %d bytes, as in 4096, 64K or 1M", maxSize)
	}
	return int(size << shift), nil
}

// Check refuses the combinations of flags that perftest refuses, or hangs on.
func (o Options) Check() error {
	verb, latency, timed := o.Test.Verb, o.Test.Latency, o.Duration > 0
	full, kind := o.withDefaults(), o.connection()
	for _, rule := range []struct {
		broken bool
		text   string
	}{
		{latency && o.Bidirectional, "-b is only for bandwidth tests"},
		{latency && o.QPs > 1, "-q above 1 is only for bandwidth tests"},
		{latency && o.PostList > 1, "-l above 1 is only for bandwidth tests"},
		{latency && o.NoPeak, "-N is only for bandwidth tests"},
		{!latency && o.Histogram, "-H is only for latency tests"},
		{latency && o.Figure != "" && o.Figure != LatencyFigure, "--output must be latency in a latency test"},
		{!latency && o.Figure == LatencyFigure, "--output must be bandwidth or message_rate in a bandwidth test"},
		{verb.fetches() && o.RxDepth > 1, "-r above 1 is not for read and atomic tests: they post no receives"},
		{!slices.Contains(kind.verbs, verb), fmt.Sprintf("-c %s is only for %s tests", kind.name, listWords(kind.verbs, "and"))},
		{verb.fetches() && o.Inline != Auto, "-I is only for send and write tests"},
		{!verb.fetches() && o.Reads != 0, "-o is only for read and atomic tests"},
		{verb == Write && o.Events, "-e is not for write tests: a write raises no event at its target"},
		{verb == Atomic && o.AllSizes, "-a is not for atomic tests: their size is always 8"},
		{verb == Atomic && full.Size != atomicSize, "-s must be 8 in atomic tests"},
		{timed && o.Events, "-D and -e cannot be combined"},
		{timed && o.AllSizes, "-D and -a cannot be combined"},
		{timed && o.Duration <= 2*full.Margin, "-D must be more than twice the margin -f"},
		{o.MTU != 0 && mtuCode(o.MTU) == 0, "-m must be 256, 512, 1024, 2048 or 4096"},
		{full.Iterations%full.PostList != 0, fmt.Sprintf("-n (%d) must be a multiple of -l (%d)", full.Iterations, full.PostList)},
		{full.PostList > full.TxDepth, fmt.Sprintf("-l (%d) must be at most -t (%d)", full.PostList, full.TxDepth)},
		{full.PostList > 1 && full.PostList%full.CQMod != 0, fmt.Sprintf("-l (%d) must be a multiple of -Q (%d)", full.PostList, full.CQMod)},
	} {
		if rule.broken {
			return errors.New(rule.text)
		}
	}
	return nil
}

// withDefaults fills in the options that do not depend on the device or the peer.
func (o Options) withDefaults() Options {
	const (
		rxDepth           = 512
		unreliableRxDepth = 16000 // a message that finds no receive is lost
		cqMod             = 100
		moderateUpTo      = 8192 // bytes
		peakUpTo          = 20000
	)
	size, iterations, txDepth := 65536, 1000, 128
	if o.Test.Latency {
		size, txDepth = 2, 1
	} else if o.Test.Verb == Write {
		iterations = 5000
	}
	if o.Test.Verb == Atomic {
		size = atomicSize
	}
	o.Size, o.Iterations, o.TxDepth = cmp.Or(o.Size, size), cmp.Or(o.Iterations, iterations), cmp.Or(o.TxDepth, txDepth)
	o.QPs, o.PostList = cmp.Or(o.QPs, 1), cmp.Or(o.PostList, 1)
	if o.AllSizes {
		o.Size = largestOfAll
	}
	if o.Margin == Auto {
		o.Margin = (o.Duration / 4).Truncate(time.Second)
	}

	if o.Duration > 0 {
		o.Iterations, o.RxDepth = 0, cmp.Or(o.RxDepth, rxDepth)
	} else {
		if !o.connection().reliable {
			o.RxDepth = cmp.Or(o.RxDepth, unreliableRxDepth)
		}
		o.TxDepth, o.RxDepth = min(o.TxDepth, o.Iterations), min(cmp.Or(o.RxDepth, rxDepth), o.Iterations)
	}
	if o.Test.Verb != Send {
		o.RxDepth = 1
	}
	o.NoPeak = o.NoPeak || o.Duration > 0 || o.Iterations > peakUpTo

	switch {
	case o.Test.Latency && o.Test.Verb != Send:
		o.CQMod = 1
	case o.CQMod != 0:
	case o.PostList > 1:
		o.CQMod = o.PostList
	case o.Size > moderateUpTo && o.Transport != uverbs.UD && !o.AllSizes && !o.Events:
		o.CQMod = 1
	default:
		o.CQMod = cqMod
	}
	o.CQMod = min(o.CQMod, o.TxDepth)
	return o
}

// defaultInline is what perftest uses on a ConnectX or an EFA.
func (o *Options) defaultInline() int {
	switch {
	case !o.Test.Latency || o.Test.Verb.fetches():
		return 0
	case o.Test.Verb == Write:
		return o.connection().writeInline
	}
	return o.connection().sendInline
}

// sizes returns the message size of each round.
func (o *Options) sizes() []int {
	if !o.AllSizes {
		return []int{o.Size}
	}
	var sizes []int
	for size := 2; size <= o.Size; size *= 2 {
		sizes = append(sizes, size)
	}
	return sizes
}

// unit returns the name of the unit of bandwidth, and its bytes per second.
func (o *Options) unit() (string, float64) {
	if o.Gbits {
		return "Gb/s", 1e9 / 8
	}
	return "MiB/s", 1 << 20
}
