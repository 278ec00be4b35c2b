package testlink

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/link"
)

// Modprobe loads a kernel module, unless it is loaded.
func Modprobe(t testing.TB, module string, parameters ...string) {
	t.Helper()
	expect.OK(t, modprobe(module, parameters...))
}

func modprobe(module string, parameters ...string) error {
	if _, err := os.Stat("/sys/module/" + module); err == nil {
		return nil
	}
	if out, err := exec.Command("modprobe", append([]string{module}, parameters...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("modprobe %s: %w\n%s", module, err, out)
	}
	return nil
}

// Linux returns the release of the running kernel, which must have an RDMA device.
func Linux(t testing.TB) kernel.Release {
	t.Helper()
	devices, err := kernel.Host().Devices()
	expect.OK(t, err)
	return devices[0].Linux
}

// HideNode moves a device node to where no search for it looks, until the test ends.
func HideNode(t testing.TB, path string) {
	t.Helper()
	const hideout = "/dev/hideout"
	expect.OK(t, os.Mkdir(hideout, 0o700))
	expect.OK(t, os.Rename(path, hideout+"/node"))
	t.Cleanup(func() {
		expect.OK(t, os.Rename(hideout+"/node", path))
		expect.OK(t, os.Remove(hideout))
	})
}

// Dummy adds an interface that is up and has the given prefixes, such as "10.79.0.1/24".
func Dummy(t testing.TB, name string, prefixes ...string) netlink.Link {
	t.Helper()
	Modprobe(t, "dummy", "numdummies=0")
	nic := &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: name}}
	expect.OK(t, netlink.LinkAdd(nic))
	t.Cleanup(func() { expect.OK(t, netlink.LinkDel(nic)) })
	Configure(t, nic, prefixes...)
	return nic
}

// Configure brings an interface up and gives it prefixes.
func Configure(t testing.TB, nic netlink.Link, prefixes ...string) {
	t.Helper()
	expect.OK(t, netlink.LinkSetUp(nic))
	for _, prefix := range prefixes {
		addr, err := netlink.ParseAddr(prefix)
		expect.OK(t, err)
		addr.Flags = unix.IFA_F_NODAD
		expect.OK(t, netlink.AddrAdd(nic, addr))
	}
}

// A Device is a Soft-RoCE device on a dummy interface of its own.
type Device struct {
	Name string // follows Rename
	NIC  netlink.Link
}

// Rxe adds an active Soft-RoCE device, with a GID for each prefix. Its
// interface has the device's name with "nic" appended.
func Rxe(t testing.TB, name string, prefixes ...string) *Device {
	t.Helper()
	_ = modprobe("crc32_generic") // the kernels that lack this module have an rxe that does not need it
	Modprobe(t, "rdma_rxe")
	dev := &Device{Name: name, NIC: Dummy(t, name+"nic", prefixes...)}
	expect.OK(t, link.Add(name, dev.NIC.Attrs().Name))
	t.Cleanup(func() {
		// Deleting the interface would remove the device only some time later.
		if _, err := os.Stat("/sys/class/infiniband/" + dev.Name); err == nil {
			expect.OK(t, link.Delete(dev.Name))
		}
	})
	dev.AwaitState(t, "ACTIVE")
	for _, prefix := range prefixes {
		dev.AwaitGID(t, prefix)
	}
	return dev
}

// AwaitGID waits until the address of prefix is among the port's first ten GIDs.
func (d *Device) AwaitGID(t testing.TB, prefix string) {
	t.Helper()
	testbed.Await(t, "the GID of "+prefix, func() bool { return d.hasGID(prefix) })
}

// Unconfigure takes a prefix from the interface, and waits until its GID has gone.
func (d *Device) Unconfigure(t testing.TB, prefix string) {
	t.Helper()
	addr, err := netlink.ParseAddr(prefix)
	expect.OK(t, err)
	expect.OK(t, netlink.AddrDel(d.NIC, addr))
	testbed.Await(t, "the end of the GID of "+prefix, func() bool { return !d.hasGID(prefix) })
}

func (d *Device) hasGID(prefix string) bool {
	return d.portFileHas("gids/?", netip.AddrFrom16(netip.MustParsePrefix(prefix).Addr().As16()).StringExpanded())
}

func (d *Device) portFileHas(pattern, text string) bool {
	paths, _ := filepath.Glob(filepath.Join("/sys/class/infiniband", d.Name, "ports/1", pattern)) // the patterns are well formed
	for _, path := range paths {
		if content, err := os.ReadFile(path); err == nil && strings.Contains(string(content), text) {
			return true
		}
	}
	return false
}

// AwaitState waits until the port is "ACTIVE" or "DOWN".
func (d *Device) AwaitState(t testing.TB, state string) {
	t.Helper()
	testbed.Await(t, d.Name+" to be "+state, func() bool { return d.portFileHas("state", state) })
}

// Rename renames the device.
func (d *Device) Rename(t testing.TB, name string) {
	t.Helper()
	found, err := netlink.RdmaLinkByName(d.Name)
	expect.OK(t, err)
	expect.OK(t, netlink.RdmaLinkSetName(found, name))
	d.Name = name
}

// InNewNetwork runs f in an empty network namespace. Only the calling goroutine
// is in it, and the programs that it starts. What f gives to Cleanup runs there too.
func InNewNetwork(t testing.TB, f func(testing.TB)) {
	t.Helper()
	runtime.LockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	expect.OK(t, err)
	defer home.Close()
	expect.OK(t, unix.Unshare(unix.CLONE_NEWNET))
	defer func() {
		expect.OK(t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
		runtime.UnlockOSThread()
	}()
	inner := &scope{TB: t}
	defer func() {
		for _, cleanup := range slices.Backward(inner.cleanups) {
			cleanup()
		}
	}()
	f(inner)
}

type scope struct {
	testing.TB
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

// ExclusiveNamespaces confines every device to one network namespace.
func ExclusiveNamespaces(t testing.TB) {
	t.Helper()
	set := func(mode string) {
		// The kernel refuses until it has finished destroying earlier namespaces.
		testbed.Await(t, "the namespace mode "+mode, func() bool { return netlink.RdmaSystemSetNetnsMode(mode) == nil })
	}
	set("exclusive")
	t.Cleanup(func() { set("shared") })
}
