package uverbs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/work"
)

const (
	loopbackBytes  = 8 << 10 // two packets at the largest MTU
	loopbackMemory = 4 * loopbackBytes

	// answerLimit lets the connection manager, which waits 4.3 s for an answer, ask more than once.
	answerLimit = 10 * time.Second
)

// A probe is the objects with which one port is tried.
type probe struct {
	pd            *PD
	cq            *CQ
	first, second *QP
}

func newProbe(dev *Device, port int, source GID) (_ *probe, err error) {
	const depth = 4
	p := new(probe)
	defer func() {
		if err != nil {
			p.close()
		}
	}()
	if p.pd, err = dev.NewPD(); err != nil {
		return nil, err
	}
	if p.cq, err = dev.NewCQ(CQConfig{Size: 4 * depth}); err != nil {
		return nil, err
	}
	config := QPConfig{SendCQ: p.cq, SendDepth: depth, RecvDepth: depth, Port: port, Source: source}
	if !dev.features.Ordered {
		config.Transport = SRD
	}
	if p.first, err = p.pd.NewQP(config); err != nil {
		return nil, err
	}
	p.second, err = p.pd.NewQP(config)
	return p, err
}

// close keeps the objects from counting against the next port's limits.
func (p *probe) close() {
	if p.pd != nil {
		p.pd.Close()
	}
	if p.cq != nil {
		p.cq.Close()
	}
}

func (p *portDiagnosis) examineLoopback(ctx context.Context, probe *probe) bool {
	if !p.fullMember(p.partitions.Default()) || p.untriedInVRF(p.source.routingSource()) {
		return true
	}
	why, cure, blocked := p.softwareObstacle(p.source.routingSource())
	blocked = blocked && p.source.Netdev != "" // otherwise its index is that of an interface in another network namespace
	if blocked && (p.way.kind == wayRDMA || !slices.ContainsFunc(p.ownSources(), p.unobstructed)) {
		p.fail(checkLoopback, why, cure)
		return false
	}
	limited, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	did, err := probe.transfer(limited)
	if err == nil {
		p.pass(checkLoopback, fmt.Sprintf("%s %d bytes, and all arrived intact", did, loopbackBytes))
		return true
	}
	detail, remedy := splitRemedy(err)
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		detail = fmt.Sprintf("a queue pair on %v that is connected to itself completed nothing in %v", p.source, answerLimit)
	}
	_, hasRemedy := errors.AsType[*kernel.SetupError](err)
	switch {
	case ctx.Err() != nil:
		remedy = "let the check run to its end"
	case !p.dev.features.Ordered && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, work.StatusRetryExceeded)):
		remedy = remedySecurityGroup
		if errors.Is(err, work.StatusRetryExceeded) {
			detail = fmt.Sprintf("packets from %v to itself got no answer", p.source)
		}
	case hasRemedy || errors.Is(err, ErrMemlock): // the error's own remedy stands
	case blocked:
		detail, remedy = detail+"; "+why, cure
	case p.dev.caps.Software:
		remedy = remedySoftware
	}
	p.fail(checkLoopback, detail, remedy)
	return false
}

// link describes an interface. Where netlink is forbidden, it returns the zero Link.
func (d diagnosis) link(ifindex int) kernel.Link {
	links, _ := d.links()
	if i := slices.IndexFunc(links, func(l kernel.Link) bool { return l.Index == ifindex }); i >= 0 {
		return links[i]
	}
	return kernel.Link{}
}

func (d diagnosis) inVRF(ifindex int) bool { return d.link(d.link(ifindex).Master).VRF }

// untriedInVRF warns of an address that hardware reaches other hosts from, but not itself: Linux
// 6.12 resolves it to the link-layer address of the VRF, which is not the port's.
func (p *portDiagnosis) untriedInVRF(source routing.Source) bool {
	untried := p.attr.Ethernet && !p.dev.caps.Software && p.inVRF(source.Ifindex)
	if untried {
		p.warn(checkLoopback, p.describeSource(source)+" is in a VRF, where it can reach other hosts but on some kernels not itself",
			"give `pureverbs doctor` a peer's address to try it; for connections within this host, use an address outside the VRF")
	}
	return untried
}

// remedySoftware is for a software device that does not receive its own packets.
const remedySoftware = "Soft-RoCE in Linux 6.12 and earlier routes in the host's initial network namespace, so add the device on an interface that is there; " +
	"if it is, " + remedyKernelLog

// softwareObstacle returns a detail and a remedy if a software device gets no packets from other hosts at source. A trial
// would not show that on Linux 7.3, where the device's packets to itself bypass the interface.
func (p *portDiagnosis) softwareObstacle(source routing.Source) (detail, remedy string, blocked bool) {
	const effect = ", where Soft-RoCE receives nothing from other hosts"
	switch {
	case !p.dev.caps.Software:
	case p.inVRF(source.Ifindex):
		return p.describeSource(source) + " is in a VRF" + effect,
			fmt.Sprintf("take the interface out with `ip link set %s nomaster`, or use hardware", p.netdevName(source.Ifindex)), true
	case p.listed.Netdev == "" && p.link(source.Ifindex).Lower == kernel.LowerElsewhere:
		return p.describeSource(source) + " is outside the network namespace of the port's interface" + effect,
			"use the host's network (docker run --network host; hostNetwork in Kubernetes), or hardware", true
	}
	return "", "", false
}

func (p *portDiagnosis) unobstructed(source routing.Source) bool {
	_, _, blocked := p.softwareObstacle(source)
	return !blocked
}

// transfer copies a pattern from each part of a region to the next, with another of the device's operations for
// each step. It returns those operations in words.
func (p *probe) transfer(ctx context.Context) (did string, err error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	ops, access, did := []work.Op{work.OpSend}, LocalWrite, "sent"
	switch features := p.pd.Device().features; {
	case features.Writes:
		ops, access, did = []work.Op{work.OpWrite, work.OpRead, work.OpSend}, RemoteWrite|RemoteRead, "wrote, read and sent"
	case features.Reads:
		ops, access, did = []work.Op{work.OpRead, work.OpSend}, LocalWrite|RemoteRead, "read and sent"
	}
	region, err := p.pd.Alloc(loopbackMemory, access)
	if err != nil {
		return "", err
	}
	pattern := region.Bytes()[:loopbackBytes]
	for i := range pattern {
		pattern[i] = byte(1 + i%251)
	}
	dest, err := p.loop()
	if err != nil {
		return "", err
	}
	for i, op := range ops {
		if err := p.move(ctx, work.Send{Op: op, Dest: dest}, region, i*loopbackBytes); err != nil {
			return "", err
		}
	}
	if !bytes.Equal(region.Bytes()[len(ops)*loopbackBytes:][:loopbackBytes], pattern) {
		return "", errors.New("the transfer completed, but the data arrived damaged")
	}
	return did, nil
}

// loop makes the first queue pair its own peer.
func (p *probe) loop() (work.Dest, error) {
	self := p.first.Endpoint()
	if !p.first.service.Addressed {
		return work.Dest{}, p.first.Connect(self, ConnectConfig{})
	}
	route, err := p.pd.NewAH(self, AHConfig{})
	if err != nil {
		return work.Dest{}, err
	}
	return route.Dest(self.QPN, self.QKey), p.first.Activate()
}

// move has req copy the part of region at an offset to the next part, and waits for that.
func (p *probe) move(ctx context.Context, req work.Send, region *MR, offset int) (err error) {
	next, end, pending := offset+loopbackBytes, offset+2*loopbackBytes, 1
	source, target := []work.SGE{region.Slice(offset, next)}, []work.SGE{region.Slice(next, end)}
	switch req.Op {
	case work.OpWrite:
		req.Local, req.Remote = source, region.Remote().Slice(next, end)
	case work.OpRead:
		req.Local, req.Remote = target, region.Remote().Slice(offset, next)
	default:
		req.Local, pending = source, 2
		_, err = p.first.PostRecv(work.Recv{Local: target})
	}
	if err == nil {
		_, err = p.first.PostSend(req)
	}
	var done [1]work.Completion
	for ; pending > 0 && err == nil; pending-- {
		if _, err = p.cq.Wait(ctx, done[:]); err == nil {
			err = done[0].Err()
		}
	}
	return err
}

// remedySecurityGroup is step 1 of "Get started with EFA and MPI" in AWS's user guide for EC2.
const remedySecurityGroup = "put the EFAs of all hosts in one security group that allows all traffic to and from the group itself: " +
	"it needs an inbound and an outbound rule of the type All traffic, each of which names the group's own ID"

// noteUnordered warns of what a working EFA cannot do, and of the security group, which no check on one host can
// see.
func (p *portDiagnosis) noteUnordered() {
	remedy := "use package transfer, or SRD queue pairs of package uverbs"
	if !p.dev.features.Reads {
		remedy = "use SRD queue pairs of package uverbs; package transfer needs an instance type whose device can read"
	}
	p.warn(checkOrder, "the device has no ordered connections, so packages qp, socket, group and shmem cannot use it", remedy)
	p.warn(checkFirewall, "whether the security group lets EFA traffic reach other hosts cannot be seen from here; `pureverbs bench send_lat -c SRD` on two hosts shows it",
		"if that gets no answer, "+remedySecurityGroup)
}

// examineNeighbor relies on the kernel resolving the next hop when a RoCE queue pair connects.
func (p *portDiagnosis) examineNeighbor(probe *probe) bool {
	if p.way.kind != wayRDMA || !p.attr.Ethernet {
		return true
	}
	err := probe.second.Connect(Endpoint{GID: p.way.peer, QPN: probe.second.Number()}, ConnectConfig{})
	if err != nil {
		p.failNeighbor(err)
		return false
	}
	p.pass(checkNeighbor, fmt.Sprintf("the next hop to %v has a link-layer address", p.way.peer))
	return true
}

// failNeighbor keeps only the errno, since Connect's own text sends the reader here.
func (p *portDiagnosis) failNeighbor(err error) {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	p.fail(checkNeighbor, fmt.Sprintf("no link-layer address was found for %v from %s: %v", p.way.peer, p.describeSource(p.way.from.Source), err),
		"check that the peer is up, and that it or its gateway answers ping through this interface")
}
