package uverbs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// Diagnose checks whether RDMA will work in this process, and gives a remedy for each problem. It looks at modules,
// device nodes, permissions, locked memory, cgroups, the network namespace, links, GIDs, partitions and MTUs. On
// each port it moves data over a queue pair that is connected to itself, and connects to the port's own IP
// addresses through the connection manager. It runs no other program.
//
// Unless peer is the zero Addr, Diagnose also checks the route that a dial of peer would take. The peer need not
// run anything. If the address is on an RDMA network, Diagnose sends it one request to connect, which the peer's
// kernel refuses. On any other address programs meet over TCP, so Diagnose tries TCP port 9 there, and then checks
// every device. Each check that gets no answer takes up to ten seconds.
func Diagnose(ctx context.Context, peer netip.Addr) Report {
	return diagnose(ctx, kernel.Host(), kernel.HostSetup(), peer)
}

// DiagnoseHost is like [Diagnose], but takes the peer as a host name or as the text of an IP address. If the name
// has addresses on RDMA networks, those decide the result.
func DiagnoseHost(ctx context.Context, host string) Report {
	target, err := routing.LookUp(ctx, net.JoinHostPort(host, "0"))
	report := diagnose(ctx, kernel.Host(), kernel.HostSetup(), target.Addrs...)
	if err != nil {
		report.Usable = nil
		reporter{report: &report}.fail(checkName, err.Error(), "check the spelling, add the name to /etc/hosts or the DNS, or give an IP address")
	}
	return report
}

const (
	remedyKernelLog = "see the kernel's log (dmesg) for the driver's reason"
	remedyMemlock   = "raise the limit with `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity or Docker's --ulimit memlock=-1, or grant CAP_IPC_LOCK"
	remedyAddRxe    = "for a software device, run `modprobe rdma_rxe` and `pureverbs link add rxe0 NETDEV` as root"
)

// A diagnosis is one run of Diagnose.
type diagnosis struct {
	reporter
	system  kernel.System
	devices []kernel.Device
	usable  []kernel.Device // those among which programs choose: they have a provider, a node and an active port
	host    *routing.Host   // of the usable devices
	hasCM   bool
	// links lists the interfaces at the first call, since a host can have thousands.
	links func() ([]kernel.Link, error)
}

func diagnose(ctx context.Context, system kernel.System, setup kernel.Setup, peers ...netip.Addr) Report {
	var report Report
	d := diagnosis{reporter: reporter{report: &report}, system: system, hasCM: setup.CM == nil, links: sync.OnceValues(system.Links)}
	if !d.survey(setup) {
		return report
	}
	d.examineMemlock()
	if d.hasCM {
		d.pass(checkCM, "the connection manager's node can be opened")
	} else {
		detail, remedy := splitRemedy(setup.CM)
		d.warn(checkCM, "verbs work, and programs can meet over TCP, but none can connect through the connection manager: "+detail, remedy)
	}
	for _, way := range d.findWays(ctx, peers) {
		d.examineDevices(ctx, &way)
		if way.givenUp && d.examineTCPPeer(ctx, way.peer, d.netdevName(way.from.Ifindex)) {
			d.examineDevices(ctx, &peerWay{kind: wayTCP, peer: way.peer})
		}
	}
	return report
}

func (d diagnosis) examineDevices(ctx context.Context, way *peerWay) {
	for _, dev := range d.devices {
		if way.kind == wayRDMA && way.from.Port.Device.Name != dev.Name {
			continue
		}
		if d.examineDevice(ctx, dev, way) && way.kind != wayBlocked && !slices.Contains(d.report.Usable, dev.Name) {
			d.report.Usable = append(d.report.Usable, dev.Name)
		}
	}
}

// survey reports whether there is anything to examine.
func (d *diagnosis) survey(setup kernel.Setup) bool {
	var err error
	if d.devices, err = d.system.Devices(); err != nil {
		d.fail(checkModules, err.Error(), "let the process use RDMA netlink, or read /sys/class/infiniband")
		return false
	}
	if len(d.devices) == 0 {
		d.explainNoDevice(setup)
		return false
	}
	d.pass(checkModules, "the kernel lists "+summarize(d.devices))
	d.usable = slices.DeleteFunc(slices.Clone(d.devices), func(dev kernel.Device) bool {
		info := describe(dev)
		return info.Err != nil || !info.Active
	})
	if d.host, err = routing.Survey(d.system, d.usable); err != nil {
		d.fail(checkNamespace, err.Error(), "let the process use routing netlink")
	}
	return err == nil
}

func splitRemedy(err error) (detail, remedy string) {
	if setup, ok := errors.AsType[*kernel.SetupError](err); ok {
		return setup.Cause.Error(), setup.Remedy
	}
	switch {
	case errors.Is(err, ErrMemlock):
		return err.Error(), remedyMemlock
	case errors.Is(err, ErrUnsupported):
		return err.Error(), "upgrade what that names, or use another device"
	}
	return err.Error(), remedyKernelLog
}

func (d diagnosis) explainNoDevice(setup kernel.Setup) {
	switch {
	case setup.OtherArchitecture:
		d.fail(checkDriver, "RDMA devices are not supported on "+runtime.GOARCH, "build for amd64 or arm64")
	case setup.Exclusive:
		d.fail(checkNamespace, "this network namespace has no RDMA device, and the host confines each device to one namespace",
			"on the host, move one here with `rdma dev set DEVICE netns NAME`, or use the host's network")
	case len(setup.Unclaimed) > 0:
		d.fail(checkModules, "no RDMA driver has taken the Mellanox adapter at "+strings.Join(setup.Unclaimed, ", "), "run `modprobe mlx5_ib` on the host")
	case len(setup.UnclaimedEFAs) > 0:
		d.fail(checkModules, "no driver has taken the Elastic Fabric Adapter at "+strings.Join(setup.UnclaimedEFAs, ", "),
			"run `modprobe efa` on the host; if its kernel lacks that module, as Debian's do, get it from AWS's EFA installer")
	case setup.Core:
		d.fail(checkModules, "the kernel's RDMA core is loaded, but lists no device", "load your adapter's driver, such as mlx5_ib; "+remedyAddRxe)
	case setup.Sysfs:
		d.fail(checkModules, "the kernel's RDMA core (ib_core) is not loaded", "on the host, load your adapter's driver, such as mlx5_ib; "+remedyAddRxe)
	case runtime.GOOS == "linux":
		d.fail(checkModules, "netlink lists no RDMA device, and sysfs is not there to look in", "mount sysfs at /sys, and check again")
	default:
		d.fail(checkModules, "RDMA devices need Linux, and this is "+runtime.GOOS, "use Linux, or the in-process devices of package rdmatest")
	}
}

// connectionMemory is what a connection of package qp locks for receiving, with the default settings.
const connectionMemory = 352 << 10

func (d diagnosis) examineMemlock() {
	const ample = 1 << 30
	limit := d.system.Memory().LockLimit
	detail := fmt.Sprintf("the process can register only %d KiB of memory", limit>>10)
	switch {
	case limit == kernel.Unlimited:
		d.pass(checkMemlock, "the process can register any amount of memory")
	case limit >= ample:
		d.pass(checkMemlock, fmt.Sprintf("the process can register %d MiB of memory", limit>>20))
	case limit < loopbackMemory:
		d.fail(checkMemlock, detail, remedyMemlock)
	case limit < connectionMemory:
		d.warn(checkMemlock, fmt.Sprintf("%s, so only small buffers work: with its defaults, package qp needs %d KiB for one connection",
			detail, connectionMemory>>10), remedyMemlock)
	default:
		d.warn(checkMemlock, detail, remedyMemlock)
	}
}

// examineCgroups runs before the device is opened, so that the counts are those of other programs.
func (d diagnosis) examineCgroups() {
	ample := map[string]int{kernel.CgroupHandles: 8, kernel.CgroupObjects: 1000}
	for _, limit := range kernel.CgroupLimits(d.device) {
		switch {
		case limit.Room() == 0:
			d.fail(checkCgroup, limit.String(), limit.Remedy())
		case limit.Room() < ample[limit.Resource]:
			d.warn(checkCgroup, limit.String(), limit.Remedy())
		default:
			d.pass(checkCgroup, limit.String())
		}
	}
}

// examineDevice reports whether any port works.
func (d diagnosis) examineDevice(ctx context.Context, dev kernel.Device, way *peerWay) (works bool) {
	d.device = dev.Name
	if err := describe(dev).Err; errors.Is(err, ErrUnsupported) {
		remedy := "use an " + providerNames("or") + " device, on amd64 or arm64; " + remedyAddRxe
		if len(d.usable) > 0 {
			remedy = "use another device: " + summarize(d.usable)
		}
		d.fail(checkDriver, err.Error(), remedy)
		return false
	}
	d.examineCgroups()
	device, err := open(d.system, dev)
	if err != nil {
		check := checkDriver
		if errors.Is(err, fs.ErrNotExist) {
			check = checkNode
		} else if errors.Is(err, fs.ErrPermission) {
			check = checkPermissions
		}
		detail, remedy := splitRemedy(err)
		d.fail(check, detail, remedy)
		return false
	}
	defer device.Close()
	d.pass(checkNode, fmt.Sprintf("%s opens, with the %s provider", dev.Node, dev.Driver))
	for _, port := range dev.Ports {
		if way.kind != wayRDMA || way.from.Port.Number == port.Number {
			d.port = port.Number
			p := portDiagnosis{diagnosis: d, dev: device, listed: port, way: way}
			works = p.run(ctx) || works
		}
	}
	return works
}
