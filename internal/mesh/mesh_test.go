package mesh_test

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func onHost(t *testing.T, count int) []*testbed.Node {
	t.Helper()
	if testbed.Guest() {
		t.Skip("it runs in process, on the host")
	}
	return testbed.InProcess(t, count)
}

func threeTeams(t *testing.T, lanes int) (groups []*group.Group, all []*mesh.Team) {
	t.Helper()
	groups = testgroup.Join(t, onHost(t, 3), group.Config{Lanes: lanes})
	for _, g := range groups {
		team, err := mesh.Of(g).Team("test", nil)
		expect.OK(t, err)
		all = append(all, team)
	}
	return groups, all
}

func TestGatherBeyondTheWindow(t *testing.T) {
	groups, all := threeTeams(t, 1)
	ctx := testbed.Context(t)
	testgroup.Each(t, groups, func(g *group.Group) error {
		for _, size := range []int{0, mesh.MaxNotice, mesh.MaxNotice + 1, mesh.MaxMail} {
			got, err := all[g.Rank()].Gather(ctx, testbed.Pattern(size, uint64(g.Rank())))
			for rank := range groups {
				if err != nil || !bytes.Equal(got[rank], testbed.Pattern(size, uint64(rank))) {
					return errors.Join(fmt.Errorf("%d bytes of member %d are wrong", size, rank), err)
				}
			}
		}
		return g.Close()
	})
	if _, err := all[0].Gather(ctx, make([]byte, mesh.MaxMail+1)); !errors.Is(err, uverbs.ErrInvalid) {
		t.Errorf("too much gives %v", err)
	}
}

func TestMailWithdrawnDuringAGather(t *testing.T) {
	groups, all := threeTeams(t, 1)
	ctx := testbed.Context(t)
	all[0].Send(1, []byte("first"))
	all[0].Sound(1)
	var got [][]byte
	gathered := inBackground(func() (err error) {
		got, err = all[1].Gather(ctx, nil)
		return err
	})
	testbed.Await(t, "the gather", func() bool { return mesh.Of(groups[2]).Remnants() > 0 })
	all[0].Withdraw(1)
	all[0].Sound(1)
	all[2].Send(1, nil)
	all[2].Sound(1)
	all[0].Send(1, []byte("second"))
	if err := <-gathered; err != nil || string(got[0]) != "second" {
		t.Errorf("got %q and %v", got, err)
	}
}

func TestEveryLaneLeadsToItsMember(t *testing.T) {
	const count, lanes = 3, 2
	groups, all := threeTeams(t, lanes)
	ctx := testbed.Context(t)
	testgroup.Each(t, groups, func(g *group.Group) error {
		region, err := g.PD().Alloc(count*lanes, uverbs.LocalWrite|uverbs.RemoteWrite)
		if err != nil {
			return err
		}
		remotes, err := g.Exchange(ctx, nil, region)
		distinct := map[*session.Conn]bool{}
		for i := 0; i < count*lanes && err == nil; i++ {
			rank, at := i/lanes, g.Rank()*lanes+i%lanes
			lane := all[g.Rank()].Lane(rank, i%lanes)
			distinct[lane], err = true, lane.Do(ctx, work.Send{Op: work.OpWrite, Inline: []byte{byte(1 + at)}, Remote: remotes[rank].Slice(at, at+1)})
		}
		if err = errors.Join(err, g.Barrier(ctx)); err == nil && (len(distinct) != count*lanes || string(region.Bytes()) != "\x01\x02\x03\x04\x05\x06") {
			return fmt.Errorf("%d lanes wrote %v", len(distinct), region.Bytes())
		}
		return err
	})
}

// TestMemberThatBreaksTheProtocol also checks that the report reaches one who saw nothing, and the culprit.
func TestMemberThatBreaksTheProtocol(t *testing.T) {
	header := func(kind byte) []byte { return []byte{1, kind, 0, 0, 0, 0, 0, 0, 0, 1} }
	for name, bad := range map[string]struct {
		frame []byte
		times int
	}{
		"short":            {[]byte{1}, 1},
		"unknown kind":     {header(99), 1},
		"endless message":  {append(header(1), make([]byte, mesh.MaxNotice)...), 60},
		"mail for no call": {header(2), 4100},
	} {
		t.Run(name, func(t *testing.T) {
			groups, all := threeTeams(t, 1)
			ctx := testbed.Context(t)
			for range bad.times {
				_ = all[1].Lane(0, 0).Do(ctx, work.Send{Inline: bad.frame}) // which fails once it is cut off
			}
			for _, g := range groups {
				testbed.Await(t, "the report", func() bool { return g.Err() != nil })
				if failed, is := errors.AsType[*group.MemberError](g.Err()); !is || failed.Rank != 1 || errors.Is(failed, session.ErrProtocol) != (g.Rank() == 0) {
					t.Errorf("member %d has the error %v", g.Rank(), g.Err())
				}
			}
		})
	}
}

func TestMemberThatEndsALaneIsAtFault(t *testing.T) {
	groups, all := threeTeams(t, 2)
	all[1].Lane(0, 1).Fail(session.ErrInterrupted)
	for _, g := range groups {
		testbed.Await(t, "the report", func() bool { return g.Err() != nil })
		if failed, is := errors.AsType[*group.MemberError](g.Err()); !is || failed.Rank != 1 {
			t.Errorf("member %d has the error %v", g.Rank(), g.Err())
		}
	}
}
