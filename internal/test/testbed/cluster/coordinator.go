package cluster

import (
	"bufio"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A hostState is where a host is in its life:
//
//	running → cutting → off → rebooting → running
//
// Any state can lead to ended.
type hostState int

const (
	running   hostState = iota
	cutting             // its power is being cut; meetings wait until it is off
	off                 // meetings go on without it, until one is a Begin
	rebooting           // it runs its command anew, and misses every meeting up to that Begin
	ended               // its command has ended, or its guest has died
)

type host struct {
	state    hostState
	waiting  *Request
	replies  chan Reply // nil while the host has no control port
	cutPower func()
}

// send never blocks. A host that leaves a whole queue unread waits for none of it.
func (h *host) send(reply Reply) {
	select {
	case h.replies <- reply:
	default:
	}
}

func (h *host) answer(outcome Outcome, text string) {
	h.send(Reply{ID: h.waiting.ID, Outcome: outcome, Text: text})
	h.waiting = nil
}

func (h *host) powerOff() {
	h.state, h.waiting = cutting, nil
	h.cutPower()
}

// A Coordinator runs beside a cluster's guests and holds their meetings.
type Coordinator struct {
	layout Layout

	mu      sync.Mutex
	changed sync.Cond // a host's state
	hosts   []*host
	resume  string // the label at which rebooting hosts join the others
	failed  bool
}

// NewCoordinator returns a coordinator whose hosts are all about to boot.
func NewCoordinator(layout Layout) *Coordinator {
	c := &Coordinator{layout: layout}
	c.changed.L = &c.mu
	for range layout.Size {
		c.hosts = append(c.hosts, new(host))
	}
	return c
}

// Serve answers a host until its end of port is closed, and then closes port.
// cutPower must start to stop the host's guest, without waiting for that.
func (c *Coordinator) Serve(rank int, port io.ReadWriteCloser, cutPower func()) {
	h, replies := c.hosts[rank], make(chan Reply, 1024)
	c.update(func() { h.replies, h.cutPower = replies, cutPower })
	var writer sync.WaitGroup
	writer.Go(func() {
		for reply := range replies {
			_, _ = fmt.Fprintln(port, reply) // if the host is gone, the read below fails too
		}
	})
	for in := bufio.NewReader(port); ; {
		line, err := in.ReadString('\n')
		if err != nil {
			break
		}
		c.update(func() { c.handle(rank, parseRequest(strings.TrimSuffix(line, "\n"))) })
	}
	c.update(func() { h.replies = nil })
	close(replies)
	port.Close()
	writer.Wait()
}

// Ended records that a host will come to no more meetings.
func (c *Coordinator) Ended(rank int, failed bool) {
	c.update(func() {
		c.hosts[rank].state, c.hosts[rank].waiting = ended, nil
		if failed {
			c.raiseAlarm(rank)
		}
	})
}

// AwaitPower records that a host's power is off. It returns true once the host
// should boot again, or false once all others have ended without needing it.
func (c *Coordinator) AwaitPower(rank int) bool {
	h := c.hosts[rank]
	c.update(func() { h.state = off })
	c.mu.Lock()
	defer c.mu.Unlock()
	for h.state == off && c.anyAtWork() {
		c.changed.Wait()
	}
	return h.state == rebooting
}

// AwaitEnd returns once every host has ended or is off.
func (c *Coordinator) AwaitEnd() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.anyAtWork() {
		c.changed.Wait()
	}
}

// Failed reports whether any host has failed.
func (c *Coordinator) Failed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failed
}

func (c *Coordinator) anyAtWork() bool {
	return slices.ContainsFunc(c.hosts, func(h *host) bool { return h.state != off && h.state != ended })
}

// update makes a change, and then holds the meeting that it may have completed.
func (c *Coordinator) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.settle()
	c.changed.Broadcast()
}

func (c *Coordinator) handle(rank int, request Request) {
	switch h := c.hosts[rank]; {
	case h.state == cutting:
	case request.Verb == Failed:
		c.raiseAlarm(rank)
	case h.state == ended: // a program that the command left behind
		h.send(Reply{ID: request.ID, Outcome: Refused, Text: "this host's command has ended"})
	case request.Verb == Crash:
		h.powerOff()
	case h.state == rebooting && request.Label != c.resume:
		h.send(Reply{ID: request.ID, Outcome: Missed})
	default:
		h.state, h.waiting = running, &request
	}
}

func (c *Coordinator) raiseAlarm(failed int) {
	c.failed = true
	for rank, h := range c.hosts {
		if rank != failed {
			h.send(Reply{ID: NoValue, Outcome: Alarm, Text: c.layout.Name(failed) + " has failed"})
		}
	}
}

// settle answers requests once no host is on its way to a meeting.
func (c *Coordinator) settle() {
	var deepest *Request
	for _, h := range c.hosts {
		switch {
		case h.state == off || h.state == ended:
		case h.waiting == nil:
			return
		case deepest == nil || h.waiting.Depth > deepest.Depth:
			deepest = h.waiting
		}
	}
	if deepest == nil || c.refuse(deepest) || c.switchPower(deepest) {
		return
	}
	values := make([]string, len(c.hosts))
	for rank, h := range c.hosts {
		values[rank] = NoValue
		if h.waiting != nil {
			values[rank] = h.waiting.Value
		}
	}
	for _, h := range c.hosts {
		if h.waiting != nil {
			h.answer(Met, strings.Join(values, " "))
		}
	}
}

// refuse turns the deepest requests away, if some host will not come to them.
func (c *Coordinator) refuse(deepest *Request) bool {
	var whereabouts []string
	agreed := true
	for rank, h := range c.hosts {
		if h.state == ended {
			whereabouts, agreed = append(whereabouts, c.layout.Name(rank)+" has ended"), false
		} else if h.waiting != nil {
			whereabouts = append(whereabouts, c.layout.Name(rank)+" is at "+h.waiting.Label)
			agreed = agreed && h.waiting.Label == deepest.Label
		}
	}
	if agreed {
		return false
	}
	for _, h := range c.hosts {
		if h.waiting != nil && h.waiting.Depth == deepest.Depth {
			h.answer(Refused, "the hosts cannot meet: "+strings.Join(whereabouts, "; "))
		}
	}
	return true
}

// switchPower starts to turn on or off the hosts that a meeting asks for, and reports whether there were any.
func (c *Coordinator) switchPower(meeting *Request) (switched bool) {
	for rank, h := range c.hosts {
		switch {
		case meeting.Verb == Begin && h.state == off:
			h.state, c.resume, switched = rebooting, meeting.Label, true
		case meeting.Verb == Cut && h.state == running && meeting.Value == strconv.Itoa(rank):
			h.powerOff()
			switched = true
		}
	}
	return switched
}
