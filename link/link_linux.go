package link

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
)

func add(name, netdev string) error {
	// Asking first keeps the kernel from truncating netdev to another
	// interface's name, and resolves an alternative name to the real one.
	nic, err := findInterface(netdev)
	if err != nil {
		return err
	}
	if nic.Type() == "vlan" {
		return fault.Explain(fs.ErrInvalid, "rxe cannot sit on a VLAN: add the device on the VLAN's parent interface, and it will have the VLAN's addresses too")
	}
	return explainAdd(netlink.RdmaLinkAdd(name, "rxe", nic.Attrs().Name))
}

// explainAdd replaces the texts of the kernel's errnos, which mislead here: a name in use is "too many open files in system".
func explainAdd(err error) error {
	switch {
	case errors.Is(err, unix.ENFILE):
		return fault.Explain(errors.Join(err, fs.ErrExist), "an RDMA device has that name already: choose another, or delete that device")
	case errors.Is(err, unix.EEXIST):
		return fault.Explain(err, "the interface has an rxe device already, and can have only one: use that device (`rdma link` shows it), or delete it first")
	case errors.Is(err, unix.ENODEV):
		return fault.Explain(errors.Join(err, fs.ErrNotExist), "the interface has just gone: bring it back and try again")
	case errors.Is(err, unix.EINVAL):
		// Both names are known to be good, which leaves the link type.
		return noDriver(err)
	}
	return explainNetlink(err)
}

// explainNetlink covers the failures that any RDMA netlink request can meet.
func explainNetlink(err error) error {
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fault.Explain(err, "permission denied: run as root, or with CAP_NET_ADMIN")
	case errors.Is(err, unix.EPROTONOSUPPORT):
		return noDriver(err)
	}
	return err
}

func noDriver(err error) error {
	return fault.Explain(errors.Join(err, errors.ErrUnsupported), "the kernel has no Soft-RoCE driver loaded: run `modprobe rdma_rxe` on the host; "+
		"if that fails, install the kernel's extra modules or boot one with CONFIG_RDMA_RXE")
}

// altNameSize is ALTIFNAMSIZ, the room for the longest kind of interface name.
const altNameSize = 128

func findInterface(name string) (netlink.Link, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	if name != "" && len(name) < altNameSize && !strings.ContainsRune(name, 0) {
		nic, err := netlink.LinkByName(name)
		if _, missing := errors.AsType[netlink.LinkNotFoundError](err); !missing {
			return nic, err
		}
	}
	names := make([]string, len(all))
	for i, nic := range all {
		names[i] = nic.Name
	}
	return nil, fault.Explain(errors.Join(unix.ENODEV, fs.ErrNotExist), "no such network interface: this network namespace has %s", listNames(names))
}

func remove(name string) error {
	index, err := findDevice(name)
	if err != nil {
		return err
	}
	driver, err := driverID(index)
	if err != nil {
		return fmt.Errorf("ask for its driver: %w", err)
	}
	if err := checkDriver(driver); err != nil {
		return err
	}
	if err := checkUnused(index); err != nil {
		return err
	}
	// By index, so that the device deleted is the one checked.
	_, err = request(abi.NLDevCmdDelLink, unix.NLM_F_ACK, index)
	if errors.Is(err, unix.EINVAL) {
		return fault.Explain(errors.Join(err, fs.ErrNotExist), "something else has just deleted it")
	}
	return explainNetlink(err)
}

func findDevice(name string) (index uint32, err error) {
	devices, err := netlink.RdmaLinkList()
	// Without the RDMA core there is no such protocol, and so no device.
	if err != nil && !errors.Is(err, unix.EPROTONOSUPPORT) {
		return 0, fmt.Errorf("list RDMA devices: %w", explainNetlink(err))
	}
	var names []string
	for _, d := range devices {
		if d.Attrs.Name == name {
			return d.Attrs.Index, nil
		}
		names = append(names, d.Attrs.Name)
	}
	return 0, fault.Explain(errors.Join(unix.ENODEV, fs.ErrNotExist), "no such RDMA device: this machine has %s", listNames(names))
}

// checkDriver is needed because the kernel deletes soft iWARP devices too.
func checkDriver(id uint32) error {
	if id != abi.DriverRxe {
		return fault.Explain(fs.ErrInvalid, "it is not an rxe device: remove it through its own driver, or with `rdma link delete`")
	}
	return nil
}

func checkUnused(index uint32) error {
	open, err := openContexts(index)
	if err != nil {
		return fmt.Errorf("ask whether it is in use: %w", err)
	}
	if open == 0 {
		return nil
	}
	// The refusal stands even if the holders cannot be listed.
	who := "a process that the kernel does not name here"
	if pids, err := holders(index); err == nil && len(pids) > 0 {
		who = "PID " + strings.Join(pids, ", ")
	}
	return fault.Explain(unix.EBUSY, "it is held open by %s, and some kernels block a deletion for as long as that lasts: close it there first", who)
}

// listNames stays short on a host with thousands of interfaces.
func listNames(names []string) string {
	const most = 12
	if len(names) == 0 {
		return "none"
	}
	slices.Sort(names)
	list := strings.Trim(fmt.Sprintf("%q", names[:min(len(names), most)]), "[]")
	if len(names) > most {
		list += fmt.Sprintf(" and %d more", len(names)-most)
	}
	return list
}
