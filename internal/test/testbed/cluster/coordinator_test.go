package cluster

import (
	"bufio"
	"fmt"
	"net"
	"strings"
	"testing"
	"testing/synctest"
)

// A testHost plays a guest. Closing its port stands for the end of its QEMU.
type testHost struct {
	t       *testing.T
	port    net.Conn
	replies chan Reply
	isOff   bool
}

func bootHost(t *testing.T, c *Coordinator, rank int) *testHost {
	ours, theirs := net.Pipe()
	h := &testHost{t: t, port: ours, replies: make(chan Reply, 10)}
	t.Cleanup(func() { ours.Close() })
	go c.Serve(rank, theirs, func() {
		h.isOff = true
		ours.Close()
	})
	go func() {
		for lines := bufio.NewScanner(ours); lines.Scan(); {
			h.replies <- ParseReply(lines.Text())
		}
	}()
	synctest.Wait() // a host gets no alarm until it is being served
	return h
}

func (h *testHost) ask(verb Verb, depth int, value, label string) {
	fmt.Fprintln(h.port, Request{Verb: verb, ID: "id", Depth: depth, Value: value, Label: label})
	synctest.Wait()
}

// want takes the replies that have come, and compares them with one, or with none for "".
func (h *testHost) want(outcome Outcome, text string) {
	h.t.Helper()
	synctest.Wait()
	var got Reply
	if len(h.replies) > 0 {
		got = <-h.replies
	}
	if got.Outcome != outcome || !strings.Contains(got.Text, text) || len(h.replies) > 0 {
		h.t.Fatalf("got %q and %d more, want %q with %q", got, len(h.replies), outcome, text)
	}
}

func twoHosts(t *testing.T, test func(c *Coordinator, a, b *testHost)) {
	synctest.Test(t, func(t *testing.T) {
		c := NewCoordinator(Layout{Size: 2, Rails: 1})
		test(c, bootHost(t, c, 0), bootHost(t, c, 1))
	})
}

func TestMeetingWaitsForAll(t *testing.T) {
	twoHosts(t, func(_ *Coordinator, a, b *testHost) {
		b.ask(Meet, 2, "y", "some place")
		b.want("", "")
		a.ask(Meet, 2, "x", "some place")
		a.want(Met, "x y")
		b.want(Met, "x y")
	})
}

func TestDeeperHostCatchesUp(t *testing.T) {
	twoHosts(t, func(_ *Coordinator, a, b *testHost) {
		a.ask(Meet, 4, NoValue, "a barrier")
		b.ask(Meet, 3, NoValue, "the end")
		a.want(Refused, "node1 is at the end")
		b.want("", "")
		a.ask(Meet, 3, NoValue, "the end")
		a.want(Met, "")
		b.want(Met, "")
	})
}

func TestEndedHostReleasesTheOthers(t *testing.T) {
	twoHosts(t, func(c *Coordinator, a, _ *testHost) {
		a.ask(Meet, 2, NoValue, "a barrier")
		c.Ended(1, false)
		a.want(Refused, "node1 has ended")
		if c.Failed() {
			a.t.Error("a clean end failed the run")
		}
	})
}

func TestFailureOutlivesAPowerCut(t *testing.T) {
	twoHosts(t, func(c *Coordinator, a, b *testHost) {
		b.ask(Failed, 0, "", "")
		a.want(Alarm, "node1 has failed")
		b.ask(Crash, 0, "", "")
		c.Ended(0, false)
		if !b.isOff || c.AwaitPower(1) || !c.Failed() {
			a.t.Error("want a failed run, in which node1 stays off")
		}
	})
}

func TestPowerGoesAndComesBack(t *testing.T) {
	twoHosts(t, func(c *Coordinator, a, b *testHost) {
		a.ask(Cut, 4, "1", "the cut")
		b.ask(Cut, 4, "1", "the cut")
		a.want("", "") // until the guest is known to be gone
		wanted := make(chan bool, 1)
		go func() { wanted <- c.AwaitPower(1) }()
		a.want(Met, "")
		a.ask(Meet, 4, "x", "alone")
		a.want(Met, "x "+NoValue)
		if a.isOff || !b.isOff || len(wanted) > 0 {
			a.t.Fatal("want only node1 off, until the next test")
		}

		a.ask(Begin, 2, NoValue, "test 2")
		if !<-wanted {
			a.t.Fatal("node1 was not asked to boot")
		}
		b = bootHost(a.t, c, 1)
		b.ask(Begin, 2, NoValue, "test 1")
		b.want(Missed, "")
		a.want("", "")
		b.ask(Begin, 2, NoValue, "test 2")
		a.want(Met, "")
		b.want(Met, "")
	})
}
