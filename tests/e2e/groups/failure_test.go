//go:build kernel

package groups

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
)

const victim = 1

// membersInMulticast is four where time allows, so that one has no link of the multicast to the victim.
func membersInMulticast() int {
	if testing.Short() {
		return 3
	}
	return 4
}

// blaming turns a body into one that succeeds only if its error names a member.
func blaming(body func(context.Context, group.Config) error) func(context.Context, group.Config) error {
	return func(ctx context.Context, config group.Config) error {
		err := body(ctx, config)
		if _, names := errors.AsType[*group.MemberError](err); !names {
			return errors.Join(errors.New("no member is named"), err)
		}
		return nil
	}
}

func blame(err error) error {
	if failed, is := errors.AsType[*group.MemberError](err); is {
		say("blames %d: %v", failed.Rank, err)
	}
	return err
}

// wantBlame waits until all members are busy, and then does away with the victim.
func wantBlame(t *testing.T, processes []*process, doAway func()) {
	t.Helper()
	for _, p := range processes {
		if said := p.hear(t); said != "busy" {
			t.Fatalf("member %d %s", p.rank, said)
		}
	}
	doAway()
	began, survivors := time.Now(), slices.Concat(processes[:victim], processes[victim+1:])
	for _, p := range survivors {
		if said := p.hear(t); !strings.HasPrefix(said, fmt.Sprintf("blames %d:", victim)) {
			t.Errorf("member %d %s", p.rank, said)
		}
	}
	if took := time.Since(began); took > 5*time.Second {
		t.Errorf("the reports took %v", took)
	} else {
		t.Logf("all knew after %v", took)
	}
	wantSuccess(t, survivors)
}

func skipIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("the kill during a multicast stands for it")
	}
}

func testKill(t *testing.T, count, absent int, body func(context.Context, group.Config) error) {
	t.Helper()
	if asMember(t, blaming(body)) {
		return
	}
	processes := startMembers(t, addresses(testbed.Nodes(t, count+absent)), count)
	wantBlame(t, processes, func() { expect.OK(t, processes[victim].cmd.Process.Kill()) })
}

// TestKillDuringJoin has the members wait for one more, which never starts.
func TestKillDuringJoin(t *testing.T) {
	skipIfShort(t)
	testKill(t, 3, 1, func(ctx context.Context, config group.Config) error {
		log, connected := testgroup.Connections()
		config.Logger = log
		go func() {
			for range len(config.Members) - 2 {
				<-connected
			}
			say("busy")
		}()
		_, err := group.Join(ctx, config)
		return blame(err)
	})
}

func TestKillDuringBarrier(t *testing.T) {
	skipIfShort(t)
	testKill(t, 3, 0, joined(func(ctx context.Context, g *group.Group) (err error) {
		for passed := 0; err == nil; passed++ {
			if err = g.Barrier(ctx); passed == 2 {
				say("busy")
			}
		}
		return blame(err)
	}))
}

func TestKillDuringMulticast(t *testing.T) {
	testKill(t, membersInMulticast(), 0, joined(func(ctx context.Context, g *group.Group) error {
		m, err := g.NewMulticast(ctx, group.MulticastConfig{BlockSize: 16 * kib})
		for buf, passed := make([]byte, 256*kib), 0; err == nil; passed++ {
			if g.Rank() == m.Root() {
				err = m.Send(ctx, buf)
			} else {
				_, err = m.Recv(ctx, buf)
			}
			if passed == 0 {
				say("busy")
			}
		}
		return blame(err)
	}))
}

// TestCutWhileIdle loses a member without a word from its kernel, as when its machine loses power.
func TestCutWhileIdle(t *testing.T) {
	if asMember(t, blaming(joined(func(ctx context.Context, g *group.Group) error {
		if err := g.Barrier(ctx); err != nil {
			return err
		}
		say("busy")
		<-g.Done()
		return blame(g.Err())
	}))) {
		return
	}
	nodes := withOneApart(t, 3, victim)
	if testing.Short() || !testbed.CanCut(nodes[0], nodes[victim]) {
		t.Skip("it takes seconds, and a link between two devices")
	}
	wantBlame(t, startMembers(t, addresses(nodes), len(nodes)), func() { testbed.Cut(t, nodes[0], nodes[victim]) })
}
