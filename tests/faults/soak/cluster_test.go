//go:build cluster

package soak

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// newSite uses the first rail of this guest and of the next.
func newSite(t *testing.T) *site {
	c := testbed.JoinCluster(t)
	own, next := host{testbed.One(t), c.Addr(c.Rank)}, (c.Rank+1)%c.Size
	return &site{clients: own, servers: own, peer: host{&testbed.Node{Addr: c.RailAddr(next, 0)}, c.Addr(next)}, cluster: c}
}
