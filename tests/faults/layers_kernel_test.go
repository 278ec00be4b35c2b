//go:build kernel && linux

package faults

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"runtime/pprof"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

const nobody = 65534

func TestForbiddenNodeSparesTheOtherDevice(t *testing.T) {
	a, b := testbed.Pair(t)
	node := a.Device.Info().Node
	if testbed.Role() == "" {
		expect.OK(t, os.Chmod(node, 0o600))
		defer func() { expect.OK(t, os.Chmod(node, 0o666)) }()
	}
	testbed.InChild(t, func() {
		dropPrivileges(t)
		inEveryLayer(t, func(t *testing.T, l layer) {
			_, err := l.connect(t, end{addr: a.Addr}, end{addr: a.Addr})
			expect.Error(t, err, fs.ErrPermission, node)
			if a.Name != b.Name {
				l.open(t, end{addr: b.Addr}, end{addr: b.Addr})
			}
		})
	})
}

func TestHiddenNodeSparesTheOtherDevice(t *testing.T) {
	a, b := testbed.Pair(t)
	node := a.Device.Info().Node
	testlink.HideNode(t, node)
	inEveryLayer(t, func(t *testing.T, l layer) {
		_, err := l.connect(t, end{addr: a.Addr}, end{addr: a.Addr})
		expect.Error(t, err, fs.ErrNotExist, node)
	})
	if a.Name != b.Name { // every layer finds its device as this one does
		qpLayer.open(t, end{addr: b.Addr}, end{addr: b.Addr})
	}
}

func dropPrivileges(t *testing.T) {
	expect.OK(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 20, Max: 64 << 20}))
	expect.OK(t, syscall.Setuid(nobody))
}

func TestMemlockOfAnUnprivilegedUser(t *testing.T) {
	testbed.InChild(t, func() {
		expect.OK(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 4096, Max: 1 << 30}))
		expect.OK(t, syscall.Setuid(nobody))
		a, b := testbed.Pair(t)
		inEveryLayer(t, func(t *testing.T, l layer) {
			_, err := l.connect(t, on(a), on(b))
			expect.Error(t, err, uverbs.ErrMemlock, "4096", "ulimit -l")
		})
		var limit unix.Rlimit
		if expect.OK(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)); limit.Cur != 4096 {
			t.Errorf("the limit was raised to %d", limit.Cur)
		}
	})
}

// The profiler's signals interrupt system calls.
func TestSetuidSignalsAndExec(t *testing.T) {
	testbed.InChild(t, func() {
		expect.OK(t, pprof.StartCPUProfile(io.Discard))
		defer pprof.StopCPUProfile()
		a, b := testbed.Pair(t)
		pipes := openAll(t, on(a), on(b))
		listed := background(func() error {
			listing, err := exec.Command("ls", "-l", "/proc/self/fd").Output()
			if err != nil || strings.Contains(string(listing), "infiniband") {
				return errors.Join(err, fmt.Errorf("the child has these descriptors:\n%s", listing))
			}
			return nil
		})
		carryAtOnce(t, pipes, 3)
		expect.OK(t, listed())
		dropPrivileges(t)
		carryAtOnce(t, append(pipes, openAll(t, on(a), on(b))...), 1)
	})
}

func TestUnequalMTUs(t *testing.T) {
	a, b := testbed.Pair(t)
	if a.Name == b.Name {
		t.Skip("it takes two devices")
	}
	nic, err := netlink.LinkByName(a.Device.Info().Netdev)
	expect.OK(t, err)
	expect.OK(t, netlink.LinkSetMTU(nic, 1500))
	t.Cleanup(func() { expect.OK(t, netlink.LinkSetMTU(nic, nic.Attrs().MTU)) })
	carryAtOnce(t, append(openAll(t, on(b), on(a)), qpLayer.open(t, on(a), on(b))), 1)
}

func TestDeviceIsRenamedReaddressedAndRemoved(t *testing.T) {
	if testbed.One(t).Device.Info().Driver != "rxe" {
		t.Skip("it takes a device that a test can add")
	}
	const prefix, other = "10.79.0.1/24", "10.79.1.1/24"
	device, self := testlink.Rxe(t, "moving", prefix), end{addr: netip.MustParsePrefix(prefix).Addr()}
	early := qpLayer.open(t, self, self) // the device is open from here on

	device.Rename(t, "moved")
	device.Unconfigure(t, prefix)
	for _, added := range []string{other, prefix} { // the first takes the index that the address had
		testlink.Configure(t, device.NIC, added)
		device.AwaitGID(t, added)
	}
	device.Unconfigure(t, other) // which leaves a hole in the table
	pipes := openAll(t, self, self)

	var results []func() error
	for _, p := range pipes {
		results = append(results, p.await(t))
	}
	removed := background(func() error { return netlink.RdmaLinkDel(device.Name) })
	for i, result := range results {
		if err := result(); err == nil || errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s: a receive on the removed device returned %v", layers[i].name, err)
		}
	}
	for _, p := range append(pipes, early) {
		p.sender.Close()
		p.reader.Close()
	}
	expect.OK(t, removed())
}

func TestReadOnlyMemoryCanBeSent(t *testing.T) {
	memory, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, unix.Munmap(memory)) })
	testbed.Fill(memory, 3)
	expect.OK(t, unix.Mprotect(memory, unix.PROT_READ))
	a, b := testbed.Pair(t)

	p := qpLayer.open(t, on(a), on(b))
	pd := p.sender.(*qp.Conn).PD()
	_, err = pd.Register(memory, uverbs.LocalWrite)
	expect.Error(t, err, syscall.EFAULT)
	_, err = pd.Register(memory, 0)
	expect.OK(t, errors.Join(err, p.carry(t, memory)))

	p = messageLayer.open(t, on(a), on(b))
	sender := p.sender.(*socket.Sender)
	p.send = func(data []byte) error { return sender.Send(1, data) }
	expect.OK(t, sender.Register(memory))
	expect.OK(t, p.carry(t, memory))
}
