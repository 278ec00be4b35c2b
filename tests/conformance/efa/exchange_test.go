//go:build kernel && efa

package efa

import (
	"bytes"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/work"
)

// An exchange runs batches from one player to another, and knows what both regions must hold.
type exchange struct {
	t            *testing.T
	from, to     player
	source, sink []byte // what from and to must hold
	header       int
	overtaken    bool
}

func newExchange(t *testing.T, from, to player, header int) *exchange {
	from.aim(to.identity())
	to.aim(from.identity())
	e := &exchange{t: t, from: from, to: to, header: header, source: testbed.Pattern(regionSize, 1), sink: testbed.Pattern(regionSize, 2)}
	copy(from.identity().memory, e.source)
	copy(to.identity().memory, e.sink)
	return e
}

func (e *exchange) run(script []batch) {
	for i, b := range script {
		e.to.post(b.receives, nil)
		e.from.post(nil, b.requests)
		e.complete(b)
		e.arrive(b)
		if !bytes.Equal(e.from.identity().memory, e.source) || !bytes.Equal(e.to.identity().memory, e.sink) {
			e.t.Fatalf("a region is not as it should be after batch %d: %+v", i, b)
		}
	}
	if !e.overtaken {
		e.t.Error("no request overtook another")
	}
}

// complete takes the completions of the requests, and notes what reads and writes have moved.
func (e *exchange) complete(b batch) {
	pending := slices.Repeat([]bool{true}, len(b.requests))
	for i, c := range e.from.wait(len(pending)) {
		if c.Status != work.StatusSuccess || c.ID >= uint64(len(pending)) || !pending[c.ID] {
			e.t.Fatalf("the sender got %+v", c)
		}
		pending[c.ID], e.overtaken = false, e.overtaken || c.ID != uint64(i)
		switch r := b.requests[c.ID]; r.op {
		case work.OpRead:
			copy(e.source[r.list[0].offset:][:r.length()], e.sink[r.remote:])
		case work.OpWrite, work.OpWriteImm:
			copy(e.sink[r.remote:][:r.length()], e.source[r.list[0].offset:])
		}
	}
}

// arrive takes the completions of the receives, and notes where each message has gone.
func (e *exchange) arrive(b batch) {
	messages := slices.DeleteFunc(slices.Clone(b.requests), func(r request) bool { return !r.takesReceive() })
	for _, c := range e.to.wait(len(messages)) {
		i := slices.IndexFunc(messages, func(r request) bool { return e.header+r.length() == int(c.Len) })
		if c.Status != work.StatusSuccess || i < 0 || c.SourceQPN != e.from.identity().qpn {
			e.t.Fatalf("the receiver got %+v", c)
		}
		r := messages[i]
		messages = slices.Delete(messages, i, i+1)
		if c.HasImm != r.hasImmediate() || c.HasImm && c.Imm != r.immediate {
			e.t.Fatalf("%+v arrived as %+v", r, c)
		}
		if r.op != work.OpWriteImm {
			e.scatter(r, b.receives[c.ID])
		}
	}
}

// scatter leaves the room for a header as it is, as the model does.
func (e *exchange) scatter(r request, receive []span) {
	var message []byte
	for _, s := range r.list {
		message = append(message, e.source[s.offset:][:s.length]...)
	}
	skip := e.header
	for _, s := range receive {
		n := min(skip, s.length)
		skip -= n
		message = message[copy(e.sink[s.offset:][n:s.length], message):]
	}
}
