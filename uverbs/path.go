package uverbs

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A Path says how packets are marked on their way to a peer. The zero value works.
type Path struct {
	_ struct{}

	// TrafficClass is on RoCE v2 the DSCP of the IP header times 4, plus the header's ECN bits.
	TrafficClass uint8
	// FlowLabel has 20 bits. On RoCE v2 it also selects the UDP source port. Soft-RoCE leaves it out of the header.
	FlowLabel uint32
	// HopLimit is 64 by default. On RoCE the kernel may replace it with the hop limit of its route.
	HopLimit uint8
	// ServiceLevel is from 0 to 15 on InfiniBand. On RoCE it is the Ethernet priority, from 0 to 7.
	ServiceLevel uint8

	// PKey is the key of the InfiniBand partition, with or without its top bit. By default a queue pair stays in
	// the partition of its InitAttr. An address handle ignores PKey, and RoCE has only the key 0xffff.
	PKey uint16
	// Global puts a global routing header on InfiniBand packets even within the subnet. RoCE packets always have
	// one.
	Global bool
	// SourcePathBits selects the source among the LIDs of an InfiniBand port that has several.
	SourcePathBits uint8
	// MaxGbps limits how fast packets are sent, in Gb/s; the verbs call it the static rate. By default there is no
	// limit. It is rounded up to a standard link rate, and the device rounds it up again to a rate that it has.
	// Soft-RoCE ignores it.
	MaxGbps float64
}

const (
	defaultHopLimit = 64
	maxFlowLabel    = 1<<20 - 1
)

// check holds the path to the limits of InfiniBand, or to the lower ones of RoCE.
func (p *Path) check(ethernet bool) error {
	maxLevel := uint8(15)
	if ethernet {
		maxLevel = 7
	}
	switch {
	case p.FlowLabel > maxFlowLabel:
		return fault.Exceeded("FlowLabel", p.FlowLabel, maxFlowLabel, "FlowLabel %#x has more than 20 bits", p.FlowLabel)
	case p.ServiceLevel > maxLevel:
		return fault.Exceeded("ServiceLevel", p.ServiceLevel, maxLevel, "ServiceLevel is %d, but the highest is 15 on InfiniBand and 7 on RoCE", p.ServiceLevel)
	case p.MaxGbps < 0 || math.IsNaN(p.MaxGbps):
		return fault.Invalid("MaxGbps is %v, but must be positive, or 0 for no limit", p.MaxGbps)
	}
	return nil
}

// A route is a Path with both its ends.
type route struct {
	attr   abi.AHAttr
	source GID
	peer   netip.Addr
	port   PortAttr
}

// newRoute looks the source up afresh, because its index changes when addresses come and go.
func (d *Device) newRoute(port PortAttr, want GID, remote Endpoint, path Path) (route, error) {
	if err := path.check(port.Ethernet); err != nil {
		return route{}, err
	}
	peer := plain(remote.GID)
	hasGID := peer.IsValid() && !peer.IsUnspecified()
	global := port.Ethernet || port.NeedsGRH || path.Global || remote.LID == 0 || peer.IsMulticast()
	if global && !hasGID {
		return route{}, fault.Invalid("the remote endpoint has no GID, which RoCE, EFA and routed InfiniBand need; have the peer choose one")
	}
	source, err := d.chooseSource(port, want, remote.GID)
	if err != nil {
		return route{}, err
	}
	if source.Index > math.MaxUint8 {
		return route{}, fault.Unsupported("the source %s has index %d in the GID table, and the kernel takes none above %d; "+
			"remove addresses from the interface, and add this one again", d.describeGIDs(source), source.Index, math.MaxUint8)
	}
	r := route{source: source, peer: peer, port: port, attr: abi.AHAttr{
		DLID: remote.LID, SL: path.ServiceLevel, SrcPathBits: path.SourcePathBits, StaticRate: kernel.RateCode(path.MaxGbps), PortNum: uint8(port.Number),
	}}
	if global || hasGID && !sameSubnet(source.Addr, peer) {
		r.attr.IsGlobal = 1
		r.attr.GRH = abi.GlobalRoute{
			DGID: peer.As16(), SGIDIndex: uint8(source.Index), FlowLabel: path.FlowLabel,
			HopLimit: cmp.Or(path.HopLimit, defaultHopLimit), TrafficClass: path.TrafficClass,
		}
	}
	return r, nil
}

func sameSubnet(a, b netip.Addr) bool {
	const prefixBytes = 8
	rawA, rawB := a.As16(), b.As16()
	return bytes.Equal(rawA[:prefixBytes], rawB[:prefixBytes])
}

func (r *route) qpDest() abi.QPDest {
	a := &r.attr
	return abi.QPDest{
		DGID: a.GRH.DGID, FlowLabel: a.GRH.FlowLabel, SGIDIndex: a.GRH.SGIDIndex, HopLimit: a.GRH.HopLimit, TrafficClass: a.GRH.TrafficClass,
		DLID: a.DLID, SL: a.SL, SrcPathBits: a.SrcPathBits, StaticRate: a.StaticRate, IsGlobal: a.IsGlobal, PortNum: a.PortNum,
	}
}

// describePeer returns the address that packets are sent to.
func (r *route) describePeer() string {
	if r.attr.IsGlobal == 0 {
		return fmt.Sprint("LID ", r.attr.DLID)
	}
	return r.peer.String()
}

func pathOf(dest abi.QPDest) Path {
	return Path{
		TrafficClass: dest.TrafficClass, FlowLabel: dest.FlowLabel, HopLimit: dest.HopLimit, ServiceLevel: dest.SL,
		Global: dest.IsGlobal != 0, SourcePathBits: dest.SrcPathBits, MaxGbps: kernel.RateGbps(dest.StaticRate),
	}
}

// explainRoute names both ends in the failure of a command that resolves r.
func (d *Device) explainRoute(err error, r route) error {
	var hint string
	switch port, portErr := d.port(r.port.Number); {
	case portErr == nil && port.State != PortActive:
		hint = fmt.Sprintf("port %d is %v; bring the link up", port.Number, port.State)
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENODATA):
		hint = "nobody answers for that address on the link; check that the peer is up and can be pinged through this interface"
	default:
		hint = "check that this interface has a route to the peer"
	}
	return fmt.Errorf("reach %v from %s: %w: %s, and run `pureverbs doctor %[1]v`", r.peer, d.describeGIDs(r.source), err, hint)
}
