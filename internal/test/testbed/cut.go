package testbed

import (
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

// CanCut reports whether Cut works between two nodes. It takes two devices, in process or in a guest.
func CanCut(a, b *Node) bool { return a.Name != b.Name && (a.fabric != nil || Guest()) }

// Cut drops all traffic between a and b, until heal is called or the test ends.
// It skips the test unless CanCut. In a guest it parts the two devices, and so
// all nodes on them: do not use it in a parallel test.
func Cut(t testing.TB, a, b *Node) (heal func()) {
	t.Helper()
	if !CanCut(a, b) {
		t.Skip("there is no link between the devices that a test may cut")
	}
	set := func(cut bool) error {
		switch {
		case a.fabric == nil:
			return dropPackets(cut, a.netdev, b.netdev)
		case cut:
			return a.fabric.Partition(a.Addr, b.Addr)
		}
		return a.fabric.Heal(a.Addr, b.Addr)
	}
	expect.OK(t, set(true))
	heal = sync.OnceFunc(func() {
		if err := set(false); err != nil {
			t.Errorf("heal the link: %v", err)
		}
	})
	t.Cleanup(heal)
	return heal
}
