//go:build kernel && linux

package cm_test

import (
	"bufio"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"runtime/pprof"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
	"github.com/pureverbs/pureverbs/link"
	"github.com/pureverbs/pureverbs/uverbs"
)

const (
	nobody = 65534
	cmNode = "/dev/infiniband/rdma_cm"
)

func TestWithoutADevice(t *testing.T) {
	a, b := testbed.Pair(t)
	if a.Name != b.Name {
		// As in a container that was given only the other device.
		testlink.HideNode(t, a.Device.Info().Node)
	}
	listener := listenOn(t, ":0", cm.Config{})
	conn, err := cm.Resolve(testbed.Context(t), at(b.Addr, listener.Addr().Port()), cm.Config{})
	expect.OK(t, err)
	defer conn.Close()
	device, err := uverbs.Open(conn.DeviceName())
	expect.OK(t, err)
	defer device.Close()
	client := newEnd(t, device, conn)
	server := join(t, client, b.Device, listener)
	converse(t, client, server)

	rename := func(from, to string) {
		device, err := netlink.RdmaLinkByName(from)
		expect.OK(t, err)
		expect.OK(t, netlink.RdmaLinkSetName(device, to))
	}
	rename(b.Name, "renamed")
	defer rename("renamed", b.Name)
	if got := server.DeviceName(); got != "renamed" {
		t.Errorf("the device is still called %s", got)
	}
}

func TestConfinedToADevice(t *testing.T) {
	a, b := testbed.Pair(t)
	if a.Name == b.Name {
		t.Skip("it takes two devices")
	}
	_, err := cm.Listen(at(a.Addr, 0), cm.Config{Device: b.Device})
	expect.Error(t, err, uverbs.ErrInvalid, "another device than "+b.Name)
	_, err = cm.Resolve(t.Context(), at(a.Addr, 7471), cm.Config{Device: b.Device, LocalAddr: netip.AddrPortFrom(a.Addr, 0)})
	expect.Error(t, err, uverbs.ErrInvalid, "another device than "+b.Name)

	client := resolve(t, b.Device, at(a.Addr, listenOn(t, ":0", cm.Config{Device: b.Device}).Addr().Port()))
	expect.Error(t, client.Connect(testbed.Context(t), client.qp, cm.Params{}), uverbs.ErrRejected)
}

func TestMissingNode(t *testing.T) {
	testlink.HideNode(t, cmNode)
	_, err := cm.Listen(":0", cm.Config{})
	expect.Error(t, err, fs.ErrNotExist, "docker run --device "+cmNode, "mknod -m 666 "+cmNode+" c 10 ")
}

func TestMissingModule(t *testing.T) {
	const setting = "/proc/sys/kernel/modprobe"
	loader, err := os.ReadFile(setting)
	expect.OK(t, err)
	expect.OK(t, os.WriteFile(setting, []byte("/nonexistent"), 0))
	expect.OK(t, unix.DeleteModule("rdma_ucm", 0))
	_, err = cm.Listen(":0", cm.Config{})
	expect.OK(t, os.WriteFile(setting, loader, 0))
	listenOn(t, ":0", cm.Config{}) // has the kernel load it
	expect.Error(t, err, uverbs.ErrNoDevice, "modprobe rdma_ucm")
}

func TestPrivilegeDropAfterFirstUse(t *testing.T) {
	testbed.InChild(t, func() {
		a, b := testbed.Pair(t)
		ctx, listener := testbed.Context(t), listenOn(t, at(b.Addr, 700), cm.Config{Device: b.Device})
		oldClient, oldServer := connect(t, a, b)
		client := resolve(t, a.Device, listener.Addr().String())
		connected := client.start(ctx, cm.Params{})
		server := next(t, b.Device, listener)

		expect.OK(t, syscall.Setgid(nobody))
		expect.OK(t, server.Accept(ctx, server.qp, cm.Params{}))
		expect.OK(t, <-connected)
		expect.OK(t, syscall.Setuid(nobody))
		converse(t, client, server)
		expect.OK(t, oldClient.Close())
		expect.Error(t, ended(t, oldServer.Conn), cm.ErrDisconnected)
		join(t, resolve(t, a.Device, listener.Addr().String()), b.Device, listener)

		_, err := cm.Listen(":701", cm.Config{})
		expect.Error(t, err, syscall.EACCES, "CAP_NET_BIND_SERVICE")
	})
}

// The first to meet the new credentials is the event reader, with a request unread.
func TestPrivilegeDropWhileListening(t *testing.T) {
	a, b := testbed.Pair(t)
	const ready = "listening as nobody\n"
	if testbed.Role() != "" {
		listener := listenOn(t, ":702", cm.Config{})
		expect.OK(t, syscall.Setuid(nobody))
		fmt.Print(ready)
		server := next(t, b.Device, listener)
		expect.OK(t, server.Accept(testbed.Context(t), server.qp, cm.Params{}))
		expect.Error(t, ended(t, server.Conn), cm.ErrDisconnected)
		return
	}
	child := testbed.Child(t, "server")
	pipe, err := child.StdoutPipe()
	expect.OK(t, err)
	expect.OK(t, child.Start())
	output := bufio.NewReader(pipe)
	for line := ""; line != ready; {
		line, err = output.ReadString('\n')
		expect.OK(t, err)
	}
	client := resolve(t, a.Device, at(b.Addr, 702))
	expect.OK(t, client.Connect(testbed.Context(t), client.qp, cm.Params{}))
	expect.OK(t, client.Close())
	if rest, _ := io.ReadAll(output); child.Wait() != nil {
		t.Errorf("the server failed:\n%s", rest)
	}
}

func TestPrivilegeDropWithAForbiddenNode(t *testing.T) {
	if testbed.Role() == "" {
		expect.OK(t, os.Chmod(cmNode, 0o600))
		defer func() { expect.OK(t, os.Chmod(cmNode, 0o666)) }()
	}
	testbed.InChild(t, func() {
		_, err := cm.Listen(":0", cm.Config{})
		expect.OK(t, err)
		expect.OK(t, syscall.Setuid(nobody))
		_, err = cm.Listen(":0", cm.Config{})
		expect.Error(t, err, fs.ErrPermission, "changed its credentials", "chmod 666 "+cmNode)
	})
}

// It also runs the profiler, whose signals interrupt system calls.
func TestPrivilegeDropBeforeFirstUse(t *testing.T) {
	testbed.InChild(t, func() {
		a, b := testbed.Pair(t)
		expect.OK(t, syscall.Setuid(nobody))
		expect.OK(t, pprof.StartCPUProfile(io.Discard))
		defer pprof.StopCPUProfile()
		clients, servers := connectMany(t, a, b, 16)
		closeAll(t, append(clients, servers...))
		testbed.Await(t, "the channel to close", func() bool { return held("/rdma_cm")+held("serveOnOneThread") == 0 })
	})
}

func TestKilledPeer(t *testing.T) {
	a, b := testbed.Pair(t)
	if addr := testbed.Role(); addr != "" {
		client := resolve(t, a.Device, addr)
		expect.OK(t, client.Connect(testbed.Context(t), client.qp, cm.Params{}))
		t.Fatal(ended(t, client.Conn))
	}
	listener := listen(t, b)
	child := testbed.Child(t, listener.Addr().String())
	expect.OK(t, child.Start())
	server := next(t, b.Device, listener)
	expect.OK(t, server.Accept(testbed.Context(t), server.qp, cm.Params{}))
	expect.OK(t, child.Process.Kill())
	expect.Error(t, ended(t, server.Conn), cm.ErrDisconnected)
	if err := child.Wait(); err == nil || !strings.Contains(err.Error(), "killed") {
		t.Errorf("the peer ended with %v", err)
	}
}

func TestRemovedRxeDevice(t *testing.T) {
	if testbed.One(t).Device.Info().Driver != "rxe" {
		t.Skip("it takes a device that a test can add")
	}
	nic := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "cmtest0"}, PeerName: "cmtest1"}
	expect.OK(t, netlink.LinkAdd(nic))
	t.Cleanup(func() { _ = netlink.LinkDel(nic) }) // unless the test has come that far
	addr, err := netlink.ParseAddr("10.79.0.1/24")
	expect.OK(t, err)
	expect.OK(t, netlink.AddrAdd(nic, addr))
	expect.OK(t, netlink.LinkSetUp(nic))
	_, err = cm.Listen("10.79.0.1:0", cm.Config{})
	expect.Error(t, err, uverbs.ErrNoDevice, "the interface with 10.79.0.1 has none", "pureverbs devices")

	expect.OK(t, link.Add("cmtest", nic.Name))
	var listener *cm.Listener
	testbed.Await(t, "the device's address", func() bool {
		listener, err = cm.Listen("10.79.0.1:0", cm.Config{})
		return err == nil
	})
	defer listener.Close()
	conn, err := cm.Resolve(testbed.Context(t), listener.Addr().String(), cm.Config{})
	expect.OK(t, err)
	defer conn.Close()

	expect.OK(t, netlink.LinkDel(nic))
	expect.Error(t, ended(t, conn), uverbs.ErrDeviceLost)
	_, err = listener.Next(testbed.Context(t))
	expect.Error(t, err, uverbs.ErrDeviceLost)
	testbed.Await(t, "the device to go", func() bool {
		_, err := netlink.RdmaLinkByName("cmtest")
		return err != nil
	})
}

func TestUnequalMTUs(t *testing.T) {
	a, b := testbed.Pair(t)
	if a.Name == b.Name {
		t.Skip("it takes two devices")
	}
	nic, err := netlink.LinkByName(b.Device.Info().Netdev)
	expect.OK(t, err)
	expect.OK(t, netlink.LinkSetMTU(nic, 1500))
	defer func() { expect.OK(t, netlink.LinkSetMTU(nic, nic.Attrs().MTU)) }()

	listener := listen(t, b)
	client := resolve(t, a.Device, listener.Addr().String())
	wantMTU(t, 1024, client, joinAtSecondAttempt(t, client, b.Device, listener, cm.Params{}, "4096", "1024"))
	client, server := connect(t, b, a)
	wantMTU(t, 1024, client, server)
}

func TestPeersMACAddressChanges(t *testing.T) {
	a, b := testbed.Pair(t)
	if a.Name == b.Name {
		t.Skip("it takes two devices")
	}
	client, _ := connect(t, a, b)
	nic, err := netlink.LinkByName(a.Device.Info().Netdev)
	expect.OK(t, err)
	neighbour := &netlink.Neigh{LinkIndex: nic.Attrs().Index, State: netlink.NUD_PERMANENT, IP: b.Addr.AsSlice(), HardwareAddr: []byte{2, 0, 0, 0, 0, 0x99}}
	expect.OK(t, netlink.NeighSet(neighbour))
	defer func() { // a guest's neighbours are permanent
		far, err := netlink.LinkByName(b.Device.Info().Netdev)
		expect.OK(t, err)
		neighbour.HardwareAddr = far.Attrs().HardwareAddr
		expect.OK(t, netlink.NeighSet(neighbour))
	}()
	expect.Error(t, ended(t, client.Conn), syscall.ENETRESET, "link-layer address")
}

func TestQueuePairThatThePeerStillKnows(t *testing.T) {
	a, b := testbed.Pair(t)
	listener := listen(t, b)
	old := resolve(t, a.Device, listener.Addr().String())
	join(t, old, b.Device, listener)
	expect.OK(t, old.qp.Reset())
	expect.OK(t, old.qp.Init(uverbs.InitAttr{}))
	again := resolve(t, a.Device, listener.Addr().String())
	expect.Error(t, again.Connect(testbed.Context(t), old.qp, cm.Params{}), syscall.ECONNABORTED, "still had a connection")
}
