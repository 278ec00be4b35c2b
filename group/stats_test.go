package group_test

import (
	"context"
	"errors"
	"maps"
	"runtime"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestStatsCountALink(t *testing.T) {
	groups := join(t, 2)
	unpinned := groups[0].Stats().PinnedBytes
	source, target := alloc(t, groups[0], 1<<16), alloc(t, groups[1], 1<<16)
	if pinned := groups[0].Stats().PinnedBytes; pinned != unpinned+1<<16 {
		t.Errorf("a region of 64 KiB raised PinnedBytes from %d to %d", unpinned, pinned)
	}
	ours, sent := collect(t, groups[0])
	theirs, arrived := collect(t, groups[1])
	receiver, sender := connect(t, groups[1], groups[0], group.LinkConfig{})
	expect.OK(t, errors.Join(
		receiver.PostRecv(group.Recv{Type: theirs, Region: target, Len: 5000}),
		sender.PostWrite(group.Write{Region: source, Len: 3000, Remote: target.Remote(), RemoteOffset: 8000}),
		sender.PostSend(group.Send{Type: ours, Region: source, Len: 2000})))
	receive(t, sent)
	receive(t, arrived)
	expect.Error(t, sender.PostSend(group.Send{Len: 1}), uverbs.ErrInvalid)

	s, r := groups[0].Stats(), groups[1].Stats()
	if s.Members != 2 || s.Conns != 3 || s.Writes != 1 || s.BytesWritten != 3000 || s.BytesSent < 2000 || s.ZeroCopyBytes != 5000 || !maps.Equal(s.Errors, map[string]uint64{"invalid": 1}) {
		t.Errorf("the sender has %+v", s)
	}
	if r.BytesReceived < 2000 || r.ZeroCopyBytes != 2000 || r.BytesWritten != 0 || r.Errors != nil {
		t.Errorf("the receiver has %+v", r)
	}

	before := group.TotalStats()
	expect.OK(t, errors.Join(sender.Close(), groups[0].Close()))
	if s := groups[0].Stats(); s.Members+s.Conns+s.PinnedBytes != 0 || s.BytesWritten != 3000 {
		t.Errorf("after Close, the sender has %+v", s)
	}
	if after := group.TotalStats(); after.BytesWritten != before.BytesWritten || after.BytesWritten < 3000 || after.Conns >= before.Conns {
		t.Errorf("Close has changed the totals from %+v to %+v", before, after)
	}
}

func TestStatsTellCopiedBlocksFromOthers(t *testing.T) {
	const size = 100_000
	groups, ctx := join(t, 2), testbed.Context(t)
	registered := alloc(t, groups[0], size).Bytes()
	testgroup.Each(t, groups, func(g *group.Group) error {
		m, err := g.NewMulticast(ctx, group.MulticastConfig{BlockSize: 1000})
		if err != nil {
			return err
		}
		if g.Rank() == 0 {
			return errors.Join(m.Send(ctx, registered), m.Send(ctx, make([]byte, size)))
		}
		_, first := m.Recv(ctx, nil)
		_, second := m.Recv(ctx, nil)
		return errors.Join(first, second)
	})
	if s := groups[0].Stats(); s.ZeroCopyBytes != size || s.CopiedBytes < size || s.CopiedBytes+s.ZeroCopyBytes != s.BytesSent {
		t.Errorf("the root has %+v", s)
	}
	if s := groups[1].Stats(); s.ZeroCopyBytes != 0 || s.CopiedBytes != 2*size+s.BytesSent {
		t.Errorf("the receiver has %+v", s)
	}
}

func TestStatsCountTheWaitForAReceiver(t *testing.T) {
	groups, ctx := join(t, 2), testbed.Context(t)
	multicasts := make([]*group.Multicast, 2)
	testgroup.Each(t, groups, func(g *group.Group) (err error) {
		multicasts[g.Rank()], err = g.NewMulticast(ctx, group.MulticastConfig{})
		return err
	})
	sent := inBackground(func() error { return multicasts[0].Send(ctx, []byte("x")) })
	_, err := multicasts[1].NextSize(ctx) // the root has no credit until Recv
	expect.OK(t, err)
	_, err = multicasts[1].Recv(ctx, nil)
	expect.OK(t, errors.Join(err, receive(t, sent)))
	if s := groups[0].Stats(); s.CreditStall <= 0 {
		t.Errorf("the root has %+v", s)
	}
}

func TestStatsTellFailingFromLeaving(t *testing.T) {
	groups, ctx := join(t, 3), testbed.Context(t)
	expect.OK(t, groups[2].Close())
	_, err := groups[0].Exchange(ctx, []int{0, 2}, nil)
	wantMember(t, err, 2, group.ErrLeft)
	if s := groups[0].Stats(); s.Members != 2 || s.FailedMembers != 0 || s.Errors["member_left"] != 1 {
		t.Errorf("after a member has left: %+v", s)
	}
	expect.OK(t, kill(groups[1]))
	receive(t, groups[0].Done())
	if s := groups[0].Stats(); s.Members != 1 || s.FailedMembers != 1 {
		t.Errorf("after a member has died: %+v", s)
	}
}

func TestStatsCountAJoinThatFails(t *testing.T) {
	configs, ctx := testgroup.Configs(newNodes(t, 2), group.Config{}), testbed.Context(t)
	configs[1].Lanes = 2
	before := group.TotalStats()
	testgroup.Each(t, configs, func(config group.Config) error {
		if _, err := group.Join(ctx, config); err == nil {
			return errors.New("members with different Lanes have joined")
		}
		return nil
	})
	after := group.TotalStats()
	if after.Errors["invalid"] <= before.Errors["invalid"] || after.FailedHandshakes["invalid"] <= before.FailedHandshakes["invalid"] {
		t.Errorf("the totals went from %+v to %+v", before, after)
	}
}

// A scraper of metrics can run at any time. If it races with Join, the race detector or the runtime's check of maps fails this test.
func TestTotalStatsDoesNotRaceWithJoin(t *testing.T) {
	const members = 8
	before := group.TotalStats().Members
	ctx, stop := context.WithCancel(t.Context())
	var scraper sync.WaitGroup
	scraper.Go(func() {
		for ctx.Err() == nil {
			group.TotalStats()
			runtime.Gosched()
		}
	})
	join(t, members)
	stop()
	scraper.Wait()
	if got := group.TotalStats().Members - before; got != members*members {
		t.Errorf("Members rose by %d, want %d", got, members*members)
	}
}
