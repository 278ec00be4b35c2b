//go:build kernel && linux

package link

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/test/expect"
)

const sysDevices = "/sys/class/infiniband"

func modprobe(t *testing.T, args ...string) {
	t.Helper()
	if out, err := exec.Command("modprobe", args...).CombinedOutput(); err != nil {
		t.Fatalf("modprobe %s: %v\n%s", args, err, out)
	}
}

// newInterface's clean-up takes any RDMA device on the interface with it.
func newInterface(t *testing.T, nic netlink.Link) netlink.Link {
	t.Helper()
	expect.OK(t, netlink.LinkAdd(nic))
	t.Cleanup(func() { expect.OK(t, netlink.LinkDel(nic)) })
	return nic
}

func newDummy(t *testing.T, name string) netlink.Link {
	t.Helper()
	if _, err := os.Stat("/sys/module/dummy"); err != nil {
		modprobe(t, "dummy", "numdummies=0")
	}
	return newInterface(t, &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: name}})
}

// addDevice deletes the device again before its interface goes, which would
// remove it only some time later.
func addDevice(t *testing.T, name, netdev string) {
	t.Helper()
	expect.OK(t, Add(name, netdev))
	t.Cleanup(func() {
		if exists(name) {
			expect.OK(t, Delete(name))
		}
	})
}

func exists(device string) bool {
	_, err := os.Stat(filepath.Join(sysDevices, device))
	return err == nil
}

func TestAddAndDelete(t *testing.T) {
	nic := newDummy(t, "linktest0")
	const altName = "an-alternative-name-past-IFNAMSIZ"
	expect.OK(t, netlink.LinkAddAltName(nic, altName))
	for name, netdev := range map[string]string{"rxetest": "linktest0", strings.Repeat("x", 63): altName} {
		addDevice(t, name, netdev)
		parent, err := os.ReadFile(filepath.Join(sysDevices, name, "parent"))
		if err != nil || string(parent) != "linktest0\n" {
			t.Errorf("parent of %s = %q, %v", name, parent, err)
		}
		expect.OK(t, Delete(name))
		if exists(name) {
			t.Errorf("%s outlived Delete", name)
		}
		expect.Error(t, Delete(name), fs.ErrNotExist, `"rxe0" "rxe1"`)
	}
}

func TestAddRefusals(t *testing.T) {
	const longest = "fifteen-letters"
	nic := newDummy(t, longest)
	modprobe(t, "8021q")
	newInterface(t, &netlink.Vlan{LinkAttrs: netlink.LinkAttrs{Name: "linktest.5", ParentIndex: nic.Attrs().Index}, VlanId: 5})

	for _, missing := range []string{"nosuch0", "", longest + "x", longest + "\x00", strings.Repeat("x", 200)} {
		expect.Error(t, Add("rxetest", missing), fs.ErrNotExist, `"veth0"`)
	}
	expect.Error(t, Add("rxe0", longest), fs.ErrExist, "has that name already")
	expect.Error(t, Add("rxetest", "veth0"), fs.ErrExist, "has an rxe device already")
	expect.Error(t, Add("rxetest", "linktest.5"), fs.ErrInvalid, "VLAN's parent")
	expect.Error(t, Add("rxe%d", longest), fs.ErrInvalid, "cannot hold")
	if exists("rxetest") {
		t.Error("a refused Add left a device")
	}
}

// withoutCapabilities runs f on a thread that has none, and that ends with f.
func withoutCapabilities(t *testing.T, f func() error) error {
	t.Helper()
	var result error
	dropped := make(chan error)
	go func() {
		runtime.LockOSThread()
		var none [2]unix.CapUserData
		err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
		if err == nil {
			result = f()
		}
		dropped <- err
	}()
	expect.OK(t, <-dropped)
	return result
}

func TestNoPermission(t *testing.T) {
	newDummy(t, "linktest0")
	expect.Error(t, withoutCapabilities(t, func() error { return Add("rxetest", "linktest0") }), fs.ErrPermission, "CAP_NET_ADMIN")
	addDevice(t, "rxetest", "linktest0")
	expect.Error(t, withoutCapabilities(t, func() error { return Delete("rxetest") }), fs.ErrPermission, "CAP_NET_ADMIN")
}

// openContext holds the device as a verbs program does, until the file is closed.
func openContext(t *testing.T, device string) *os.File {
	t.Helper()
	names, err := filepath.Glob("/sys/class/infiniband_verbs/*/ibdev")
	expect.OK(t, err)
	for _, path := range names {
		name, err := os.ReadFile(path)
		expect.OK(t, err)
		if string(bytes.TrimSpace(name)) != device {
			continue
		}
		file, err := os.OpenFile("/dev/infiniband/"+filepath.Base(filepath.Dir(path)), os.O_RDWR, 0)
		expect.OK(t, err)
		t.Cleanup(func() { _ = file.Close() })
		hdr := abi.IoctlHdr{ObjectID: abi.ObjectDevice, MethodID: abi.MethodGetContext, DriverID: abi.DriverRxe}
		hdr.Length = uint16(unsafe.Sizeof(hdr))
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), abi.VerbsIoctl, uintptr(unsafe.Pointer(&hdr))); errno != 0 {
			t.Fatalf("get a context on %s: %v", device, errno)
		}
		return file
	}
	t.Fatalf("%s has no uverbs node", device)
	return nil
}

func TestDeleteInUse(t *testing.T) {
	newDummy(t, "linktest0")
	addDevice(t, "rxetest", "linktest0")
	openContext(t, "rxe0") // another device's users do not count
	first, second := openContext(t, "rxetest"), openContext(t, "rxetest")
	for _, file := range []*os.File{first, second} {
		expect.Error(t, Delete("rxetest"), unix.EBUSY, fmt.Sprintf("by PID %d, and", os.Getpid()))
		expect.OK(t, file.Close())
	}
	expect.OK(t, Delete("rxetest"))
}
