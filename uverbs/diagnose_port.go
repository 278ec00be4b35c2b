package uverbs

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// A portDiagnosis examines one port. Its checks report whether the next can run.
type portDiagnosis struct {
	diagnosis
	dev    *Device
	listed kernel.Port
	way    *peerWay

	// The checks fill these in.
	attr       PortAttr
	source     GID
	partitions routing.Partitions
}

func (p *portDiagnosis) run(ctx context.Context) bool {
	var portErr, gidErr error
	var gids []GID
	p.attr, portErr = p.dev.Port(p.port)
	gids, gidErr = p.dev.GIDs(p.port)
	if err := cmp.Or(portErr, gidErr); err != nil {
		p.fail(checkLink, err.Error(), remedyKernelLog)
		return false
	}
	if !p.examineLink() {
		return false
	}
	if p.attr.Ethernet {
		p.examineNamespace(gids)
	}
	if !p.examineGID() || !p.examinePartitions() || !p.examineMTU() {
		return false
	}
	probe, err := newProbe(p.dev, p.port, p.source)
	if err != nil {
		detail, remedy := splitRemedy(err)
		p.fail(checkLoopback, detail, remedy)
		return false
	}
	defer probe.close()
	if !p.examineLoopback(ctx, probe) {
		return false
	}
	if !p.dev.features.Ordered { // and so no connection manager
		p.noteUnordered()
		return true
	}
	return p.examineNeighbor(probe) && p.examineConnections(ctx, probe)
}

func (p *portDiagnosis) netdev() string { return cmp.Or(p.listed.Netdev, "NETDEV") }

func (p *portDiagnosis) examineLink() bool {
	detail := "the port is " + p.attr.State.String()
	switch {
	case p.attr.State == PortActive:
		p.pass(checkLink, detail)
	case p.attr.Ethernet:
		p.fail(checkLink, detail, fmt.Sprintf("run `ip link set %s up`; if it is up, check the cable and the other end", p.netdev()))
	case p.attr.State == PortDown:
		p.fail(checkLink, detail, "check the cable and the switch port")
	default:
		p.fail(checkLink, detail, "start a subnet manager on the fabric, such as opensm")
	}
	return p.attr.State == PortActive
}

func (p *portDiagnosis) examineNamespace(gids []GID) {
	switch own := slices.IndexFunc(gids, func(g GID) bool { return g.Netdev != "" }); {
	case p.listed.Netdev != "":
		p.pass(checkNamespace, p.listed.Netdev+" is in this network namespace")
	case own >= 0:
		p.pass(checkNamespace, gids[own].Netdev+", on top of the port's interface, is in this network namespace")
	default:
		p.warn(checkNamespace, "the port's interface is in another network namespace, so its addresses cannot be dialled from here, or listened on",
			"use the host's network (docker run --network host; hostNetwork in Kubernetes), or give the container an interface of this NIC")
	}
}

// examineGID finds the source that a queue pair would get.
func (p *portDiagnosis) examineGID() bool {
	var want GID
	routed, netdev := p.way.kind == wayRDMA && p.attr.Ethernet, p.netdev()
	if routed {
		want, netdev = GID{Addr: p.way.from.Addr, Ifindex: p.way.from.Ifindex}, p.netdevName(p.way.from.Ifindex)
	}
	addAddress := fmt.Sprintf("give the interface an address with `ip address add ADDRESS/LENGTH dev %s`", netdev)
	var err error
	p.source, _, err = p.dev.Source(p.port, want, netip.Addr{})
	detail := fmt.Sprintf("%v is at index %d", p.source, p.source.Index)
	switch {
	case err != nil && routed:
		p.fail(checkGID, fmt.Sprintf("the route to %v starts at %v, which is not among the port's GIDs", p.way.peer, want.Addr),
			addAddress+", on the peer's network; if it has that one, remove others, since the GID table may be full")
	case err != nil && p.attr.Ethernet:
		p.fail(checkGID, "the port has no GID", addAddress)
	case err != nil:
		p.fail(checkGID, err.Error(), "have the subnet manager give the port a GUID")
	case p.source.Type == GIDRoCEv1:
		p.warn(checkGID, detail+", and RoCE v1 does not cross routers", "enable RoCE v2 on the adapter, or keep peers on one Ethernet segment")
	case p.attr.Ethernet && !routed && p.source.Addr.IsLinkLocalUnicast():
		p.warn(checkGID, "the port has only a link-local address, "+p.source.String(), addAddress)
	default:
		p.pass(checkGID, detail)
	}
	return err == nil
}

// fullMember reports whether the port can talk to itself in the partition at an index, or -1, of its table.
func (p *portDiagnosis) fullMember(index int) bool {
	return p.partitions == nil || index >= 0 && p.partitions[index]&routing.FullMember != 0
}

const remedyFullMember = "have the subnet manager make the port a full member of a partition (`=full` in OpenSM's partitions.conf)"

func (p *portDiagnosis) examinePartitions() bool {
	if p.attr.Ethernet || !p.dev.features.Ordered { // EFA has no partitions either
		return true
	}
	table, err := p.dev.partitions(p.attr)
	if err != nil {
		p.warn(checkPartition, "queue pairs will use the first partition, whatever it is: "+err.Error(), "mount sysfs at /sys")
		return true
	}
	if len(table.Used()) == 0 {
		p.fail(checkPartition, "the port is in no partition", remedyFullMember)
		return false
	}
	p.partitions = table
	limited := fmt.Sprintf("the port is only a limited member of %v, so it reaches full members, but neither itself nor hosts like it", table)
	switch {
	case p.fullMember(table.Default()):
		p.pass(checkPartition, fmt.Sprintf("the port is in %v, and queue pairs use %#04x by default", table, table[table.Default()]))
	case p.way.kind == wayRDMA && p.hasCM: // the peer's answer decides
		p.warn(checkPartition, limited, remedyFullMember)
	default:
		p.fail(checkPartition, limited, remedyFullMember)
		return false
	}
	return true
}

func (p *portDiagnosis) examineMTU() bool {
	// With less, the connection manager finds no path (iboe_get_mtu). Above it, packets shrink to fit.
	const smallest = 256 + roceHeaders
	mtu := p.dev.sourceMTU(p.attr, p.source)
	detail := fmt.Sprintf("a packet carries %d bytes", mtu)
	nic, err := p.system.Interface(p.source.Ifindex)
	if err != nil || p.source.Netdev == "" {
		p.pass(checkMTU, detail)
		return true
	}
	raise := func(to int) string {
		command := fmt.Sprintf("`ip link set %s mtu %d`", nic.Name, to)
		if p.source.Ifindex != p.listed.Ifindex && p.attr.MTU+roceHeaders < to {
			return command + " after doing so for the interface beneath it"
		}
		return command
	}
	switch {
	case nic.MTU < smallest:
		p.fail(checkMTU, fmt.Sprintf("%s has MTU %d, but the smallest packets need %d", nic.Name, nic.MTU, smallest), "run "+raise(smallest))
		return false
	case mtu < p.attr.MaxMTU:
		p.warn(checkMTU, fmt.Sprintf("%s of a possible %d, because %s has MTU %d", detail, p.attr.MaxMTU, nic.Name, nic.MTU),
			fmt.Sprintf("for more speed, run %s, if peers and switches take that too", raise(p.attr.MaxMTU+roceHeaders)))
	default:
		p.pass(checkMTU, fmt.Sprintf("%s, and %s has MTU %d", detail, nic.Name, nic.MTU))
	}
	return true
}
