package bench

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// These are as in tests/internal/peers/request_bench.c.
const (
	// depth is small so that a lap goes round the rings: their wrapping is counted, and warming up touches every page.
	depth  = 32
	cqSize = 2 * depth
	maxSGE = 4
	// maxPoll is the most completions that one step waits for.
	maxPoll = 256
	// An EFA has fewer SGEs, and less room for inline data.
	efaSGEs, efaInline = 2, 32
	// headroom comes before a request's remote bytes, and takes the header of a datagram.
	headroom = 64
	// operand is the immediate, what a fetch-add adds, and what a compare-swap puts in place of 0.
	operand = 0x01020304
)

// The low bits of an ID tell the poller what to read beside the ID and the status.
const (
	idReceive   = 1 << iota // the length
	idImmediate             // the immediate
	idStep
)

// timedLaps follow one lap that warms up.
const timedLaps = 4

// lapLength returns the fewest requests in a lap. The model takes long over each doorbell, so laps are short.
func (l load) lapLength() int {
	const mostBytes = 1 << 20
	return max(2, min(2*depth, mostBytes/max(l.requests[0].size, 1)))
}

// A plan is one lap of a load, spelled out so that both sides only have to follow it.
// Each request has a slot of memory to itself: its local bytes, headroom, and its remote bytes.
type plan struct {
	transport uverbs.Transport
	srq       bool
	plain     bool
	late      bool
	unordered bool
	pairs     int
	// looped makes each sender its own receiver, since a window is revoked through the queue pair that bound it.
	looped    bool
	maxInline int
	slots     int
	slotSize  int // of the local bytes, and of the remote ones
	steps     []step
}

// A step posts the receives of its requests in one call and the requests in another. Then it polls.
type step struct {
	pair        int
	requests    []plannedRequest
	completions int // to poll for
}

type plannedRequest struct {
	request
	slot          int
	id, receiveID uint64 // the latter is 0 if the request uses no receive
	signaled      bool
}

func (l load) plan(inlineLimit int) *plan {
	p := &plan{transport: l.transport, srq: l.srq, plain: l.plain, late: l.late, unordered: l.unordered, pairs: max(l.pairs, 1), maxInline: 64, slotSize: 64}
	if l.unordered {
		p.maxInline = efaInline
	}
	pending := 0
	for i := range max(l.lapLength()/l.batch, p.pairs) {
		s := step{pair: i % p.pairs}
		for j := range l.batch {
			r := l.requests[p.slots%len(l.requests)]
			if r.size == mostInline {
				r.size = inlineLimit
			}
			planned := p.add(r, l.unordered || j == l.batch-1)
			pending += bit[planned.receiveID != 0] + bit[planned.signaled]
			s.requests = append(s.requests, planned)
		}
		if !l.onePoll || s.pair == p.pairs-1 {
			s.completions, pending = pending, 0
		}
		p.steps = append(p.steps, s)
	}
	return p
}

func (p *plan) add(r request, signaled bool) plannedRequest {
	planned := plannedRequest{request: r, slot: p.slots, id: uint64(p.slots+1) * idStep, signaled: signaled}
	switch r.op {
	case work.OpSend, work.OpSendInvalidate:
		planned.receiveID = planned.id | idReceive
	case work.OpSendImm, work.OpWriteImm:
		planned.receiveID = planned.id | idReceive | idImmediate
	case work.OpBind:
		p.looped = true
	}
	if r.inline {
		p.maxInline = max(p.maxInline, r.size)
	}
	p.slots++
	p.slotSize = max(p.slotSize, (r.size+63)&^63)
	return planned
}

func (p *plan) requests() (all []plannedRequest) {
	for _, s := range p.steps {
		all = slices.Concat(all, s.requests)
	}
	return all
}

// offsets returns where the local and the remote bytes of a slot start.
func (p *plan) offsets(slot int) (local, remote int) {
	local = slot * (2*p.slotSize + headroom)
	return local, local + p.slotSize + headroom
}

// cqSize returns the size of the CQ, which on EFA must hold all that its queues can.
func (p *plan) cqSize() int {
	if p.unordered {
		return p.pairs * 4 * depth
	}
	return cqSize
}

// header returns the bytes that a receive takes before its message.
func (p *plan) header() int {
	if p.transport == uverbs.UD {
		return uverbs.DatagramHeaderSize
	}
	return 0
}

// tally returns the sum of what a poller reads from the completions of a lap: IDs, lengths and immediates.
func (p *plan) tally() (sum uint64) {
	for _, r := range p.requests() {
		if r.signaled {
			sum += r.id
		}
		if r.receiveID != 0 {
			sum += r.receiveID + uint64(p.header()+r.size)
		}
		if r.receiveID&idImmediate != 0 {
			sum += operand
		}
	}
	return sum
}

var bit = map[bool]int{true: 1}

// script returns the lines that have request_bench run the plan.
func (p *plan) script() string {
	var text strings.Builder
	fmt.Fprintln(&text, "queues", p.transport, p.pairs, bit[p.srq], bit[p.looped], bit[p.plain], bit[p.late], p.maxInline, p.slots, p.slotSize)
	for _, s := range p.steps {
		fmt.Fprintln(&text, "step", s.pair, s.completions)
		for _, r := range s.requests {
			fmt.Fprintln(&text, "request", r.id, r.receiveID, r.size, r.sges, bit[r.inline], bit[r.signaled], r.op)
		}
	}
	fmt.Fprintln(&text, "run", timedLaps)
	return text.String()
}

// summary returns the line that has rsocket_bench or ucx_bench run the plan, whose requests are all alike.
func (p *plan) summary(kind string) string {
	return fmt.Sprintln(kind, p.first().size, p.batch(), p.slots, bit[p.late], timedLaps)
}

func (p *plan) first() request { return p.steps[0].requests[0].request }
func (p *plan) batch() int     { return len(p.steps[0].requests) }
