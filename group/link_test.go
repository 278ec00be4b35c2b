package group_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// connect links two members. The config is the first one's.
func connect(t *testing.T, a, b *group.Group, config group.LinkConfig) (atA, atB *group.Link) {
	t.Helper()
	ctx := testbed.Context(t)
	connected := inBackground(func() (err error) {
		atB, err = b.Connect(ctx, a.Rank(), group.LinkConfig{Name: config.Name})
		return err
	})
	atA, err := a.Connect(ctx, b.Rank(), config)
	expect.OK(t, errors.Join(err, <-connected))
	return atA, atB
}

// collect returns a message type whose completions go to a channel.
func collect(t *testing.T, g *group.Group) (group.MessageType, <-chan group.Completion) {
	t.Helper()
	completions := make(chan group.Completion, 300)
	keep := func(c group.Completion) { completions <- c }
	kind, err := g.NewMessageType("collected", group.Handlers{Send: keep, Recv: keep, Write: keep})
	expect.OK(t, err)
	return kind, completions
}

func wantCompletion(t *testing.T, from <-chan group.Completion, link *group.Link, id uint64, imm uint32, length int) {
	t.Helper()
	if got, want := receive(t, from), (group.Completion{Link: link, Rank: link.Rank(), ID: id, Imm: imm, Len: length}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestSendsReceivesAndWrites(t *testing.T) {
	groups := join(t, 2)
	source, target := alloc(t, groups[0], 1000), alloc(t, groups[1], 1000)
	testbed.Fill(source.Bytes(), 1)
	pattern := bytes.Clone(source.Bytes())
	ours, atSender := collect(t, groups[0])
	theirs, atReceiver := collect(t, groups[1])
	receiver, sender := connect(t, groups[1], groups[0], group.LinkConfig{Prepare: func(l *group.Link) error {
		return errors.Join(
			l.PostRecv(group.Recv{Type: theirs, ID: group.MaxID, Region: target, Offset: 10, Len: 300}),
			l.PostRecv(group.Recv{}), l.PostRecv(group.Recv{Type: theirs, ID: 2}))
	}})
	write := group.Write{Type: ours, Region: source, Remote: target.Remote()}
	posts := []error{sender.PostSend(group.Send{Type: ours, ID: 1, Region: source, Offset: 5, Len: 200, Imm: 0xf1a10001}), sender.PostSend(group.Send{Type: group.Ignored})}
	for i := range 4 {
		write.ID, write.Offset, write.Len, write.RemoteOffset = uint64(10+i), 300+100*i, group.MaxInline, 612+100*i
		write.Inline, write.Unsignaled = i&1 != 0, i&2 != 0
		if posts = append(posts, sender.PostWrite(write)); write.Inline {
			clear(source.Bytes()[write.Offset:][:write.Len])
		}
	}
	expect.OK(t, errors.Join(append(posts, sender.PostSend(group.Send{Type: ours, ID: 3, Imm: 7}))...))

	wantCompletion(t, atSender, sender, 1, 0xf1a10001, 200)
	wantCompletion(t, atSender, sender, 10, 0, group.MaxInline)
	wantCompletion(t, atSender, sender, 11, 0, group.MaxInline)
	wantCompletion(t, atSender, sender, 3, 7, 0)
	wantCompletion(t, atReceiver, receiver, group.MaxID, 0xf1a10001, 200)
	wantCompletion(t, atReceiver, receiver, 2, 7, 0)
	want := make([]byte, 1000)
	copy(want[10:], pattern[5:205])
	for i := range 4 {
		copy(want[612+100*i:], pattern[300+100*i:][:group.MaxInline])
	}
	if !bytes.Equal(target.Bytes(), want) {
		t.Error("the receiver's memory is wrong")
	}
}

func TestBadRequestsHarmNothing(t *testing.T) {
	groups, ctx := join(t, 2), testbed.Context(t)
	g, region := groups[0], alloc(t, groups[0], 100)
	readOnly, err := g.PD().Alloc(8, 0)
	expect.OK(t, err)
	closed := alloc(t, g, 8)
	expect.OK(t, closed.Close())
	kind, completions := collect(t, g)
	link, err := g.Connect(ctx, 0, group.LinkConfig{RecvDepth: 1})
	expect.OK(t, err)
	_, depthErr := g.Connect(ctx, 0, group.LinkConfig{SendDepth: -1})
	_, rankErr := g.Connect(ctx, 5, group.LinkConfig{})
	for text, err := range map[string]error{
		"SendDepth":          depthErr,
		"not a member":       rankErr,
		"56 bits":            link.PostSend(group.Send{ID: group.MaxID + 1}),
		"type 9":             link.PostSend(group.Send{Type: 9}),
		"offset 1 are":       link.PostSend(group.Send{Region: region, Offset: 1, Len: 100}),
		"offset -1 are":      link.PostRecv(group.Recv{Region: region, Offset: -1}),
		"is nil":             link.PostRecv(group.Recv{Len: 1}),
		"LocalWrite":         link.PostRecv(group.Recv{Region: readOnly, Len: 1}),
		"is closed":          link.PostSend(group.Send{Region: closed, Len: 1}),
		"another PD":         link.PostSend(group.Send{Region: alloc(t, groups[1], 8), Len: 1}),
		"remote region":      link.PostWrite(group.Write{Region: region, Len: 2, Remote: region.Remote(), RemoteOffset: 99}),
		"offset -2 are":      link.PostWrite(group.Write{Region: region, Remote: region.Remote(), RemoteOffset: -2}),
		"go inline":          link.PostWrite(group.Write{Region: region, Len: 89, Remote: region.Remote(), Inline: true}),
		"step 1: the link h": g.NewTask().Send(link, group.Send{Imm: 1}).EnableSend(link, 1).Post(),
		"count is -1":        g.NewTask().Wait(link.RecvQueue(), -1).Post(),
		"link is nil":        g.NewTask().Recv(nil, group.Recv{}).Post(),
		"another group":      groups[1].NewTask().Send(link, group.Send{}).Post(),
	} {
		expect.Error(t, err, uverbs.ErrInvalid, text)
	}
	expect.OK(t, link.PostRecv(group.Recv{Type: kind}))
	expect.Error(t, link.PostRecv(group.Recv{}), uverbs.ErrQueueFull)
	expect.OK(t, link.PostSend(group.Send{Imm: 9}))
	wantCompletion(t, completions, link, 0, 9, 0)
}

func TestEveryMessageType(t *testing.T) {
	g := join(t, 1)[0]
	link, err := g.Connect(testbed.Context(t), 0, group.LinkConfig{SendDepth: 255})
	expect.OK(t, err)
	region, heard := alloc(t, g, 8), make(chan [2]uint64, 255)
	for i := range uint64(255) {
		kind, err := g.NewMessageType(fmt.Sprint(i), group.Handlers{Write: func(c group.Completion) { heard <- [2]uint64{i, group.MaxID - c.ID} }})
		expect.OK(t, errors.Join(err, link.PostWrite(group.Write{Type: kind, ID: group.MaxID - i, Remote: region.Remote()})))
	}
	for i := range uint64(255) {
		if got := receive(t, heard); got != [2]uint64{i, i} {
			t.Fatalf("completion %d: the handler and ID of %v", i, got)
		}
	}
	_, err = g.NewMessageType("7", group.Handlers{})
	expect.Error(t, err, uverbs.ErrInvalid, "that name")
	_, err = g.NewMessageType("more", group.Handlers{})
	expect.Error(t, err, uverbs.ErrInvalid, "255")
}

func TestHandlersMayBlockAndClose(t *testing.T) {
	groups, ctx := join(t, 2), testbed.Context(t)
	g, result := groups[0], make(chan error, 1)
	kind, err := g.NewMessageType("busy", group.Handlers{Recv: func(c group.Completion) {
		_, err := g.Connect(ctx, 1, group.LinkConfig{})
		result <- errors.Join(c.Err, err, c.Link.PostSend(group.Send{}), g.Barrier(ctx), c.Link.Close(), g.Close())
	}})
	expect.OK(t, err)
	a, b := connect(t, g, groups[1], group.LinkConfig{})
	expect.OK(t, errors.Join(a.PostRecv(group.Recv{Type: kind}), b.PostRecv(group.Recv{}), b.PostSend(group.Send{})))
	_, err = groups[1].Connect(ctx, 0, group.LinkConfig{})
	expect.OK(t, errors.Join(err, groups[1].Barrier(ctx), receive(t, result)))
}

func TestConnectThatFails(t *testing.T) {
	groups, ctx := join(t, 2), testbed.Context(t)
	_, err := groups[0].Connect(soon(t), 1, group.LinkConfig{})
	expect.Error(t, err, context.DeadlineExceeded)
	passBarriers(t, groups, 1)

	refusal := errors.New("no room")
	other := inBackground(func() error {
		_, err := groups[1].Connect(ctx, 0, group.LinkConfig{})
		return err
	})
	_, err = groups[0].Connect(ctx, 1, group.LinkConfig{Prepare: func(*group.Link) error { return refusal }})
	expect.Error(t, err, refusal)
	wantMember(t, receive(t, other), 0, nil)
	connect(t, groups[0], groups[1], group.LinkConfig{})

	testgroup.Each(t, groups, func(g *group.Group) error {
		if g.Rank() == 0 {
			_, err := g.Connect(ctx, 1, group.LinkConfig{Prepare: (*group.Link).Close})
			expect.Error(t, err, uverbs.ErrClosed)
		} else {
			_, err := g.Connect(ctx, 0, group.LinkConfig{})
			wantMember(t, err, 0, nil)
		}
		return nil
	})
}

func TestEndOfLinkReachesEveryRequest(t *testing.T) {
	for _, how := range []string{"closed", "closed by the peer", "peer dies", "bad key", "bad key of the peer's"} {
		t.Run(how, func(t *testing.T) {
			groups := join(t, 2)
			g, region := groups[0], alloc(t, groups[0], 8)
			kind, completions := collect(t, g)
			ours, theirs := connect(t, g, groups[1], group.LinkConfig{Managed: true})
			task := g.NewTask().EnableSend(ours, 1).Wait(ours.RecvQueue(), 1)
			expect.OK(t, errors.Join(ours.PostRecv(group.Recv{Type: kind}), task.Post()))
			expect.Error(t, task.Post(), uverbs.ErrState)
			write := group.Write{Region: region, Len: 8, Remote: alloc(t, groups[1], 8).Remote()}
			if how == "bad key" {
				write.Remote.Key ^= 0x5500
			}
			expect.OK(t, errors.Join(ours.PostWrite(write), ours.PostSend(group.Send{Type: kind})))

			check := func(err error) { wantMember(t, err, 1, nil) }
			switch how {
			case "closed":
				expect.OK(t, ours.Close())
				check = func(err error) { expect.Error(t, err, uverbs.ErrClosed) }
			case "closed by the peer":
				expect.OK(t, theirs.Close())
				check = func(err error) { wantMember(t, err, 1, group.ErrPeerClosed) }
			case "peer dies":
				expect.OK(t, kill(groups[1]))
			case "bad key":
				check = func(err error) { expect.Error(t, err, work.StatusRemoteAccess) }
			default:
				check = func(err error) {
					if err == nil || errors.Is(err, uverbs.ErrClosed) {
						t.Errorf("got %v for a link that nobody has closed", err)
					}
				}
				write.Region, write.Remote = alloc(t, groups[1], 8), region.Remote()
				write.Remote.Key ^= 0x5500
				expect.OK(t, theirs.PostWrite(write))
			}
			check(receive(t, completions).Err)
			check(receive(t, completions).Err)
			receive(t, task.Done())
			receive(t, theirs.Done())
			for _, err := range []error{task.Err(), ours.Err(), ours.PostSend(group.Send{}), g.NewTask().Send(ours, group.Send{}).Post()} {
				check(err)
			}
			if how == "bad key of the peer's" { // whose write has no handler
				expect.Error(t, theirs.Close(), work.StatusRemoteAccess, "1 of the sends and writes")
			}
			if how != "peer dies" {
				passBarriers(t, groups, 1)
			}
		})
	}
}

func TestTaskHoldsSendsUntilTheirTurn(t *testing.T) {
	g := join(t, 1)[0]
	kind, completions := collect(t, g)
	ctx := testbed.Context(t)
	trigger, err := g.Connect(ctx, 0, group.LinkConfig{})
	expect.OK(t, err)
	held, err := g.Connect(ctx, 0, group.LinkConfig{Managed: true, SendDepth: 2, RecvDepth: 2})
	expect.OK(t, err)
	task := g.NewTask()
	for i := range 10 {
		task.Recv(held, group.Recv{Type: kind, ID: uint64(i)}).Send(held, group.Send{Imm: uint32(i)})
	}
	task.Wait(trigger.RecvQueue(), 2).EnableSend(held, 9).Wait(held.SendQueue(), 9)
	expect.OK(t, task.Post())
	for i := range uint32(2) {
		expect.OK(t, errors.Join(trigger.PostRecv(group.Recv{Type: kind}), trigger.PostSend(group.Send{Imm: i})))
		wantCompletion(t, completions, trigger, 0, i, 0)
	}
	for i := range 9 {
		wantCompletion(t, completions, held, uint64(i), uint32(i), 0)
	}
	receive(t, task.Done())
	expect.OK(t, errors.Join(task.Err(), held.Close()))
	expect.Error(t, receive(t, completions).Err, uverbs.ErrClosed)
	if g.Features().TaskOffload {
		t.Error("tasks claim to be offloaded")
	}
}

func TestRelayAsOneTask(t *testing.T) {
	ctx := testbed.Context(t)
	testgroup.Each(t, join(t, 3), func(g *group.Group) error { return testgroup.Relay(ctx, g, 128, 512) })
}
