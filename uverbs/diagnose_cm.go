package uverbs

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/internal/cmprobe"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

func (d diagnosis) describeSource(s routing.Source) string {
	return fmt.Sprintf("%v on %s", s.Addr, d.netdevName(s.Ifindex))
}

// examineConnections tries the connection manager, and reports false if a dial of the peer needs it and would fail.
func (p *portDiagnosis) examineConnections(ctx context.Context, probe *probe) bool {
	if !p.hasCM {
		return true
	}
	// Hosts that meet over TCP need no connection manager, so for them its faults are only warnings.
	complain, needed := p.fail, p.way.kind != wayTCP
	if !needed {
		complain = p.warn
	}
	if err := kernel.ManagementFailure(p.system, p.dev.kernel.Device, p.port); err != nil {
		detail, remedy := splitRemedy(err)
		complain(checkCM, detail, remedy)
		return !needed
	}
	if p.way.kind == wayRDMA {
		if !p.examinePeer(ctx, probe) {
			return false
		}
		p.connectToSelf(ctx, probe, p.way.from.Source, p.warn) // the peer's answer has shown that dials get out
		return true
	}
	sources := p.ownSources()
	if len(sources) == 0 {
		p.pass(checkCM, "the port has no IP address here, so programs meet over TCP on another network before they use it")
		return true
	}
	works := false
	for _, source := range sources {
		works = p.connectToSelf(ctx, probe, source, complain) || works
	}
	return works || !needed
}

// ownSources returns one address of each interface that is up and leads to the port.
// Nearly every interface has a link-local address, so those count only if there is no other.
func (p *portDiagnosis) ownSources() (sources []routing.Source) {
	for _, a := range p.host.Addresses() {
		nic, err := p.system.Interface(a.Ifindex)
		switch {
		case a.Port.Device.Name != p.device || a.Port.Number != p.port || err != nil || !nic.Up:
		case a.Addr.IsLinkLocalUnicast() && len(sources) > 0:
		case !slices.ContainsFunc(sources, func(s routing.Source) bool { return s.Ifindex == a.Ifindex }):
			sources = append(sources, a.Source)
		}
	}
	return sources
}

// limitedPartition returns a detail and a remedy if source is of an IPoIB interface in a partition of which the port is no full member.
func (p *portDiagnosis) limitedPartition(source routing.Source) (detail, remedy string, limited bool) {
	if p.attr.Ethernet {
		return "", "", false
	}
	key, err := cmprobe.Partition(p.system, source)
	if err != nil || p.fullMember(p.partitions.Index(key)) {
		return "", "", false
	}
	detail = fmt.Sprintf("%s is in the partition %#04x, of which the port is no full member, so only full members can be dialled from it or dial it",
		p.describeSource(source), key&^routing.FullMember)
	if !p.fullMember(p.partitions.Default()) {
		return detail, remedyFullMember, true
	}
	return detail, fmt.Sprintf("use host names of another network, over which programs meet by TCP; or on every host put the address on a child interface, "+
		"made with `ip link add link %s name NAME type ipoib pkey %#04x`", p.netdevName(source.Ifindex), p.partitions[p.partitions.Default()]), true
}

// connectToSelf reports false only for a fault that other hosts would meet too.
func (p *portDiagnosis) connectToSelf(ctx context.Context, probe *probe, source routing.Source, complain func(check, detail, remedy string)) bool {
	if detail, remedy, limited := p.limitedPartition(source); limited {
		p.warn(checkPartition, detail, remedy)
		return true
	}
	if p.untriedInVRF(source) {
		return true
	}
	if detail, remedy, blocked := p.softwareObstacle(source); blocked {
		complain(checkCM, detail, remedy)
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	err := cmprobe.ConnectToSelf(ctx, p.system, source, probe.first.Number(), probe.second.Number())
	if err == nil {
		p.pass(checkCM, "listened on "+p.describeSource(source)+", and connected to it")
		return true
	}
	remedy := "check that the address is among the GIDs in `pureverbs devices -v`, and " + remedyKernelLog
	if p.dev.caps.Software {
		remedy = remedySoftware
	} else if !p.attr.Ethernet {
		remedy = "check that the subnet manager is running, and " + remedyKernelLog
	}
	complain(checkCM, fmt.Sprintf("no connection to this host's own %s: %v", p.describeSource(source), err), remedy)
	return false
}

// examinePeer shows that RDMA packets get to the peer's device and back.
func (p *portDiagnosis) examinePeer(ctx context.Context, probe *probe) bool {
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	err := cmprobe.Knock(ctx, p.system, p.way.from.Source, p.way.peer, probe.first.Number())
	if err == nil {
		p.pass(checkPeer, fmt.Sprintf("the RDMA device at %v answered a request to connect", p.way.peer))
		return true
	}
	detail := fmt.Sprintf("%v cannot be dialled from %s: %v", p.way.peer, p.describeSource(p.way.from.Source), err)
	const (
		onThePeer = "run `pureverbs doctor` on the peer, which needs an active RDMA device with that address, and the module rdma_ucm"
		firewall  = "; if it passes, check its route back, and let UDP port 4791 through both ways"
	)
	switch why, remedy, limited := p.limitedPartition(p.way.from.Source); {
	case limited:
		p.fail(checkPartition, detail+"; "+why, "if the peer is up, "+remedy)
	case errors.Is(err, cmprobe.ErrAddress):
		p.failNeighbor(err)
	case errors.Is(err, cmprobe.ErrSilence) && p.way.from.Reach(p.system, p.way.peer) == kernel.DefaultRoute:
		p.way.givenUp = true
		p.warn(checkPeer, detail+". Only the default route leads there, so it may not be an RDMA address; programs then meet there over TCP",
			"if it is one, "+onThePeer+firewall)
	case p.attr.Ethernet:
		p.fail(checkPeer, detail, onThePeer+firewall+"; if the peer has its RDMA device on another address, give that one")
	default:
		p.fail(checkPeer, detail, onThePeer+"; if it passes, check that the subnet manager is running, and has both ports in one partition")
	}
	return false
}
