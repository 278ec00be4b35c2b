package testbed

import (
	"net/netip"
	"testing"

	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Offering is Nodes for a test of one transport. In process, the devices are of a kind that has it.
// The test is skipped on real devices without it; each model's own tests check what its guests promise.
func Offering(t testing.TB, transport uverbs.Transport, count int) []*Node {
	t.Helper()
	switch {
	case Real():
	case transport == uverbs.SRD:
		return InProcessEFAs(t, count, sim.EFA{})
	case transport == uverbs.DCI || transport == uverbs.DCT:
		return inProcess(t, count, (*sim.Fabric).NewDCDevice)
	}
	nodes := Nodes(t, count)
	if !nodes[0].Device.Supports(transport) {
		t.Skipf("%s has no %v", nodes[0].Name, transport)
	}
	return nodes
}

// InProcessEFAs is InProcess for EFAs.
func InProcessEFAs(t testing.TB, count int, config sim.EFA) []*Node {
	t.Helper()
	return inProcess(t, count, func(f *sim.Fabric, addr netip.Addr) (*sim.Device, error) { return f.NewEFA(addr, config) })
}

func inProcess(t testing.TB, count int, add func(*sim.Fabric, netip.Addr) (*sim.Device, error)) []*Node {
	t.Helper()
	nodes := InProcess(t, 0) // which gives the test its fabric
	entry, _ := fabrics.Load(t)
	f := entry.(*testFabric)
	f.mu.Lock()
	defer f.mu.Unlock()
	for range count {
		f.last = f.last.Next()
		machine, err := add(&f.Fabric, f.last)
		expect.OK(t, err)
		node := Open(t, machine, "")
		node.Addr, node.fabric = f.last, &f.Fabric
		nodes = append(nodes, node)
	}
	return nodes
}
