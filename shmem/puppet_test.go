package shmem_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/sim"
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
	device *sim.Device
}

const puppetHeap = 4096

// conversation is what both members gather in the calls of converse, with "region" for one that
// is well formed. The puppet speaks as released programs do, so these bytes must never change. Released
// programs ignore the last byte of the member's first offer, which is the newest version that it speaks.
var conversation = []struct{ member, puppet string }{
	{"01 0000000000001000 02", "01 0000000000001000"},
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
	nodes := testbed.InProcess(t, 2)
	groups := testgroup.Join(t, nodes, group.Config{})
	p := &puppet{ctx: testbed.Context(t), device: nodes[1].System.(*sim.Device)}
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
		if bad == 0 && len(offer) > len(due) {
			offer[len(due)] = min(offer[len(due)], 1) // the puppet must not promise a version that it does not speak
		}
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

// host is the member's side of joinInVersion2.
func (p *puppet) host(g *group.Group) (*shmem.Heap, shmem.Block) {
	heap := value(shmem.New(p.ctx, g, puppetHeap))
	return heap, value(heap.Alloc(p.ctx, puppetHeap))
}

// joinInVersion2 makes a heap with the member, and allocates all of it.
func (p *puppet) joinInVersion2(t *testing.T) {
	_, termsErr := p.say(0, expect.Unhex("01 0000000000001000 02"))
	_, regionErr := p.say(1, p.due(1))
	expect.OK(t, errors.Join(termsErr, regionErr))
	p.trade(t, "06 02 01 00 00 8020", "")
}

// trade checks the member's next mail, and answers it. An empty answer stands for the same bytes.
func (p *puppet) trade(t *testing.T, want, answer string) {
	t.Helper()
	got, err := p.team.Receive(p.ctx, 0)
	expect.OK(t, err)
	expect.Hex(t, "the mail", got, want)
	p.team.Send(0, expect.Unhex(cmp.Or(answer, want)))
}

// These bytes are version 2, and must never change.
func TestGoldenConversationInVersion2(t *testing.T) {
	g, p := newPuppet(t)
	ended := make(chan error, 1)
	var result []byte
	go func() {
		heap, block := p.host(g)
		copy(block.Bytes(), []byte{1, 2, 3, 4})
		at := block.Slice
		err := errors.Join(
			heap.Broadcast(p.ctx, 1, at(4, 6)),
			shmem.AllReduce[int8](p.ctx, heap, at(6, 8), shmem.Max),
			shmem.ReduceScatter[uint8](p.ctx, heap, at(8, 10), at(0, 4), shmem.Sum),
			heap.AllGather(p.ctx, at(10, 12), at(0, 1)),
			heap.AllToAll(p.ctx, at(12, 16), at(0, 4)),
		)
		_, collectErr := heap.Collect(p.ctx, at(16, 19), at(0, 1))
		_, splitErr := heap.SplitStrided(p.ctx, 1, -1, 1)
		_, _, gridErr := heap.Split2D(p.ctx, 2)
		_, _, refusal := heap.Split2D(p.ctx, 0)
		result = bytes.Clone(at(4, 19).Bytes())
		ended <- errors.Join(err, collectErr, splitErr, gridErr, heap.Free(p.ctx, block), heap.Close())
		ended <- refusal
	}()
	p.joinInVersion2(t)
	p.trade(t, "05 02 03 04 02 01", "05 02 03 04 02 01 a1a2")
	p.trade(t, "07 02 04 06 02 838204 0000", "07 02 04 06 02 838204 05ff")
	p.trade(t, "07 02 05 00 04 808004 0304", "07 02 05 00 04 808004 1020")
	p.trade(t, "05 02 06 0a 02 01 01", "05 02 06 0a 02 01 b1")
	p.trade(t, "05 02 08 0c 04 04 0304", "05 02 08 0c 04 04 c1c2")
	p.trade(t, "05 02 07 10 03 00 0000000000000001", "05 02 07 10 03 00 0000000000000002")
	p.trade(t, "05 02 07 10 03 00 01", "05 02 07 10 03 00 d1d2")
	p.trade(t, "0e 02 09 01 ffffffffffffffffff01 01 0000000000000000", "0e 02 09 01 ffffffffffffffffff01 01 0000000000000100")
	p.trade(t, "05 02 0a 02 00 00 0000000000000004 0000000000000006", "05 02 0a 02 00 00 0000000000000102 0000000000000104")
	p.trade(t, "05 02 00 00 00 00", "")
	p.trade(t, "06 02 02 00 8020 01", "")
	expect.OK(t, <-ended)
	expect.Error(t, <-ended, uverbs.ErrInvalid, "width")
	expect.Hex(t, "the results", result, "a1a2 0500 1122 01b1 0102c1c2 01d1d2")
}

func TestOlderMemberIsNamed(t *testing.T) {
	g, p := newPuppet(t)
	said := make(chan error, 1)
	go func() {
		var err error
		for step := 0; step < 3 && err == nil; step++ {
			_, err = p.say(step, p.due(step))
		}
		said <- err
	}()
	heap := value(shmem.New(p.ctx, g, puppetHeap))
	defer heap.Close()
	_, _, err := heap.Split2D(p.ctx, 1)
	for _, err := range []error{err, heap.AllGather(p.ctx, shmem.Block{}, shmem.Block{})} {
		expect.Error(t, err, uverbs.ErrUnsupported, "rank 1", "older release")
	}
	_, err = heap.Alloc(p.ctx, 4) // which shows that those calls have sent nothing
	expect.OK(t, errors.Join(err, <-said))
}
