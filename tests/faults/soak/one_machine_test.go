//go:build !cluster

package soak

import (
	"net/netip"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// newSite uses two devices of this machine. The loopback interface stands for a management network.
func newSite(t *testing.T) *site {
	a, b := testbed.Pair(t)
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	return &site{clients: host{a, loopback}, servers: host{b, loopback}, peer: host{b, loopback}}
}
