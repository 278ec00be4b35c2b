package group_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// newNodes skips the larger tests in guests, where groups take long to form. tests/e2e/groups has some there.
func newNodes(t *testing.T, count int) []*testbed.Node {
	t.Helper()
	if testbed.Guest() && (count > 2 || testing.Short() && count > 1) {
		t.Skip("it takes too long in a guest")
	}
	return testbed.Nodes(t, count)
}

func join(t *testing.T, count int) []*group.Group {
	t.Helper()
	return testgroup.Join(t, newNodes(t, count), group.Config{})
}

// kill takes a member's device away, so that it tells nobody.
func kill(g *group.Group) error { return g.PD().Device().Close() }

// soon returns a context for a call that cannot succeed.
func soon(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

// onceWaiting returns a context that is cancelled when a call first sleeps on it, and so not before the call has begun.
func onceWaiting(t *testing.T) context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	return impatient{ctx, cancel}
}

type impatient struct {
	context.Context
	cancel context.CancelFunc
}

func (c impatient) Done() <-chan struct{} {
	c.cancel()
	return c.Context.Done()
}

func inBackground(run func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- run() }()
	return result
}

func receive[T any](t *testing.T, from <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-from:
	case <-testbed.Context(t).Done():
		t.Fatal("nothing came")
	}
	return v
}

func alloc(t *testing.T, g *group.Group, size int) *uverbs.MR {
	t.Helper()
	region, err := g.PD().Alloc(size, uverbs.LocalWrite|uverbs.RemoteWrite)
	expect.OK(t, err)
	return region
}

// wantMember checks that err names a member, and has a cause unless that is nil.
func wantMember(t *testing.T, err error, rank int, cause error) {
	t.Helper()
	if named, is := errors.AsType[*group.MemberError](err); !is || named.Rank != rank || cause != nil && !errors.Is(err, cause) {
		t.Errorf("got %v, want an error of member %d with %v", err, rank, cause)
	}
}
