package group_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/work"
)

// Released programs speak the bytes in this file: they must never change.

const (
	defaultTerms = "00 0000000000040000 0000000040000000 00000000 00000001"
	puppetTerms  = "01 0000000000000100 0000000000001000 00000000 00000001"

	puppetBlock, puppetMaxSize = 256, 4096
)

var puppetConfig = group.MulticastConfig{Name: "a", Algorithm: group.Chain, BlockSize: puppetBlock, MaxMessage: puppetMaxSize}

// A puppet is a member of a multicast of two, which sends whatever it is told to.
type puppet struct {
	t       *testing.T
	ctx     context.Context
	other   int
	team    *mesh.Team
	link    *session.Conn
	notices chan []byte
}

func joinOnHost(t *testing.T) []*group.Group {
	t.Helper()
	if testbed.Guest() {
		t.Skip("it does not depend on the device")
	}
	return testgroup.Join(t, testbed.InProcess(t, 2), group.Config{})
}

func foundByHand(t *testing.T, g *group.Group, name, terms string) *mesh.Team {
	t.Helper()
	founders, err := mesh.Of(g).Team(name, nil)
	expect.OK(t, err)
	sum := sha256.Sum256(expect.Unhex(terms))
	team, all, err := founders.Found(testbed.Context(t), sum[:])
	expect.OK(t, err)
	expect.Hex(t, "the digest of the terms", all[1-g.Rank()], fmt.Sprintf("%x", sum))
	return team
}

// castByHand returns a puppet of the given rank, and the multicast of the other.
func castByHand(t *testing.T, groups []*group.Group, rank int) (p *puppet, cast *group.Multicast) {
	t.Helper()
	p = &puppet{t: t, ctx: testbed.Context(t), other: 1 - rank, notices: make(chan []byte, 1000)}
	made := inBackground(func() (err error) {
		cast, err = groups[p.other].NewMulticast(p.ctx, puppetConfig)
		return err
	})
	p.team = foundByHand(t, groups[rank], "multicast a", puppetTerms)
	p.team.Subscribe(func(_ int, notice []byte) { p.notices <- bytes.Clone(notice) })
	expect.OK(t, p.team.Pair(p.ctx, p.other, 8, 8, func(link *session.Conn, _ *mesh.Team) error {
		p.link = link
		return nil
	}))
	expect.OK(t, <-made)
	t.Cleanup(func() { // in an order that leaves no goodbye unanswered, which would be waited for
		expect.OK(t, cast.Close())
		p.link.Fail(nil)
	})
	return p, cast
}

func (p *puppet) notify(notice string) { p.team.Notify(p.other, expect.Unhex(notice)) }

func (p *puppet) hear(want string) {
	p.t.Helper()
	expect.Hex(p.t, "the notice", receive(p.t, p.notices), want)
}

const oneCredit = "02 0000000000000001 0000000000000000"

func TestGoldenMulticastFromARoot(t *testing.T) {
	groups, message := joinOnHost(t), testbed.Pattern(300, 1)
	root, cast := castByHand(t, groups, 0)
	received := inBackground(func() error {
		got, err := cast.Recv(root.ctx, nil)
		if !bytes.Equal(got, message) {
			return errors.Join(fmt.Errorf("got %x", got), err)
		}
		return nil
	})
	root.notify("01 0000000000000000 000000000000012c")
	for number, block := range [][]byte{message[:256], message[256:]} {
		root.hear(oneCredit)
		expect.OK(t, root.link.Send(root.ctx, work.OpSendImm, block, uint32(number)))
	}
	root.hear("03 0000000000000000 0000000000000000")
	expect.OK(t, <-received)
	root.notify("04 0000000000000001 0000000000000000")
	_, err := cast.Recv(root.ctx, nil)
	expect.Error(t, err, io.EOF)
}

func TestGoldenMulticastToAReceiver(t *testing.T) {
	groups, message := joinOnHost(t), testbed.Pattern(300, 1)
	receiver, cast := castByHand(t, groups, 1)
	sent := inBackground(func() error { return cast.Send(receiver.ctx, message) })
	receiver.hear("01 0000000000000000 000000000000012c")
	for number, want := range [][]byte{message[:256], message[256:]} {
		receiver.notify(oneCredit)
		block := make([]byte, puppetBlock)
		if got := receiver.link.Recv(receiver.ctx, block); !got.HasImm || got.Imm != uint32(number) || !bytes.Equal(block[:got.Len], want) {
			t.Fatalf("block %d is %+v", number, got)
		}
	}
	receiver.notify("03 0000000000000000 0000000000000000")
	expect.OK(t, <-sent)
	receiver.notify("05 0000000000000001 0000000000000002")
	wantMember(t, cast.Send(receiver.ctx, nil), 1, group.ErrPeerClosed)
	if notice := receive(t, receiver.notices); notice[0] != 1 { // the next message may be announced first
		receiver.notices <- notice
	}
	receiver.hear("05 0000000000000001 0000000000000002")
	expect.OK(t, cast.Close())
	receiver.hear("04 0000000000000001 0000000000000000")
}

// FuzzBlocks has a root announce any size, and send blocks whose kind, number and length are off by three bytes
// of the script each. Recv must return the message exactly if nothing was off, and never write beyond it.
func FuzzBlocks(f *testing.F) {
	for _, size := range []uint64{0, 1, 256, 257, puppetMaxSize, puppetMaxSize + 1, 1 << 63} {
		f.Add(size, false, []byte{})
	}
	for _, script := range []string{"\x01\x00\x00", "\x02\x00\x00", "\x00\x01\x00", "\x00\x00\xff", "\x00\x00\x01", "\x00\x00\x00\x00\x00\x01", "\x00\x00\x00\x00\xff\x00"} {
		f.Add(uint64(300), len(script) > 3, []byte(script))
	}
	f.Fuzz(func(t *testing.T, size uint64, registered bool, script []byte) {
		groups, pattern := joinOnHost(t), testbed.Pattern(2*puppetMaxSize, 2)
		root, cast := castByHand(t, groups, 0)
		buf := make([]byte, len(pattern))
		if registered {
			buf = alloc(t, groups[1], len(pattern)).Bytes()
		}
		var got []byte
		received := inBackground(func() (err error) {
			got, err = cast.Recv(root.ctx, buf)
			return err
		})
		root.notify(fmt.Sprintf("01 0000000000000000 %016x", size))
		correct := size <= puppetMaxSize
		for start := 0; correct && start < int(size); start += puppetBlock {
			var off [3]byte
			script = script[copy(off[:], script):]
			op, due := []work.Op{work.OpSendImm, work.OpSend, work.OpWriteImm}[off[0]%3], min(puppetBlock, int(size)-start)
			block, number := pattern[start:][:max(due+int(int8(off[2])), 0)], uint32(start/puppetBlock+int(int8(off[1])))
			correct = op == work.OpSendImm && off[1] == 0 && len(block) == due
			root.hear(oneCredit)
			// The verdict is the receiver's, whose end of the link may fail these.
			if op == work.OpWriteImm {
				_ = root.link.Do(root.ctx, work.Send{Op: op, Imm: number})
			} else {
				_ = root.link.Send(root.ctx, op, block, number)
			}
		}
		switch err := <-received; {
		case !correct:
			wantMember(t, err, 0, nil)
		case err != nil || !bytes.Equal(got, pattern[:size]):
			t.Fatalf("got %d bytes and %v", len(got), err)
		}
		if beyond := buf[min(size, puppetMaxSize):]; !bytes.Equal(beyond, make([]byte, len(beyond))) {
			t.Fatal("the buffer has changed beyond the message")
		}
		expect.OK(t, groups[1].Err())
	})
}
