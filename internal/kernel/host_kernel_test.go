//go:build kernel && linux

package kernel_test

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
)

func onBothHosts(t *testing.T, test func(*testing.T, kernel.System)) {
	t.Run("netlink", func(t *testing.T) { test(t, kernel.Host()) })
	t.Run("sysfs", func(t *testing.T) { test(t, kernel.SysfsHost()) })
}

func find(t *testing.T, host kernel.System, name string) kernel.Device {
	t.Helper()
	devices, err := host.Devices()
	expect.OK(t, err)
	i := slices.IndexFunc(devices, func(d kernel.Device) bool { return d.Name == name })
	if i < 0 {
		t.Fatalf("%s is not among %+v", name, devices)
	}
	return devices[i]
}

func start(t *testing.T, host kernel.System, dev kernel.Device) *kernel.Context {
	t.Helper()
	c, err := kernel.Open(host, dev)
	expect.OK(t, err)
	expect.OK(t, c.Start(kernel.DriverData{}))
	return c
}

func TestNetlinkAndSysfsAgree(t *testing.T) {
	testlink.Rxe(t, "host10")
	down := testlink.Rxe(t, "host9")
	expect.OK(t, netlink.LinkSetDown(down.NIC))
	down.AwaitState(t, "DOWN")

	devices, err := kernel.Host().Devices()
	expect.OK(t, err)
	var summary []string
	for i, dev := range devices {
		if dev.Index < 0 || dev.Err != nil || dev.GUID == 0 || len(dev.Ports) != 1 || dev.Ports[0].Ifindex == 0 || (dev.PCI != "") != (dev.Driver == "mlx5") {
			t.Errorf("netlink gives %+v", dev)
		}
		summary = append(summary, dev.Name+"/"+dev.Driver)
		devices[i].Index = -1
	}
	if want := "host9/rxe host10/rxe "; !strings.HasPrefix(strings.Join(summary, " "), want) {
		t.Errorf("the list is %v, want it to start with %s", summary, want)
	}
	if fromSysfs, err := kernel.SysfsHost().Devices(); err != nil || !reflect.DeepEqual(devices, fromSysfs) {
		t.Errorf("netlink gives\n%+v\nand sysfs\n%+v, %v", devices, fromSysfs, err)
	}
}

func TestDeviceIsFollowedUntilItGoes(t *testing.T) {
	onBothHosts(t, func(t *testing.T, host kernel.System) {
		link := testlink.Rxe(t, "host0", "10.79.0.1/24", "fd79::1/64")
		dev := find(t, host, "host0")
		link.Rename(t, "renamed")
		other := testlink.Rxe(t, "other")
		other.Rename(t, "host0")

		c := start(t, host, dev)
		want, err := c.QueryGIDs(1)
		expect.OK(t, errors.Join(err, c.Close()))
		if got, err := host.GIDs(dev, 1); err != nil || len(got) < 3 || !slices.Equal(got, want) {
			t.Errorf("sysfs has the GIDs %v, %v; the kernel's method gives %v", got, err, want)
		}
		counters, err := host.Counters(dev, 1)
		if _, ok := counters["sent_pkts"]; !ok || counters["lifespan"] != 0 {
			t.Errorf("counters: %v, %v", counters, err)
		}
		if _, err := host.Counters(dev, 2); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("counters of a missing port: %v", err)
		}

		expect.OK(t, netlink.RdmaLinkDel(link.Name))
		testlink.Rxe(t, "heir")
		if heir := find(t, host, "heir"); heir.Number != dev.Number {
			t.Fatalf("the node %s was not reused", dev.Node)
		}
		_, err = host.Open(dev)
		expect.Error(t, err, fault.ErrDeviceLost, "has been removed")
		_, err = host.GIDs(dev, 1)
		expect.Error(t, err, fault.ErrDeviceLost, "has been removed")
	})
}

func TestWriteInterface(t *testing.T) {
	testlink.Rxe(t, "host0", "10.79.0.1/24")
	host := kernel.WithoutIoctl(kernel.Host())
	c := start(t, host, find(t, host, "host0"))
	defer c.Close()
	gids, err := c.QueryGIDs(1)
	if c.HasIoctl() || err != nil || len(gids) != 2 || gids[1].GIDType != abi.GIDTypeRoCEV2 {
		t.Errorf("ioctl is %v; GIDs %v, %v", c.HasIoctl(), gids, err)
	}
}

func TestNodeIsKnownByItsNumber(t *testing.T) {
	testlink.Rxe(t, "host0")
	host := kernel.Host()
	dev := find(t, host, "host0")
	const aside, moved = "/dev/infiniband/aside/node", "/dev/infiniband/moved"
	expect.OK(t, os.Mkdir("/dev/infiniband/aside", 0o755))
	defer os.Remove("/dev/infiniband/aside")

	expect.OK(t, os.Rename(dev.Node, aside))
	expect.Error(t, find(t, host, "host0").Err, fs.ErrNotExist, "--device "+dev.Node)
	expect.OK(t, os.Symlink("/dev/null", dev.Node))
	_, err := host.Open(dev)
	expect.Error(t, err, fs.ErrNotExist, "not the device's node")

	expect.OK(t, os.Rename(aside, moved))
	if found := find(t, host, "host0"); found.Err != nil || found.Node != moved {
		t.Errorf("after moving the node: %+v", found)
	}
	expect.OK(t, start(t, host, dev).Close())
	expect.OK(t, os.Rename(moved, dev.Node))
}

func TestExclusiveNamespace(t *testing.T) {
	testlink.Rxe(t, "host0")
	host := kernel.Host()
	dev := find(t, host, "host0")
	testlink.ExclusiveNamespaces(t)
	testlink.InNewNetwork(t, func(testing.TB) {
		if devices, err := host.Devices(); len(devices) != 0 || err != nil {
			t.Errorf("another namespace lists %+v, %v", devices, err)
		}
		_, err := host.Open(dev)
		expect.Error(t, err, fs.ErrPermission, "rdma dev set host0 netns")
	})
}

func openDescriptors(t *testing.T) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	expect.OK(t, err)
	return len(entries)
}

func TestRemovalIsSeenWhileItIsBlocked(t *testing.T) {
	onBothHosts(t, func(t *testing.T, host kernel.System) {
		testlink.Rxe(t, "host0")
		testlink.Rxe(t, "host1")
		dev, before := find(t, host, "host0"), openDescriptors(t)
		removed := make(chan string, 4)
		watch := func(dev kernel.Device, label string) func() error {
			w, err := host.WatchRemoval(dev, func() { removed <- label })
			expect.OK(t, err)
			return w.Close
		}
		stopBystander := watch(find(t, host, "host1"), "bystander")
		expect.OK(t, watch(dev, "stopped")())
		stop := watch(dev, "watcher")
		if extra := openDescriptors(t) - before; extra > 1 {
			t.Errorf("two watches hold %d descriptors", extra)
		}

		c := start(t, host, dev)
		deleted := make(chan error, 1)
		go func() { deleted <- netlink.RdmaLinkDel("host0") }()
		first := <-removed
		stopLate := watch(dev, "late")
		blocks := dev.Linux.Before(7, 3)
		if second := <-removed; first != "watcher" || second != "late" || blocks && len(deleted) != 0 {
			t.Errorf("told %s and %s; %d deletions had finished", first, second, len(deleted))
		}
		expect.OK(t, c.Close())
		expect.OK(t, errors.Join(<-deleted, stop(), stop(), stopLate(), stopBystander()))
		if after := openDescriptors(t); after != before || len(removed) != 0 {
			t.Errorf("%d descriptors before and %d after; %d more calls", before, after, len(removed))
		}
	})
}

func TestRouteAndInterface(t *testing.T) {
	link := testlink.Rxe(t, "host0", "10.79.0.1/24", "10.79.1.1/24", "fd79::1/64", "fe80::79:1/64")
	index := link.NIC.Attrs().Index
	second := testlink.Rxe(t, "host1", "10.79.0.2/24").NIC.Attrs().Index
	onBothHosts(t, func(t *testing.T, host kernel.System) {
		for _, c := range []struct {
			peer    string
			confine int
			source  string
			ifindex int
		}{
			{"10.79.0.9", 0, "10.79.0.1", index},
			{"::ffff:10.79.1.9", 0, "10.79.1.1", index},
			{"10.79.0.9", second, "10.79.0.2", second},
			{"10.79.1.1", 0, "10.79.1.1", index},
			{"10.79.0.2", 0, "10.79.0.2", second},
			{"10.79.0.2", second, "10.79.0.2", second},
			{"10.79.0.2", index, "10.79.0.1", index},
			{"fd79::9", 0, "fd79::1", index},
			{"fd79::1", 0, "fd79::1", index},
			{"fd79::1", index, "fd79::1", index},
			{"fe80::79:1%host0nic", 0, "fe80::79:1", index},
			{"fe80::79:1", index, "fe80::79:1", index},
		} {
			want := kernel.Route{Source: netip.MustParseAddr(c.source), Ifindex: c.ifindex}
			if got, err := host.Route(netip.MustParseAddr(c.peer), c.confine); got != want || err != nil {
				t.Errorf("to %s through %d: %v, %v; want %v", c.peer, c.confine, got, err, want)
			}
		}
		if got, err := host.Route(netip.MustParseAddr("fe80::9%host0nic"), 0); err != nil || !got.Source.IsLinkLocalUnicast() || got.Ifindex != index {
			t.Errorf("to a link-local peer: %v, %v", got, err)
		}
		_, err := host.Route(netip.MustParseAddr("10.80.0.1"), 0)
		expect.Error(t, err, unix.ENETUNREACH, "10.80.0.1")
	})

	expect.OK(t, netlink.LinkSetMTU(link.NIC, 1400))
	for _, up := range []bool{true, false} {
		if got, err := kernel.Host().Interface(index); err != nil || got != (kernel.Interface{Name: "host0nic", MTU: 1400, Up: up}) {
			t.Errorf("interface: %+v, %v", got, err)
		}
		expect.OK(t, netlink.LinkSetDown(link.NIC))
	}
	_, err := kernel.Host().Interface(1 << 30)
	expect.Error(t, err, unix.ENODEV, "network interface")
}

func TestMemory(t *testing.T) {
	var old unix.Rlimit
	expect.OK(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
	defer func() { expect.OK(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old)) }()
	for _, limit := range []uint64{0, 64 << 10, kernel.Unlimited} {
		expect.OK(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: old.Max}))
		if got := kernel.Host().Memory(); got.LockLimit != kernel.Unlimited || got.Physical < 128<<20 || got.Physical > 1<<40 {
			t.Errorf("root, limit %d: %+v", limit, got)
		}
		done := make(chan struct{})
		go func() {
			defer close(done)
			runtime.LockOSThread() // the thread ends with the goroutine
			var none [2]unix.CapUserData
			err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
			if got := kernel.Host().Memory(); got.LockLimit != limit || err != nil {
				t.Errorf("no capabilities, limit %d: %+v, %v", limit, got, err)
			}
		}()
		<-done
	}
}

func TestAdviseHugePages(t *testing.T) {
	advised := func() int {
		maps, err := os.ReadFile("/proc/self/smaps")
		expect.OK(t, err)
		return strings.Count(string(maps), " hg ")
	}
	memory, err := unix.Mmap(-1, 0, 8<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	expect.OK(t, err)
	defer func() { expect.OK(t, unix.Munmap(memory)) }()
	before := advised()
	for _, b := range [][]byte{nil, memory[1:2], memory[1 : len(memory)-1]} {
		kernel.Host().AdviseHugePages(b)
	}
	if after := advised(); after != before+1 {
		t.Errorf("%d advised mappings before, %d after", before, after)
	}
}
