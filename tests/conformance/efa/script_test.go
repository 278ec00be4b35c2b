//go:build kernel && efa

package efa

import (
	"math/rand/v2"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// Each end has one region: bytes that never change, a slot for each receive, and a slot for each read or write to land in.
const (
	depth      = 40 // more than two of the model's doorbells cover, and no divisor of a ring
	sourceSize = 32 << 10
	slotSize   = 10 << 10 // two packets
	inboxes    = sourceSize
	landings   = inboxes + depth*slotSize
	regionSize = landings + depth*slotSize
	// address is where requests find the region. Both its halves show in a descriptor.
	address = 0x1234_5678_9000

	maxInline, maxSendSGE, maxRecvSGE = 32, 2, 2
	gap                               = 7 // between the elements of a receive
)

type span struct{ offset, length int }

type request struct {
	op        work.Op
	immediate uint32
	inline    bool
	list      []span
	remote    int // an offset
}

func (r request) length() (n int) {
	for _, s := range r.list {
		n += s.length
	}
	return n
}

func (r request) hasImmediate() bool { return r.op == work.OpSendImm || r.op == work.OpWriteImm }
func (r request) takesReceive() bool { return r.op == work.OpSend || r.hasImmediate() }

// A batch is posted at once. Any of its messages fits any of its receives, and no
// two have the same length, so a completion tells which message went where.
type batch struct {
	requests []request
	receives [][]span
}

// An author makes up batches.
type author struct {
	*rand.Rand
	ops        []work.Op
	maxMessage int
	header     int
}

func newAuthor(transport uverbs.Transport, ops []work.Op) *author {
	a := &author{Rand: rand.New(rand.NewPCG(17, uint64(transport))), ops: ops, maxMessage: 8928}
	if transport == uverbs.UD {
		a.maxMessage, a.header = 4096, uverbs.DatagramHeaderSize
	}
	return a
}

func (a *author) script(batches int) (script []batch) {
	for range batches {
		script = append(script, a.batch([]int{1, 2, 15, 16, 17, 33, depth}[a.IntN(7)]))
	}
	return script
}

func (a *author) batch(count int) (b batch) {
	for taken := map[int]bool{}; len(b.requests) < count; {
		r := a.request(len(b.requests))
		if taken[r.length()] {
			continue
		}
		taken[r.length()] = true
		b.requests = append(b.requests, r)
		if r.takesReceive() {
			b.receives = append(b.receives, a.receive(len(b.receives)))
		}
	}
	return b
}

// length favours the ends of its range.
func (a *author) length(least, most int) int {
	return []int{least, most, least + a.IntN(min(100, most-least)), least + a.IntN(most-least)}[a.IntN(4)]
}

func (a *author) source(length int) span { return span{a.IntN(sourceSize - length), length} }

func (a *author) request(slot int) request {
	r := request{op: a.ops[a.IntN(len(a.ops))], immediate: a.Uint32()}
	oneSided := a.length(1, slotSize-8)
	landing := landings + slot*slotSize + a.IntN(8)
	switch length, shape := a.length(2, a.maxMessage), a.IntN(7); {
	case r.op == work.OpRead:
		r.list, r.remote = []span{{landing, oneSided}}, a.source(oneSided).offset
	case r.op == work.OpWrite || r.op == work.OpWriteImm:
		r.list, r.remote = []span{a.source(oneSided)}, landing
	case shape == 0: // an empty message
	case shape < 3:
		r.list, r.inline = []span{a.source(a.length(1, maxInline))}, true
	case shape < 5:
		r.list = []span{a.source(length)}
	default:
		cut := 1 + a.IntN(length-1)
		r.list = []span{a.source(cut), a.source(length - cut)}
	}
	return r
}

func (a *author) receive(slot int) (list []span) {
	offset, left := inboxes+slot*slotSize+a.IntN(8), a.header+a.maxMessage
	for range a.IntN(maxRecvSGE) {
		length := 1 + a.IntN(left/2)
		list = append(list, span{offset, length})
		offset, left = offset+length+gap, left-length
	}
	return append(list, span{offset, left})
}
