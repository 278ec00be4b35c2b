package testbed

import (
	"context"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
)

const (
	devicesVariable = "PUREVERBS_TEST_DEVICES"
	addrsVariable   = "PUREVERBS_TEST_ADDRS"

	// patience is how long a test waits for something that must happen.
	patience = time.Minute
)

var deviceFlag = flag.String("device", "", "test on the RDMA devices `NAME[,NAME]`, not in process")

func deviceNames() []string {
	if *deviceFlag != "" {
		return splitList(*deviceFlag)
	}
	return splitList(os.Getenv(devicesVariable))
}

func splitList(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' })
}

// Real reports whether the devices are a kernel's.
func Real() bool { return len(deviceNames()) > 0 }

// Guest reports whether the tests run as root on a machine that is theirs alone.
func Guest() bool { return *deviceFlag == "" && Real() }

// A Node is one end of a test. Its device is closed when the test ends.
type Node struct {
	Device *uverbs.Device
	// Addr is the device's IP address, by preference IPv4. Nodes that share a real device share it.
	// It is the zero Addr for a port without one, as on InfiniBand without IPoIB.
	Addr netip.Addr
	// Name is the name of the device.
	Name string
	// System is the machine. In process, it is a *sim.Device.
	System kernel.System

	fabric *sim.Fabric // nil for a real device
	netdev string
}

// IsRxe reports whether the device is Soft-RoCE or follows it, as those in process do.
func (n *Node) IsRxe() bool { return n.Device.Info().Driver == "rxe" }

// DefaultRetries returns the Retries of a connection that sets none. rxe would take 7 for no limit.
func (n *Node) DefaultRetries() uverbs.Retries {
	if n.IsRxe() {
		return 6
	}
	return 7
}

// One returns a node.
func One(t testing.TB) *Node {
	t.Helper()
	return Nodes(t, 1)[0]
}

// Pair returns two nodes that reach each other.
func Pair(t testing.TB) (a, b *Node) {
	t.Helper()
	nodes := Nodes(t, 2)
	return nodes[0], nodes[1]
}

// Nodes returns nodes that reach each other, and all others of the same test.
// Each has its own open Device. Real devices take turns, so that even one serves any number.
func Nodes(t testing.TB, count int) []*Node {
	t.Helper()
	if !Real() {
		return InProcess(t, count)
	}
	names, addrs := deviceNames(), splitList(os.Getenv(addrsVariable))
	nodes := make([]*Node, count)
	for i := range nodes {
		turn := i % len(names)
		nodes[i] = Open(t, kernel.Host(), names[turn])
		if Guest() && turn < len(addrs) {
			var err error
			nodes[i].Addr, err = netip.ParseAddr(addrs[turn])
			expect.OK(t, err)
		}
	}
	return nodes
}

// A testFabric is the fabric of one test.
type testFabric struct {
	sim.Fabric
	mu   sync.Mutex
	last netip.Addr
}

var fabrics sync.Map // of testing.TB to *testFabric

// InProcess returns in-process nodes, even where there are real devices. Their
// addresses count up from 10.0.0.1. The test fails if it leaks on them.
func InProcess(t testing.TB, count int) []*Node {
	t.Helper()
	entry, known := fabrics.LoadOrStore(t, &testFabric{last: netip.AddrFrom4([4]byte{10})})
	f := entry.(*testFabric)
	if !known {
		t.Cleanup(func() {
			fabrics.Delete(t)
			if usage := f.Usage(); usage != (sim.Usage{}) {
				t.Errorf("leaked on in-process devices: %+v", usage)
			}
		})
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	nodes := make([]*Node, count)
	for i := range nodes {
		f.last = f.last.Next()
		machine, err := f.NewDevice(f.last)
		expect.OK(t, err)
		nodes[i] = Open(t, machine, "")
		nodes[i].Addr, nodes[i].fabric = f.last, &f.Fabric
	}
	return nodes
}

// Open returns a node for the named device or interface of system, or for its first device.
func Open(t testing.TB, system kernel.System, name string) *Node {
	t.Helper()
	device, err := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Open(system, name)
	if err != nil {
		t.Fatalf("the tests were promised the device %q: %v", name, err)
	}
	n := &Node{Device: device, Name: device.Name(), System: system}
	t.Cleanup(func() {
		if err := n.Device.Close(); err != nil {
			t.Errorf("close %s: %v", n.Name, err)
		}
	})
	listed, err := system.Devices()
	expect.OK(t, err)
	for _, dev := range listed {
		if active := slices.IndexFunc(dev.Ports, func(p kernel.Port) bool { return p.Active }); dev.Name == n.Name && active >= 0 {
			n.netdev = dev.Ports[active].Netdev
		}
	}
	if _, inProcess := system.(*sim.Device); !inProcess {
		n.Addr = addressOf(n.netdev)
	}
	return n
}

// Through opens n's device again, on another view of its machine.
func (n *Node) Through(t testing.TB, system kernel.System) *Node {
	t.Helper()
	again := Open(t, system, n.Name)
	again.Addr, again.fabric = n.Addr, n.fabric
	return again
}

// addressOf returns an interface's first address, or none. The kernel lists
// IPv4 first and link-local addresses last.
func addressOf(netdev string) netip.Addr {
	nic, err := net.InterfaceByName(netdev)
	if err != nil {
		return netip.Addr{}
	}
	addrs, err := nic.Addrs()
	if err != nil || len(addrs) == 0 {
		return netip.Addr{}
	}
	prefix, _ := netip.ParsePrefix(addrs[0].String()) // the zero prefix has the zero address
	if prefix.Addr().IsLinkLocalUnicast() {
		return prefix.Addr().WithZone(netdev)
	}
	return prefix.Addr()
}

// Context returns a context that ends with the test, or once it has clearly hung.
// After JoinCluster, it also ends when the test fails on another host.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeoutCause(t.Context(), patience, fmt.Errorf("%s hung for %v", t.Name(), patience))
	t.Cleanup(cancel)
	return untilAnotherHostFails(ctx, t)
}

// Await waits for a condition that nothing signals.
func Await(t testing.TB, what string, happened func() bool) {
	t.Helper()
	if !eventually(patience, happened) {
		t.Fatalf("gave up waiting for %s", what)
	}
}

func eventually(limit time.Duration, happened func() bool) bool {
	for deadline := time.Now().Add(limit); !happened(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}
