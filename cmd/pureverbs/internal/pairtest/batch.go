package pairtest

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"slices"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A batch is a list of requests that both hosts post at the same time. Each request has a slot at the
// same offset of all four areas. The requests that take a receive differ in size, which tells them apart.
type batch struct {
	requests []request
	// chained posts them with one doorbell, and where the device keeps their order signals only the last.
	chained bool
	// shuffled says that several threads post them, so that they arrive in any order.
	shuffled bool

	lane         *lane
	stride, span int
	sends        []work.Send
	due          int   // send completions that are still to come
	arrivals     []int // the requests of the peer's that are still to take a receive, in order
	// early is the first mismatch that was seen at a completion.
	early error
}

// exchange runs a batch, and checks every byte that it spans.
func (l *lane) exchange(b *batch) error {
	return inTurn(func() error { return b.prepare(l) }, l.stage.sync, b.post, b.collect, l.stage.sync, b.verify)
}

// inTurn runs steps until one fails.
func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// offset returns where the data of a request lies. It takes every alignment that its operation allows.
func (b *batch) offset(i int) int {
	at := i*b.stride + margin
	if op := b.requests[i].op; op == work.OpFetchAdd || op == work.OpCompareSwap || op == work.OpAtomicWrite {
		return at
	}
	return at + i%wordSize
}

// prepare fills the areas, and posts the receives.
func (b *batch) prepare(l *lane) error {
	// Only a receive's completion proves to its host that the writes before it are visible.
	if l.ordered() && !b.requests[len(b.requests)-1].takesReceive() {
		b.requests = append(slices.Clip(b.requests), request{op: work.OpSend})
	}
	longest := slices.MaxFunc(b.requests, func(x, y request) int { return x.size - y.size }).size
	b.lane, b.stride = l, strideFor(longest)
	b.span = b.stride * len(b.requests)
	l.fill(b.span)

	var receives []work.Recv
	for i, r := range b.requests {
		at := b.offset(i)
		send := l.encode(r, at)
		send.ID = uint64(i)
		if b.chained && l.ordered() && i < len(b.requests)-1 {
			send.Flags = work.Unsignaled
		} else {
			b.due++
		}
		b.sends = append(b.sends, send)
		if !r.isSend() {
			l.expect(r, at, at)
		}
		if r.takesReceive() {
			room := l.mr.Slice(l.area+at-l.header(), l.area+at+longest+1)
			receives, b.arrivals = append(receives, work.Recv{ID: uint64(i), Local: []work.SGE{room}}), append(b.arrivals, i)
		}
	}
	_, err := l.postRecv(receives...)
	return err
}

// fill gives both areas a new pattern.
func (l *lane) fill(span int) {
	if l.own == nil {
		l.own, l.theirs, l.want = make([]byte, l.area), make([]byte, l.area), make([]byte, l.area)
	}
	l.stage.nextPatterns(l.own[:span], l.theirs[:span])
	for _, area := range [][]byte{l.source(), l.sink(), l.want} {
		copy(area, l.own[:span])
	}
}

// nextPatterns fills whole words with this host's pattern, and with the peer's.
// One is the complement of the other, so a byte that arrives changes every bit.
func (s *stage) nextPatterns(own, theirs []byte) {
	s.patterns++
	random, leaders, followers := rand.NewPCG(s.patterns, uint64(len(own))), own, theirs
	if !s.leads {
		leaders, followers = followers, leaders
	}
	for at := 0; at < len(own); at += wordSize {
		word := random.Uint64()
		binary.LittleEndian.PutUint64(leaders[at:], word)
		binary.LittleEndian.PutUint64(followers[at:], ^word)
	}
}

func (b *batch) post() error {
	if b.chained {
		_, err := b.lane.qp.PostSend(b.sends...)
		return err
	}
	return b.postEach(b.sends)
}

// postEach rings a doorbell for each request, which is when mlx5 uses BlueFlame.
func (b *batch) postEach(sends []work.Send) error {
	for i := range sends {
		if _, err := b.lane.qp.PostSend(sends[i : i+1]...); err != nil {
			return err
		}
	}
	return nil
}

// collect waits for all completions, and looks at the data of each as soon as it has come.
func (b *batch) collect() error {
	l := b.lane
	ctx := l.stage.ctx
	if l.unreliable() {
		var cancel context.CancelFunc
		patience := l.stage.config.Timeout / 2
		ctx, cancel = context.WithTimeoutCause(ctx, patience, failf(CauseLost, "a message has not arrived after %v", patience))
		defer cancel()
	}
	var room [1]work.Completion // with more, a completion would wait while the data of others is compared
	for b.due > 0 || len(b.arrivals) > 0 {
		done, err := l.wait(ctx, room[:])
		if err == nil {
			err = b.complete(&done[0])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *batch) complete(c *work.Completion) error {
	if c.ID >= uint64(len(b.requests)) || !c.Op.IsRecv() && (b.due == 0 || c.Op != b.requests[c.ID].op) {
		return failf(CauseCorrupt, "a %v with the ID %d has completed, which was not due", c.Op, c.ID)
	}
	slot := int(c.ID)
	if c.Op.IsRecv() {
		return b.receive(c, slot)
	}
	b.due--
	if c.Op == work.OpRead {
		b.inspect(b.requests[slot], b.offset(slot))
	}
	return nil
}

func (b *batch) receive(c *work.Completion, slot int) error {
	l, size := b.lane, int(c.Len)-b.lane.header()
	position := slices.IndexFunc(b.arrivals, func(i int) bool { return b.requests[i].size == size })
	if position < 0 {
		return failf(CauseCorrupt, "a message of %d bytes has arrived, which was not sent or has arrived before", size)
	}
	index := b.arrivals[position]
	r := b.requests[index]
	switch {
	case position > 0 && l.transport == uverbs.UC:
		return failf(CauseLost, "%v has not arrived", b.requests[b.arrivals[0]])
	case position > 0 && l.ordered() && !b.shuffled:
		return failf(CauseCorrupt, "%v has overtaken %v", r, b.requests[b.arrivals[0]])
	case r.isSend() != (c.Op == work.OpRecv):
		return failf(CauseCorrupt, "%v has completed as a %v", r, c.Op)
	case c.HasImm != r.hasImmediate() || c.HasImm && c.Imm != r.immediate():
		return failf(CauseCorrupt, "%v has arrived with the wrong immediate, %#x", r, c.Imm)
	}
	b.arrivals = slices.Delete(b.arrivals, position, position+1)
	at := b.offset(index)
	if r.isSend() {
		from := at
		at = b.offset(slot)
		l.expect(r, from, at)
		copy(l.want[at-l.header():at], l.sink()[at-l.header():]) // the network header is the device's to write
	}
	b.inspect(r, at)
	return nil
}

// inspect compares the data of a request that has just completed. It starts with the end, which tends to arrive last.
func (b *batch) inspect(r request, at int) {
	got, want := b.lane.sink()[at:at+r.size], b.lane.want[at:at+r.size]
	if b.early == nil && r.size > 0 && (got[r.size-1] != want[r.size-1] || !bytes.Equal(got, want)) {
		b.early = failf(CauseIncomplete, "the completion of %v was visible before all its data, which arrived later", r)
	}
}

// verify compares both areas, once both hosts have all their completions.
func (b *batch) verify() error {
	l := b.lane
	if at := mismatch(l.source()[:b.span], l.own); at >= 0 {
		return failf(CauseCorrupt, "memory that the device should only read has changed, near %v", b.requests[at/b.stride])
	}
	at := mismatch(l.sink()[:b.span], l.want)
	if at < 0 {
		for _, r := range b.requests {
			l.rail.result.Checked += 2 * uint64(r.size) // the peer compares as much, or fails the test
		}
		return b.early
	}
	slot := at / b.stride
	r, start := b.requests[slot], b.offset(slot)
	if l.unreliable() && !r.isSend() && at == start && bytes.Equal(l.sink()[at:at+r.size], l.own[at:at+r.size]) {
		return failf(CauseLost, "%v has not arrived", r)
	}
	subject := r.String()
	if r.isSend() && (b.shuffled || !l.ordered()) {
		subject = "a message" // any of them may have taken this receive
	}
	return failf(CauseCorrupt, "byte %d of %s is %#02x, and should be %#02x", at-start, subject, l.sink()[at], l.want[at])
}

// mismatch returns the index of the first byte of got that differs from want, or -1.
func mismatch(got, want []byte) int {
	if bytes.Equal(got, want[:len(got)]) {
		return -1
	}
	for i := range got {
		if got[i] != want[i] {
			return i
		}
	}
	return -1
}
