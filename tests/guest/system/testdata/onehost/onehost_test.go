//go:build kernel && cluster

package onehost

import (
	"context"
	"os"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func TestFailsOnOneHost(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == 1 {
		t.Fatal("planted")
	}
	ctx := testbed.Context(t)
	<-ctx.Done()
	t.Log("the context ended:", context.Cause(ctx))
	c.Barrier("abandoned")
}

func TestAfterAFailure(t *testing.T) {
	c := testbed.JoinCluster(t)
	c.Barrier("in step again")
	if err := testbed.Context(t).Err(); err != nil {
		t.Error(err)
	}
}

func TestExitsOnOneHost(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == 0 {
		os.Exit(3)
	}
	c.Barrier("orphaned")
}
