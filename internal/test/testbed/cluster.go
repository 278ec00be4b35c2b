package testbed

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed/cluster"
)

// A Cluster is one host's part in a test that runs on several separate guests.
// Every host calls Barrier, Swap and CutPower in the same order, from the test's
// own goroutine. They use no network. If a host leaves the test instead of
// coming, they fail the test on the others.
type Cluster struct {
	cluster.Layout
	// Rank is this host's number, from 0 to Size-1.
	Rank int

	t         testing.TB
	outermost testing.TB // t, or the test around it that joined first
	control   *controlPort
	depth     int // of the meetings within the test
}

var (
	// innermost is the Cluster of the test or subtest that is running, if any.
	innermost atomic.Pointer[Cluster]
	// clusterTests tells apart the runs of one test under -count.
	clusterTests atomic.Int64
)

// JoinCluster waits until every host has begun the same test. It must be the
// first call of a test with the build tags "kernel && cluster", and of each
// subtest that uses the result; none may be parallel. After its cleanups the test
// waits for the other hosts again. If it fails on one, Context ends on the others.
func JoinCluster(t testing.TB) *Cluster {
	t.Helper()
	number := func(variable string) int {
		n, err := strconv.Atoi(os.Getenv(variable))
		if err != nil {
			t.Fatalf("this test needs a cluster, as from \"go run ./tests/guest --hosts 2\": %s: %v", variable, err)
		}
		return n
	}
	c := &Cluster{Layout: cluster.Layout{Size: number("SIZE"), Rails: number("RAILS")}, Rank: number("RANK"), t: t, outermost: t}
	parent := innermost.Load()
	begin := cluster.Request{Verb: cluster.Meet, Value: cluster.NoValue, Label: "the beginning of " + t.Name()}
	if parent != nil {
		c.control, c.outermost, begin.Depth = parent.control, parent.outermost, parent.depth
	} else {
		c.control, begin.Depth, begin.Verb = openControlPort(t), cluster.DepthCommand, cluster.Begin
		dir, err := os.Getwd()
		expect.OK(t, err)
		begin.Label += fmt.Sprintf(" (test %d in %q)", clusterTests.Add(1), dir)
	}
	c.depth = begin.Depth + 2 // the test's end lies between the two
	c.ask(begin)
	innermost.Store(c)
	t.Cleanup(func() {
		innermost.Store(parent)
		if t.Failed() {
			_, err := fmt.Fprintln(c.control.file, cluster.Failed)
			expect.OK(t, err)
		}
		c.ask(cluster.Request{Verb: cluster.Meet, Depth: c.depth - 1, Value: cluster.NoValue, Label: "the end of " + t.Name()})
	})
	return c
}

// Barrier waits until every host that has power is at the barrier of this name.
func (c *Cluster) Barrier(name string) {
	c.t.Helper()
	c.meet(cluster.Meet, cluster.NoValue, fmt.Sprintf("the barrier %q", name))
}

// Swap is a barrier at which each host gives a small value that JSON can carry.
// It returns all of them by rank, with the zero value for a host without power.
func Swap[T any](c *Cluster, mine T) []T {
	c.t.Helper()
	text, err := json.Marshal(mine)
	expect.OK(c.t, err)
	all := make([]T, c.Size)
	for rank, word := range c.meet(cluster.Meet, base64.StdEncoding.EncodeToString(text), fmt.Sprintf("a swap of %T", all)) {
		if word != cluster.NoValue {
			text, err := base64.StdEncoding.DecodeString(word)
			expect.OK(c.t, errors.Join(err, json.Unmarshal(text, &all[rank])))
		}
	}
	return all
}

// CutPower is a barrier at which one host stops dead, without a last packet. There it
// never returns; on the others it returns once that host is off. The host misses
// the rest of the outermost test that has joined the cluster, and boots afresh for the next.
func (c *Cluster) CutPower(rank int) {
	c.t.Helper()
	if rank < 0 || rank >= c.Size {
		c.t.Fatalf("a cluster of %d hosts has no rank %d", c.Size, rank)
	}
	if rank == c.Rank && c.outermost.Failed() {
		c.t.FailNow() // or the failure would vanish with the host
	}
	c.meet(cluster.Cut, strconv.Itoa(rank), "the power cut of "+c.Name(rank))
}

func (c *Cluster) meet(verb cluster.Verb, value, what string) []string {
	c.t.Helper()
	return c.ask(cluster.Request{Verb: verb, Depth: c.depth, Value: value, Label: what + " in " + c.t.Name()})
}

// ask returns each host's value once they have met.
func (c *Cluster) ask(request cluster.Request) []string {
	c.t.Helper()
	request.ID = rand.Text()
	_, err := fmt.Fprintln(c.control.file, request)
	expect.OK(c.t, err)
	for reply := range c.control.replies {
		switch {
		case reply.ID != request.ID:
		case reply.Outcome == cluster.Met:
			return strings.Fields(reply.Text)
		case reply.Outcome == cluster.Missed:
			c.t.Skip("the test ran before this host's power came back")
		default:
			c.t.Fatal(reply.Text)
		}
	}
	c.t.Fatal("the runner has closed ", cluster.ControlPort)
	return nil
}

// A controlPort is this host's line to the coordinator, for the length of one outermost test.
type controlPort struct {
	file    *os.File
	replies chan cluster.Reply
	alarm   atomic.Pointer[alarm] // of the innermost test
}

// An alarm is a context that ends when another host fails.
type alarm struct {
	context.Context
	raise context.CancelCauseFunc
}

func openControlPort(t testing.TB) *controlPort {
	t.Helper()
	file, err := os.OpenFile(cluster.ControlPort, os.O_RDWR, 0)
	expect.OK(t, err)
	p := &controlPort{file: file, replies: make(chan cluster.Reply)}
	go p.read()
	t.Cleanup(func() {
		file.Close()
		for range p.replies { // waits for the reader to end
		}
	})
	return p
}

func (p *controlPort) read() {
	defer close(p.replies)
	for in := bufio.NewReader(p.file); ; {
		line, err := in.ReadString('\n')
		if err != nil {
			return
		}
		reply := cluster.ParseReply(strings.TrimSuffix(line, "\n"))
		if reply.Outcome == cluster.Met {
			// A host that has failed meets nobody before its test is over for all, so earlier alarms are past.
			p.rearm()
		}
		if reply.Outcome != cluster.Alarm {
			p.replies <- reply
		} else if current := p.alarm.Load(); current != nil {
			current.raise(errors.New(reply.Text))
		}
	}
}

func (p *controlPort) rearm() {
	if current := p.alarm.Load(); current == nil || current.Err() != nil {
		ctx, raise := context.WithCancelCause(context.Background())
		p.alarm.Store(&alarm{ctx, raise})
	}
}

// untilAnotherHostFails returns a context that also ends when the running test fails on another host.
func untilAnotherHostFails(ctx context.Context, t testing.TB) context.Context {
	c := innermost.Load()
	if c == nil {
		return ctx
	}
	ctx, cancel := context.WithCancelCause(ctx)
	failure := c.control.alarm.Load()
	stop := context.AfterFunc(failure, func() { cancel(context.Cause(failure)) })
	t.Cleanup(func() { stop() })
	return ctx
}
