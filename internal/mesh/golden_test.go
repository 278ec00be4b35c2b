package mesh_test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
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

// A puppet is member 1 of two. It knows only what docs/wire.md says.
type puppet struct {
	t           *testing.T
	ctx         context.Context
	lane        *session.Conn
	incarnation []byte // of member 0
}

func digest(name, numbers string) string {
	sum := sha256.Sum256(expect.Unhex(fmt.Sprintf("%016x %x %s", len(name), name, numbers)))
	sum[7] |= 1
	return fmt.Sprintf("%x", sum[:8])
}

var roster = digest("roster", "0000000000000000 0000000000000001")

func (p *puppet) channel(name string) string {
	return digest(name, fmt.Sprintf("0000000000000000 %x 0000000000000001 00000000000000ab", p.incarnation))
}

func (p *puppet) say(pieces ...string) {
	p.t.Helper()
	expect.OK(p.t, p.lane.Send(p.ctx, work.OpSend, expect.Unhex(strings.Join(pieces, "")), 0))
}

// hear returns the digits of the size bytes that follow the pieces in the next frame.
func (p *puppet) hear(size int, pieces ...string) string {
	p.t.Helper()
	b := make([]byte, session.MaxInline)
	result := p.lane.Recv(p.ctx, b)
	expect.OK(p.t, result.Err)
	start := max(result.Len-size, 0)
	expect.Hex(p.t, "the frame", b[:start], strings.Join(pieces, ""))
	return fmt.Sprintf("%x", b[start:result.Len])
}

func inBackground(run func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- run() }()
	return result
}

// greet dials member 0 once that listens.
func greet(t *testing.T, config group.Config, greeting string) (lane *session.Conn) {
	testbed.Await(t, "the listener", func() bool {
		lane, _ = session.Dial(t.Context(), config.Members[0], session.Config{Protocol: 3, Device: config.Device, UserData: expect.Unhex(greeting)})
		return lane != nil
	})
	t.Cleanup(func() { expect.OK(t, lane.Close()) })
	return lane
}

func joinPuppet(t *testing.T) (g *group.Group, p *puppet) {
	configs := testgroup.Configs(onHost(t, 2), group.Config{})
	p = &puppet{t: t, ctx: testbed.Context(t)}
	joined := inBackground(func() (err error) {
		g, err = group.Join(p.ctx, configs[0])
		return err
	})
	p.lane = greet(t, configs[1], "01 00000001 00000000 00 01 00000000000000ab"+roster)
	expect.OK(t, <-joined)
	t.Cleanup(func() { expect.OK(t, g.Close()) })
	p.incarnation = p.lane.PeerData()[11:19]
	expect.Hex(t, "the greeting", p.lane.PeerData(), fmt.Sprintf("01 00000000 00000001 00 01 %x %s", p.incarnation, roster))
	return g, p
}

func TestGoldenCollectives(t *testing.T) {
	g, p := joinPuppet(t)
	p.say("01 06 0000000000000009")
	p.hear(0, "01 07 0000000000000009")

	done := inBackground(func() error { return g.Barrier(p.ctx) })
	p.hear(0, "01 02", p.channel("barrier"))
	p.say("01 02", p.channel("barrier"))
	expect.OK(t, <-done)

	p.say("01 02", p.channel("exchange"), "7201 0000000000001000 0000000000000020 00000007")
	remotes, err := g.Exchange(p.ctx, nil, nil)
	if len(remotes) != 1 || remotes[1] != (work.Remote{Addr: 0x1000, Len: 32, Key: 7}) {
		t.Fatalf("got %v and %v", remotes, err)
	}
	p.hear(0, "01 02", p.channel("exchange"))

	founders, err := mesh.Of(g).Team("test", nil)
	expect.OK(t, err)
	p.say("01 01", p.channel("test"), "0000000000000010", strings.Repeat("bb", 70))
	p.say("01 02", p.channel("test"), "cc")
	team, terms, err := founders.Found(p.ctx, expect.Unhex(strings.Repeat("dd", 71)))
	expect.OK(t, err)
	expect.Hex(t, "mail in two frames", terms[1], strings.Repeat("bb", 70)+"cc")
	p.hear(0, "01 01", p.channel("test"), "0000000000000002", strings.Repeat("dd", 70))
	p.hear(0, "01 02", p.channel("test"), "dd")

	team.Notify(1, []byte{0xee})
	p.hear(0, "01 04 0000000000000010 ee")
	p.say("01 04 0000000000000002 ff")
	done = inBackground(func() error { team.Sound(1); return nil })
	p.say("01 07", p.hear(8, "01 06"))
	<-done
	var notice []byte
	team.Subscribe(func(_ int, b []byte) { notice = b })
	expect.Hex(t, "the notice that came ahead of its subscriber", notice, "ff")

	p.say("01 02", p.channel("barrier"), "00000001")
	expect.Error(t, g.Barrier(p.ctx), group.ErrLeft, "member 1")
}

func TestGoldenLinks(t *testing.T) {
	g, p := joinPuppet(t)
	channel := p.channel("link a")
	var link *group.Link
	// The puppet offers the link's own endpoint, so that it needs no queue pair.
	connect := func() (attempt string, done <-chan error) {
		done = inBackground(func() (err error) {
			link, err = g.Connect(p.ctx, 1, group.LinkConfig{Name: "a"})
			return err
		})
		offer := p.hear(8+35, "01 02", channel, "01")
		attempt, endpoint := offer[:16], offer[16:]
		p.say("01 02", channel, "01 0000000000000000", endpoint)
		p.hear(0, "01 08", channel, "02", attempt, "0000000000000000")
		return attempt, done
	}
	notices := func(attempt string) string { return digest("pair", channel+"0000000000000000"+attempt) }

	p.say("01 02", channel, "01 0000000000000005 ff")
	p.say("01 03", channel, "01 0000000000000005")
	attempt, done := connect()
	p.say("01 08", channel, "02 0000000000000000", attempt)
	expect.OK(t, <-done)
	p.say("01 04", notices(attempt), "01")
	p.say("01 07", p.hear(8, "01 06"))
	p.hear(0, "01 04", notices(attempt), "02")
	<-link.Done()
	expect.Error(t, link.Err(), group.ErrPeerClosed)

	attempt, done = connect()
	p.say("01 08", channel, "03 0000000000000000", attempt)
	expect.Text(t, <-done, "gave up on the link")
	p.hear(0, "01 08", channel, "03", attempt, "0000000000000000")
	p.hear(0, "01 03", channel, "01", attempt)
}

func TestGoldenFailures(t *testing.T) {
	g, p := joinPuppet(t)
	p.say(fmt.Sprintf("01 05 %x 00000000", p.incarnation))
	testbed.Await(t, "the report", func() bool { return g.Err() != nil })
	expect.Text(t, g.Err(), "member 1 takes this member for failed")

	g, p = joinPuppet(t)
	p.say("02 06 0000000000000009")
	p.hear(0, "01 05 00000000000000ab 00000001")
	expect.Error(t, g.Err(), session.ErrProtocol, "version 1")
}

// A later release learns from the answer which version to come back with.
func TestGreetingOfAnotherVersion(t *testing.T) {
	configs := testgroup.Configs(onHost(t, 2), group.Config{})
	ctx, cancel := context.WithCancel(testbed.Context(t))
	defer cancel()
	joined := inBackground(func() error {
		_, err := group.Join(ctx, configs[0])
		return err
	})
	lane := greet(t, configs[1], "02 0102")
	expect.Hex(t, "the version of the answer", lane.PeerData()[:1], "01")
	if result := lane.Recv(ctx, nil); !errors.Is(result.Err, session.ErrPeerClosed) {
		t.Fatalf("the lane gives %v", result.Err)
	}
	cancel()
	expect.Error(t, <-joined, context.Canceled, "version 2", "upgrade the older")
}
