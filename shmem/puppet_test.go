package shmem_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A puppet is member 1 of two. It has no heap, and says whatever it is told to.
type puppet struct {
	ctx    context.Context
	team   *mesh.Team
	region *uverbs.MR
}

const puppetHeap = 4096

// conversation is what both members gather in the calls of converse, with "region" for one that
// is well formed. Released programs speak these bytes: they must never change.
var conversation = []struct{ member, puppet string }{
	{"01 0000000000001000", "01 0000000000001000"},
	{"region", "region"},
	{"01 01 0000000000000000 0000000000000000 0000000000000004", "01 01 0000000000000000 0000000000000000 0000000000000004"},
	{"01 03 0000000000000000 0000000000000004 0000000000000001", "01 03 0000000000000000 0000000000000004 0000000000000001 01020304"},
	{"01 04 0000000000000000 0000000000000004 0000000000010101 01020304", "01 04 0000000000000000 0000000000000004 0000000000010101 0202ff02"},
	{"01 03 0000000000000001 0000000000000003 0000000000000000 04fd08", "01 03 0000000000000001 0000000000000003 0000000000000000"},
	{"01 02 0000000000000000 0000000000000004 0000000000000001", "01 02 0000000000000000 0000000000000004 0000000000000001"},
}

// converse returns how many steps of the conversation have succeeded.
func converse(ctx context.Context, g *group.Group, then func(*shmem.Heap) error) (steps int, err error) {
	heap, err := shmem.New(ctx, g, puppetHeap)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, heap.Close()) }()
	var block shmem.Block
	for i, step := range []func() error{
		func() (err error) { block, err = heap.Alloc(ctx, 4); return err },
		func() error { return heap.Broadcast(ctx, 1, block) },
		func() error { return shmem.AllReduce[int8](ctx, heap, block, shmem.Product) },
		func() error { return heap.Broadcast(ctx, 0, block.Slice(1, 4)) },
		func() error { return heap.Free(ctx, block) },
	} {
		if err := step(); err != nil {
			return 2 + i, err
		}
	}
	return len(conversation), then(heap)
}

func newPuppet(t *testing.T) (*group.Group, *puppet) {
	if testbed.Guest() {
		t.Skip("it runs in process, on the host")
	}
	groups := testgroup.Join(t, testbed.InProcess(t, 2), group.Config{})
	p := &puppet{ctx: testbed.Context(t)}
	var teamErr, regionErr error
	p.team, teamErr = mesh.Of(groups[1]).Team("shmem", nil)
	p.region, regionErr = groups[1].PD().Alloc(puppetHeap, uverbs.RemoteRead|uverbs.RemoteWrite)
	expect.OK(t, errors.Join(teamErr, regionErr))
	return groups[0], p
}

func (p *puppet) due(step int) []byte {
	if text := conversation[step].puppet; text != "region" {
		return expect.Unhex(text)
	}
	return value(p.region.Remote().MarshalBinary())
}

// say returns what the member has said in the same step.
func (p *puppet) say(step int, offer []byte) (_ []byte, err error) {
	var all [][]byte
	if step == 0 {
		p.team, all, err = p.team.Found(p.ctx, offer)
	} else {
		all, err = p.team.Gather(p.ctx, offer)
	}
	if err != nil {
		return nil, err
	}
	return all[0], nil
}

func TestGoldenConversation(t *testing.T) {
	const large = 2048
	g, p := newPuppet(t)
	ended := make(chan error, 1)
	go func() {
		_, err := converse(p.ctx, g, func(heap *shmem.Heap) error {
			block, err := heap.Alloc(p.ctx, large)
			testbed.Fill(block.Bytes(), 1)
			return errors.Join(err, heap.Broadcast(p.ctx, 0, block), heap.Broadcast(p.ctx, 1, block), shmem.AllReduce[uint8](p.ctx, heap, block, shmem.Sum))
		})
		ended <- err
	}()
	for step, want := range conversation {
		got, err := p.say(step, p.due(step))
		expect.OK(t, err)
		if want.member == "region" {
			expect.OK(t, new(work.Remote).UnmarshalBinary(got))
		} else {
			expect.Hex(t, fmt.Sprint("step ", step), got, want.member)
		}
	}

	both := func(call string) {
		got, err := p.say(len(conversation), expect.Unhex(call))
		expect.OK(t, err)
		expect.Hex(t, "the call", got, call)
	}
	both("01 01 0000000000000000 0000000000000000 0000000000000800")
	both("01 03 0000000000000000 0000000000000800 0000000000000000")
	written, err := p.team.Receive(p.ctx, 0)
	expect.OK(t, err)
	expect.Hex(t, "the word of a write", written, "")
	testbed.Check(t, p.region.Bytes()[:large], 1)
	both("01 03 0000000000000000 0000000000000800 0000000000000001")
	p.team.Send(0, nil)
	both("01 04 0000000000000000 0000000000000800 0000000000010000")
	expect.OK(t, errors.Join(p.team.Barrier(p.ctx), <-ended))
	want := testbed.Pattern(large, 1)
	for i := range large / 2 {
		want[i] *= 2
	}
	if !bytes.Equal(p.region.Bytes()[:large], want) {
		t.Error("member 0 has not reduced the first half of the block, and only that")
	}
}

func TestHeapOfAnotherVersion(t *testing.T) {
	g, p := newPuppet(t)
	said := make(chan error, 1)
	go func() {
		_, err := p.say(0, []byte{2})
		said <- err
	}()
	_, err := shmem.New(p.ctx, g, puppetHeap)
	expect.OK(t, <-said)
	if !errors.Is(err, session.ErrProtocol) || !strings.Contains(err.Error(), "rank 1 speaks version 2") {
		t.Errorf("got %v", err)
	}
}

// FuzzCollectives replaces all but the first keep bytes of one step of the conversation. The member
// must refuse that step, and blame no one else, unless only the data or the place of the region
// differ, or bytes follow a call without data.
func FuzzCollectives(f *testing.F) {
	for step := range uint8(len(conversation)) {
		f.Add(step, uint8(0), []byte{})
		f.Add(step, uint8(9), []byte{1})
		f.Add(step, uint8(26), []byte("four"))
		f.Add(step, uint8(255), []byte{})
	}
	f.Fuzz(func(t *testing.T, badStep, keep uint8, rest []byte) {
		g, p := newPuppet(t)
		bad := int(badStep) % len(conversation)
		due := p.due(bad)
		offer := slices.Concat(due[:min(int(keep), len(due))], rest[:min(len(rest), 2000)])
		ctx, cancel := context.WithCancel(p.ctx)
		spoken := make(chan struct{})
		defer func() { cancel(); <-spoken }()
		go func(p puppet) {
			defer close(spoken)
			p.ctx = ctx
			for step := range conversation {
				next := p.due(step)
				if step == bad {
					next = offer
				}
				if _, err := p.say(step, next); err != nil {
					return
				}
			}
		}(*p)
		steps, err := converse(p.ctx, g, func(*shmem.Heap) error { return nil })

		const callSize = 26
		acceptable := (len(offer) == len(due) || len(due) <= callSize) && bytes.HasPrefix(offer, due[:min(len(due), callSize)])
		if conversation[bad].puppet == "region" {
			var remote work.Remote
			acceptable = remote.UnmarshalBinary(offer) == nil && remote.Len == puppetHeap
		}
		blamed, named := errors.AsType[*group.MemberError](err)
		failing := bad
		if bad == 1 {
			failing = 0 // both are in New
		}
		switch {
		case acceptable != (err == nil):
			t.Fatalf("%x in place of %x gives %v", offer, due, err)
		case err != nil && (steps != failing || named && blamed.Rank != 1 || errors.Is(err, context.DeadlineExceeded)):
			t.Fatalf("%x in step %d gives %v in step %d", offer, bad, err, steps)
		}
	})
}
