//go:build kernel && linux

package main

import (
	"context"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
	"github.com/pureverbs/pureverbs/qp"
)

// decodeOutput parses what a command printed with --json.
// wantFinding looks for one that starts with head, "SEVERITY CHECK DEVICE", and holds texts.
func (o outcome) wantFinding(t testing.TB, status int, head string, texts ...string) {
	t.Helper()
	report, found := decodeOutput[reportJSON](t, o), false
	for _, f := range report.Findings {
		lacks := func(text string) bool { return !strings.Contains(f.Detail+"; "+f.Remedy, text) }
		found = found || strings.TrimSpace(f.Severity+" "+f.Check+" "+f.Device) == head && !slices.ContainsFunc(texts, lacks)
		if (f.Remedy == "") != (f.Severity == "ok") {
			t.Errorf("only and every fault needs a remedy: %+v", f)
		}
	}
	if !found || o.status != status || report.OK != (status == 0) {
		t.Errorf("want status %d and %s with %q, got status %d and\n%s", status, head, texts, o.status, o.stdout)
	}
}

func doctor(t testing.TB, peer ...string) outcome {
	return execute(t.Context(), append([]string{"doctor", "--json"}, peer...)...)
}

func TestDoctorPassesTheGuest(t *testing.T) {
	devices := strings.Split(os.Getenv("PUREVERBS_TEST_DEVICES"), ",")
	got := execute(t.Context(), "doctor")
	got.want(t, 0, "RDMA works on "+strings.Join(devices, ", ")+".")
	if strings.Contains(got.stdout, "fix:") {
		t.Errorf("the guest has faults:\n%s", got.stdout)
	}
	for i, addr := range strings.Split(os.Getenv("PUREVERBS_TEST_ADDRS"), ",") {
		execute(t.Context(), "doctor", addr, "--json").wantFinding(t, 0, "ok neighbor "+devices[i], addr)
	}
}

func TestDoctorRoutes(t *testing.T) {
	dev := testlink.Rxe(t, "sick", "10.79.0.1/24", "fd79::1/64", "fe80::9/64")
	testlink.Dummy(t, "plain", "10.79.1.1/24")
	for _, own := range []string{"10.79.0.1", "fd79::1", "fe80::9%sicknic"} {
		got, addr := doctor(t, own), strings.TrimSuffix(own, "%sicknic")
		got.wantFinding(t, 0, "ok gid sick", addr)
		got.wantFinding(t, 0, "ok peer sick", addr)
		got.wantFinding(t, 0, "ok cm sick", addr, "connected")
	}
	doctor(t, "localhost").wantFinding(t, 0, "ok route", "stands for this host")
	doctor(t, "fe80::9").wantFinding(t, 1, "failure route", "needs a zone")
	doctor(t, "10.80.0.9").wantFinding(t, 1, "failure route", "unreachable", "ip route add")

	// An interface without an address borrows the source of another.
	bare := testlink.Rxe(t, "bare")
	expect.OK(t, netlink.RouteAdd(&netlink.Route{
		LinkIndex: bare.NIC.Attrs().Index, Dst: netlink.NewIPNet(net.IPv4(10, 79, 2, 9)), Src: net.IPv4(10, 79, 1, 1),
	}))
	doctor(t, "10.79.2.9").wantFinding(t, 1, "failure gid bare", "starts at 10.79.1.1", "dev barenic")

	// A dummy interface drops the requests.
	expect.OK(t, netlink.LinkSetARPOn(dev.NIC))
	doctor(t, "10.79.0.8").wantFinding(t, 1, "failure neighbor sick", "10.79.0.8", "10.79.0.1", "sicknic")

	// A default route does not make up for the port whose subnet the peer is on.
	testbed.Configure(t, "ip route add default dev plain; ip link set sicknic down", "ip route del default")
	dev.AwaitState(t, "DOWN")
	doctor(t, "10.79.0.8").wantFinding(t, 1, "failure route", "sick, whose port is not active")
}

func TestDoctorLinkFaults(t *testing.T) {
	dev := testlink.Rxe(t, "sick")
	got := doctor(t)
	got.wantFinding(t, 0, "warning gid sick", "only a link-local address", "dev sicknic")
	got.wantFinding(t, 0, "warning mtu sick", "1024 bytes of a possible 4096", "sicknic mtu 4192")

	// The driver leaves 80 bytes for headers, and so calls this an MTU of 4096. Connections leave 96.
	expect.OK(t, netlink.LinkSetMTU(dev.NIC, 4180))
	doctor(t).wantFinding(t, 0, "warning mtu sick", "2048 bytes of a possible 4096", "sicknic mtu 4192")

	expect.OK(t, netlink.LinkSetMTU(dev.NIC, 300))
	doctor(t).wantFinding(t, 0, "failure mtu sick", "MTU 300", "sicknic mtu 352")

	expect.OK(t, netlink.LinkSetDown(dev.NIC))
	dev.AwaitState(t, "DOWN")
	got = doctor(t)
	got.wantFinding(t, 0, "failure link sick", "down", "ip link set sicknic up")
	if usable := decodeOutput[reportJSON](t, got).Usable; slices.Contains(usable, "sick") {
		t.Errorf("usable: %v", usable)
	}
}

// connectsToItself reports whether a program can listen on addr, dial that, and send.
func connectsToItself(ctx context.Context, addr string) error {
	listener, err := qp.Listen(net.JoinHostPort(addr, "0"), qp.Config{})
	if err != nil {
		return err
	}
	defer listener.Close()
	conn, err := qp.Dial(ctx, listener.Addr().String(), qp.Config{})
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.Send(ctx, []byte("hello"))
}

// Whether a flap breaks the management queue pair depends on the kernel, so a dial is the judge.
func TestDoctorAfterALinkFlap(t *testing.T) {
	dev := testlink.Rxe(t, "sick", "10.79.0.1/24")
	expect.OK(t, netlink.LinkSetDown(dev.NIC))
	dev.AwaitState(t, "DOWN")
	expect.OK(t, netlink.LinkSetUp(dev.NIC))
	dev.AwaitState(t, "ACTIVE")
	dev.AwaitGID(t, "10.79.0.1/24")
	got := doctor(t, "10.79.0.1")
	if got.status == 0 {
		expect.OK(t, connectsToItself(testbed.Context(t), "10.79.0.1"))
		return
	}
	got.wantFinding(t, 1, "failure cm sick", "management queue pair", "link del sick", "link add sick")
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	if connectsToItself(ctx, "10.79.0.1") == nil {
		t.Error("doctor fails, but a dial works")
	}
}

func TestDoctorNamesTheCgroup(t *testing.T) {
	limit := testlink.InCgroup(t)
	testlink.Rxe(t, "sick", "10.79.0.1/24")
	limit("sick hca_handle=0")
	doctor(t, "10.79.0.1").wantFinding(t, 1, "failure cgroup sick", testlink.CgroupDir, "hca_handle=0", "hca_handle=max")
	limit("sick hca_handle=max hca_object=3")
	doctor(t, "10.79.0.1").wantFinding(t, 1, "failure loopback sick", testlink.CgroupDir, "hca_object=3", "hca_object=max")
	limit("sick hca_object=50")
	doctor(t, "10.79.0.1").wantFinding(t, 0, "warning cgroup sick", "hca_object=50")
	expect.OK(t, connectsToItself(testbed.Context(t), "10.79.0.1"))
}

func TestDoctorOnAMacvlanOfTheHostsNIC(t *testing.T) {
	testlink.Modprobe(t, "macvlan")
	dev := testlink.Rxe(t, "shared", "10.79.0.1/24")
	host, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	expect.OK(t, err)
	defer host.Close()
	testlink.InNewNetwork(t, func(t testing.TB) {
		expect.OK(t, host.LinkAdd(&netlink.Macvlan{LinkAttrs: netlink.LinkAttrs{
			Name: "pod0", ParentIndex: dev.NIC.Attrs().Index, Namespace: netlink.NsPid(unix.Gettid()),
		}}))
		pod, err := netlink.LinkByName("pod0")
		expect.OK(t, err)
		defer func() { expect.OK(t, netlink.LinkDel(pod)) }()
		testlink.Configure(t, pod, "10.79.1.1/24")
		dev.AwaitGID(t, "10.79.1.1/24")
		got := doctor(t)
		got.wantFinding(t, 0, "ok namespace shared", "pod0")
		got.wantFinding(t, 0, "ok gid shared", "10.79.1.1")
		got.wantFinding(t, 0, "failure loopback shared", "10.79.1.1 on pod0", "--network host")
	})
}

func TestDoctorInAnotherNamespace(t *testing.T) {
	testlink.Rxe(t, "outer", "10.79.0.1/24")
	testlink.InNewNetwork(t, func(t testing.TB) {
		testlink.Rxe(t, "inner", "10.79.1.1/24")
		got := doctor(t)
		got.wantFinding(t, 0, "warning namespace outer", "another network namespace", "--network host")
		got.wantFinding(t, 0, "ok loopback outer")
		if testlink.Linux(t).Before(7, 3) {
			got.wantFinding(t, 0, "failure loopback inner", "initial network namespace")
		} else {
			got.wantFinding(t, 0, "ok loopback inner")
		}
	})
}
