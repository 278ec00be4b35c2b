//go:build kernel

package bench

import (
	"context"
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// crowdRounds is the number of calls that each goroutine of a crowd makes in a lap.
const crowdRounds = 16

// A connPair is the two ends of a connection with default settings, and the memory of a plan's requests.
type connPair struct {
	client, server *qp.Conn
	region         *uverbs.MR // of the local data, if that is registered
	local, target  [][]byte
	remotes        []work.Remote
	olds           []uint64 // what each atomic returned
}

func newConnPair(t testing.TB, node *testbed.Node, p *plan) *connPair {
	c, config := &connPair{local: plainSlots(p), olds: make([]uint64, p.slots)}, qp.Config{Device: node.Device}
	listener, err := qp.Listen(anyPort(node), config)
	expect.OK(t, err)
	defer listener.Close()
	c.client, err = qp.Dial(t.Context(), listener.Addr().String(), config)
	expect.OK(t, err)
	t.Cleanup(func() { c.client.Close() })
	c.server, err = listener.Accept(t.Context())
	expect.OK(t, err)
	t.Cleanup(func() { c.server.Close() })

	if !p.plain && !p.first().inline {
		c.region, err = c.client.PD().Alloc(p.memorySize(), uverbs.LocalWrite)
		expect.OK(t, err)
		c.local = slots(p, c.region.Bytes())
	}
	if p.first().op == work.OpSend {
		c.target = plainSlots(p)
		return c
	}
	target, err := c.server.PD().Alloc(p.memorySize(), uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RemoteAtomic)
	expect.OK(t, err)
	c.target = slots(p, target.Bytes())
	for i := range p.slots {
		c.remotes = append(c.remotes, target.Remote().Slice(i*p.slotSize, (i+1)*p.slotSize))
	}
	return c
}

// call returns the function that makes the request of a slot.
func (c *connPair) call(op work.Op) func(ctx context.Context, slot int) error {
	switch op {
	case work.OpWrite:
		return func(ctx context.Context, i int) error { return c.client.Write(ctx, c.remotes[i], c.local[i]) }
	case work.OpRead:
		return func(ctx context.Context, i int) error { return c.client.Read(ctx, c.remotes[i], c.local[i]) }
	case work.OpFetchAdd:
		return func(ctx context.Context, i int) (err error) {
			c.olds[i], err = c.client.FetchAdd(ctx, c.remotes[i], operand)
			return err
		}
	case work.OpCompareSwap:
		return func(ctx context.Context, i int) (err error) {
			c.olds[i], err = c.client.CompareSwap(ctx, c.remotes[i], 0, operand)
			return err
		}
	case work.OpSend:
		return func(ctx context.Context, i int) error {
			if err := c.client.Send(ctx, c.local[i]); err != nil {
				return err
			}
			_, err := c.server.Recv(ctx, c.target[i])
			return err
		}
	}
	panic(fmt.Sprint("the benchmark has no blocking form of a ", op))
}

// expectResults returns the check of a side that makes each request so many times in a lap.
func (c *connPair) expectResults(op work.Op, rounds int) func(testing.TB, int) {
	switch op {
	case work.OpRead:
		return expectCopies(c.target, c.local)
	case work.OpWrite, work.OpSend:
		return expectCopies(c.local, c.target)
	}
	return func(t testing.TB, laps int) {
		want, wantOld := uint64(operand), uint64(operand)
		if op == work.OpFetchAdd {
			want = uint64(laps*rounds) * operand
			wantOld = want - operand
		}
		for i, word := range c.target {
			if got := binary.NativeEndian.Uint64(word); got != want || c.olds[i] != wantOld {
				t.Errorf("atomic %d left %d and returned %d, want %d and %d", i, got, c.olds[i], want, wantOld)
			}
		}
	}
}

func newConnSide(t testing.TB, node *testbed.Node, p *plan, callers int) side {
	c, ctx, op := newConnPair(t, node, p), t.Context(), p.first().op
	if callers > 1 {
		return newCrowdSide(t, c, op, callers)
	}
	call := c.call(op)
	return &callSide{count: p.slots, check: c.expectResults(op, 1), run: func() error {
		for i := range p.slots {
			if err := call(ctx, i); err != nil {
				return err
			}
		}
		return nil
	}}
}

// newCrowdSide gives each goroutine a slot. Its first call of a lap lets the others begin theirs.
func newCrowdSide(t testing.TB, c *connPair, op work.Op, callers int) side {
	call, ctx, check := c.call(op), t.Context(), c.expectResults(op, crowdRounds)
	first := context.Context(interrupting{ctx})
	var tasks []func() error
	for i := range callers {
		if op == work.OpSend { // since any goroutine may get any message
			copy(c.local[i], c.local[0])
		}
		tasks = append(tasks, func() error {
			err := call(first, i)
			for round := 1; round < crowdRounds && err == nil; round++ {
				err = call(ctx, i)
			}
			return err
		})
	}
	return &callSide{run: together(t, tasks...), count: callers * crowdRounds, check: check}
}

func startAndWait(conn *qp.Conn, ctx context.Context, reqs ...work.Send) error { //nolint:revive // It stands in for the method Do.
	op, err := conn.Start(reqs...)
	if err != nil {
		return err
	}
	return op.Wait(ctx)
}

// newBatchSide makes one call of do for each batch of writes.
func newBatchSide(t testing.TB, node *testbed.Node, p *plan, do func(*qp.Conn, context.Context, ...work.Send) error) side {
	c, ctx, batch := newConnPair(t, node, p), t.Context(), p.batch()
	writes := make([]work.Send, p.slots)
	for i := range writes {
		writes[i] = work.Send{Op: work.OpWrite, Remote: c.remotes[i], Inline: c.local[i]}
		if c.region != nil {
			writes[i].Inline, writes[i].Local = nil, []work.SGE{c.region.Slice(i*p.slotSize, i*p.slotSize+p.first().size)}
		}
	}
	return &callSide{count: p.slots, check: expectCopies(c.local, c.target), run: func() error {
		for i := 0; i < len(writes); i += batch {
			if err := do(c.client, ctx, writes[i:i+batch]...); err != nil {
				return err
			}
		}
		return nil
	}}
}
