package bench

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func anyPort(node *testbed.Node) string { return netip.AddrPortFrom(node.Addr, 0).String() }

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
