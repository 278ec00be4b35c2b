package group_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/uverbs"
)

var algorithms = []group.Algorithm{group.BinomialPipeline, group.Chain, group.Tree, group.Sequential}

func newMulticasts(t *testing.T, groups []*group.Group, config group.MulticastConfig) []*group.Multicast {
	t.Helper()
	ctx, casts := testbed.Context(t), make([]*group.Multicast, len(groups))
	testgroup.Each(t, groups, func(g *group.Group) (err error) {
		casts[g.Rank()], err = g.NewMulticast(ctx, config)
		return err
	})
	return casts
}

// castAll is one member's part in a multicast of the given sizes, up to its end. Odd ranks use registered memory.
func castAll(ctx context.Context, g *group.Group, config group.MulticastConfig, pattern []byte, sizes ...int) error {
	m, err := g.NewMulticast(ctx, config)
	if err != nil {
		return err
	}
	var buf []byte
	if g.Rank()%2 == 1 {
		region, err := g.PD().Alloc(len(pattern), uverbs.LocalWrite)
		if err != nil {
			return err
		}
		defer region.Close()
		buf = region.Bytes()
	}
	for i, size := range sizes {
		var got []byte
		want := pattern[i:][:size]
		switch {
		case g.Rank() != m.Root():
			got, err = m.Recv(ctx, buf)
		case buf != nil:
			got, err = want, m.Send(ctx, buf[:copy(buf, want)])
		default:
			got, err = want, m.Send(ctx, want)
		}
		if err != nil || !bytes.Equal(got, want) {
			return errors.Join(fmt.Errorf("%v: got %d bytes for a message of %d, or the wrong ones", config.Algorithm, len(got), size), err)
		}
	}
	if g.Rank() != m.Root() {
		if _, err := m.Recv(ctx, nil); err != io.EOF {
			return errors.Join(errors.New("no io.EOF after the last message"), err)
		}
	}
	return m.Close()
}

func TestMulticastDeliversInOrder(t *testing.T) {
	counts := []int{1, 2, 3, 5, 8, 13}
	if testbed.Real() {
		counts = []int{3} // tests/e2e/groups has the others
	}
	pattern := testbed.Pattern(40_000, 1)
	for _, count := range counts {
		t.Run(fmt.Sprint(count), func(t *testing.T) {
			ctx := testbed.Context(t)
			testgroup.Each(t, join(t, count), func(g *group.Group) error {
				for i, algorithm := range algorithms {
					members := g.Members()
					members[0], members[i%count] = members[i%count], members[0]
					config := group.MulticastConfig{Algorithm: algorithm, BlockSize: 1024, Members: members}
					if err := castAll(ctx, g, config, pattern, 1, 0, 1023, 1024, 1025, 39_000, 3072); err != nil {
						return err
					}
				}
				return g.Close()
			})
		})
	}
}

func TestMulticastsAtOnce(t *testing.T) {
	groups, ctx, pattern := join(t, 3), testbed.Context(t), testbed.Pattern(30_000, 2)
	var parts []func() error
	for _, config := range []group.MulticastConfig{{Name: "a"}, {Name: "b", Members: []int{2, 1, 0}}, {Members: []int{2, 0}}} {
		config.BlockSize = 4096
		for _, g := range groups {
			if len(config.Members) != 2 || g.Rank() != 1 {
				parts = append(parts, func() error { return castAll(ctx, g, config, pattern, 20_000, 5) })
			}
		}
	}
	testgroup.Each(t, parts, func(part func() error) error { return part() })
}

func TestSixtyFourMembers(t *testing.T) {
	if testbed.Real() {
		t.Skip("it runs in process")
	}
	count := 64
	if info, _ := debug.ReadBuildInfo(); info != nil && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		count = 20 // which is still a large mesh, in a tenth of the time
	}
	groups, ctx, pattern := join(t, count), testbed.Context(t), testbed.Pattern(100_000, 3)
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	if t.Logf("%d KiB for each lane", memory.HeapAlloc/uint64(count*count)>>10); memory.HeapAlloc > 256<<20 {
		t.Errorf("the mesh takes %d MiB", memory.HeapAlloc>>20)
	}
	passBarriers(t, groups, 3)
	testgroup.Each(t, groups, func(g *group.Group) error {
		return castAll(ctx, g, group.MulticastConfig{BlockSize: 4096}, pattern, len(pattern))
	})
}

func TestCopiesThatTheRootSends(t *testing.T) {
	if testbed.Real() {
		t.Skip("tests/e2e/groups reads a kernel's counters")
	}
	groups, ctx, pattern := join(t, 8), testbed.Context(t), testbed.Pattern(16<<20, 4)
	sent := func() float64 {
		counters, err := groups[0].PD().Device().Counters(0)
		expect.OK(t, err)
		return float64(counters["sent_bytes"]) / float64(len(pattern))
	}
	for algorithm, want := range map[group.Algorithm]float64{group.BinomialPipeline: 66.0 / 64, group.Chain: 1, group.Tree: 2, group.Sequential: 7} {
		before := sent()
		testgroup.Each(t, groups, func(g *group.Group) error {
			return castAll(ctx, g, group.MulticastConfig{Algorithm: algorithm}, pattern, len(pattern))
		})
		if copies := sent() - before; copies < want || copies > want+0.01 {
			t.Errorf("%v: the root sends %.3f copies, want %.3f", algorithm, copies, want)
		}
	}
}

func TestReceiverLearnsTheSize(t *testing.T) {
	casts, ctx := newMulticasts(t, join(t, 2), group.MulticastConfig{MaxMessage: 10}), testbed.Context(t)
	_, err := casts[1].Recv(soon(t), nil)
	expect.Error(t, err, context.DeadlineExceeded)
	expect.Error(t, casts[0].Send(ctx, make([]byte, 11)), uverbs.ErrInvalid, "MaxMessage")
	expect.Error(t, casts[1].Send(ctx, nil), uverbs.ErrInvalid, "member 0")
	_, err = casts[0].Recv(ctx, nil)
	expect.Error(t, err, uverbs.ErrInvalid)

	sent := inBackground(func() error { return casts[0].Send(ctx, []byte("hello")) })
	if size, err := casts[1].NextSize(ctx); size != 5 || err != nil {
		t.Fatalf("NextSize = %d, %v", size, err)
	}
	buf := []byte("1234567")
	_, err = casts[1].Recv(ctx, buf[:4])
	expect.Error(t, err, io.ErrShortBuffer, "5 bytes")
	if got, err := casts[1].Recv(ctx, buf); string(got) != "hello" || string(buf) != "hello67" || err != nil {
		t.Errorf("Recv = %q in %q, %v", got, buf, err)
	}
	expect.OK(t, <-sent)
}

func TestMulticastConfigIsChecked(t *testing.T) {
	groups, ctx := join(t, 2), testbed.Context(t)
	for text, config := range map[string]group.MulticastConfig{
		"BlockSize": {BlockSize: 1}, "MaxMessage": {MaxMessage: -1}, "Algorithm(9)": {Algorithm: 9},
		"twice": {Members: []int{0, 1, 1}}, "not a member": {Members: []int{0, 7}}, "do not include": {Members: []int{1}},
	} {
		_, err := groups[0].NewMulticast(ctx, config)
		expect.Error(t, err, uverbs.ErrInvalid, text)
	}
	testgroup.Each(t, groups, func(g *group.Group) error {
		_, err := g.NewMulticast(ctx, group.MulticastConfig{Members: []int{g.Rank(), 1 - g.Rank()}})
		wantMember(t, err, 1-g.Rank(), uverbs.ErrInvalid)
		return nil
	})
	newMulticasts(t, groups, group.MulticastConfig{})
}

// TestMulticastNamesWhoStoppedIt has member 2 go, in each way, once a message is under way.
func TestMulticastNamesWhoStoppedIt(t *testing.T) {
	for _, how := range []string{"closes", "leaves", "dies", "had closed"} {
		t.Run(how, func(t *testing.T) {
			groups, ctx := join(t, 4), testbed.Context(t)
			casts := newMulticasts(t, groups, group.MulticastConfig{BlockSize: 1024, Algorithm: group.Chain})
			if how == "had closed" {
				expect.OK(t, casts[2].Close())
			}
			testgroup.Each(t, groups, func(g *group.Group) (err error) {
				switch m := casts[g.Rank()]; g.Rank() {
				case 0:
					err = m.Send(ctx, make([]byte, 20_000))
				case 2:
					if _, err := m.NextSize(ctx); how != "had closed" && err != nil {
						return err
					}
					return map[string]func() error{"closes": m.Close, "had closed": m.Close, "leaves": g.Close, "dies": func() error { return kill(g) }}[how]()
				default:
					_, err = m.Recv(ctx, nil)
				}
				if how == "dies" {
					wantMember(t, err, 2, nil)
				} else {
					wantMember(t, err, 2, group.ErrPeerClosed)
					return g.Err()
				}
				return nil
			})
		})
	}
}

func TestCancelledSendEndsOnlyTheMulticast(t *testing.T) {
	groups, ctx := join(t, 3), testbed.Context(t)
	casts := newMulticasts(t, groups, group.MulticastConfig{Algorithm: group.Sequential, Members: []int{0, 2, 1}})
	sending, cancel := context.WithCancel(ctx)
	sent := inBackground(func() error { return casts[0].Send(sending, make([]byte, 100)) })
	received := inBackground(func() error {
		_, err := casts[1].Recv(ctx, nil)
		return err
	})
	_, err := casts[2].NextSize(ctx)
	expect.OK(t, err)
	cancel()
	expect.Error(t, <-sent, context.Canceled)
	wantMember(t, <-received, 0, nil)
	expect.Error(t, casts[0].Send(ctx, nil), uverbs.ErrClosed, "cancelled")
	passBarriers(t, groups, 1)
}

func TestCloseWakesMulticastCalls(t *testing.T) {
	groups, ctx := join(t, 2), testbed.Context(t)
	casts := newMulticasts(t, groups, group.MulticastConfig{})
	sent := inBackground(func() error { return casts[0].Send(ctx, make([]byte, 100)) })
	_, err := casts[1].NextSize(ctx)
	expect.OK(t, err)
	expect.OK(t, groups[0].Close())
	expect.Error(t, <-sent, uverbs.ErrClosed)
	_, err = casts[1].Recv(ctx, nil)
	wantMember(t, err, 0, group.ErrPeerClosed)
}

// TestResumedMulticastHearsWhatItMissed has the other member give up between two calls of the first.
func TestResumedMulticastHearsWhatItMissed(t *testing.T) {
	groups, ctx := join(t, 2), testbed.Context(t)
	_, err := groups[0].NewMulticast(onceWaiting(t), group.MulticastConfig{})
	expect.Error(t, err, context.Canceled)
	notices := foundByHand(t, groups[1], "multicast ", defaultTerms)
	notices.Notify(0, expect.Unhex("05 0000000000000001 0000000000000001"))
	passBarriers(t, groups, 1)

	_, err = groups[0].NewMulticast(ctx, group.MulticastConfig{BlockSize: 512})
	expect.Error(t, err, uverbs.ErrInvalid, "same arguments")
	_, err = groups[0].NewMulticast(ctx, group.MulticastConfig{})
	wantMember(t, err, 1, nil)
	newMulticasts(t, groups, group.MulticastConfig{})
}

func TestResumedMulticastWorks(t *testing.T) {
	groups, ctx, pattern := join(t, 2), testbed.Context(t), testbed.Pattern(100, 5)
	_, err := groups[1].NewMulticast(onceWaiting(t), group.MulticastConfig{})
	expect.Error(t, err, context.Canceled)
	testgroup.Each(t, groups, func(g *group.Group) error { return castAll(ctx, g, group.MulticastConfig{}, pattern, 100) })
}

func TestMemberCannotBlameAStranger(t *testing.T) {
	groups, ctx := join(t, 2), testbed.Context(t)
	root, receiver := castByHand(t, groups, 0)
	root.notify("05 0000000000000063 0000000000000001")
	_, err := receiver.Recv(ctx, nil)
	wantMember(t, err, 0, session.ErrProtocol)

	barrier, err := mesh.Of(groups[0]).Team("barrier", nil)
	expect.OK(t, err)
	barrier.Send(1, []byte{0, 0, 0, 99})
	wantMember(t, groups[1].Barrier(ctx), 0, session.ErrProtocol)
}
