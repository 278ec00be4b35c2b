package uverbs

import (
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// Transport is the kind of service that a queue pair gives.
type Transport uint8

const (
	// RC is a reliable connection. It has every operation.
	RC = Transport(provider.RC)
	// UC is an unreliable connection. It sends and writes, and may lose whole messages.
	UC = Transport(provider.UC)
	// UD is unreliable datagrams of at most one packet, to and from anybody.
	UD = Transport(provider.UD)
	// SRD is EFA's scalable reliable datagrams: sends, and on most devices reads and writes, to anybody.
	// They arrive and complete in any order, as do the bytes of one write, so only a completion
	// proves arrival. A request that fails at its peer leaves the queue pair usable.
	SRD = Transport(provider.SRD)
	// DCI is an initiator of ConnectX's dynamically connected transport. It sends, writes, reads and
	// does atomics, reliably and in order, to any DCT. A failed request fails it; see QP.Recover.
	DCI = Transport(provider.DCI)
	// DCT is a target that serves any number of DCIs. It posts no sends, and takes its receives from
	// an SRQ. It is ready when NewQP returns, and stays so until Close, whatever an initiator does.
	DCT = Transport(provider.DCT)
)

var transportNames = map[Transport]string{RC: "RC", UC: "UC", UD: "UD", SRD: "SRD", DCI: "DCI", DCT: "DCT"}

// String returns the transport's abbreviation.
func (t Transport) String() string { return nameOf(transportNames, t, "transport") }

// Supports reports whether the device has the transport, and all of the given operations on it.
// work.OpBind and work.OpInvalidate also need QPConfig.Windows.
func (d *Device) Supports(transport Transport, ops ...work.Op) bool {
	service, err := d.service(transport)
	set := d.operations(service)
	return err == nil && !slices.ContainsFunc(ops, func(op work.Op) bool { return !set.Has(op) })
}

// service returns what the device's provider says of a transport.
func (d *Device) service(transport Transport) (provider.Service, error) {
	service, offered := d.caps.Services[provider.Transport(transport)]
	if offered && service.Probe != nil {
		if err := d.node.enter(); err != nil {
			return service, err
		}
		defer d.node.leave()
		offered = service.Probe()
	}
	switch {
	case offered:
		return service, nil
	case transportNames[transport] == "":
		return service, fault.Invalid("%v is unknown; use RC, UC, UD, SRD, DCI or DCT", transport)
	case transport == RC:
		return service, fault.Unsupported("the device has no RC queue pairs (see Features.Ordered); use SRD, or package transfer")
	}
	return service, fault.Unsupported("the device has no %v queue pairs (see Device.Supports)", transport)
}

// operations returns those of a service that the device has too.
func (d *Device) operations(service provider.Service) provider.OpSet {
	set := service.Ops
	need := func(feature bool, ops ...work.Op) {
		if !feature {
			set &^= provider.Ops(ops...)
		}
	}
	need(d.features.Atomics, work.OpFetchAdd, work.OpCompareSwap)
	need(d.features.Windows, work.OpBind, work.OpInvalidate, work.OpSendInvalidate)
	need(d.features.Flush, work.OpFlush)
	need(d.features.AtomicWrite, work.OpAtomicWrite)
	return set
}

// has reports whether the queue pair's transport has an attribute, which is one of abi.QPAttr*.
func (q *QP) has(attr uint32) bool { return q.service.Attrs&attr != 0 }

// OpLimits are the limits of one operation on one queue pair.
type OpLimits struct {
	_ struct{}

	MaxLen    uint32 // bytes in one request
	MaxSGE    int
	MaxInline int // bytes
}

// Limits returns what one send, write or read may hold, which on EFA differs among them.
// It is zero for an operation that the queue pair cannot post.
func (q *QP) Limits(op work.Op) OpLimits {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.service.Target || !q.node.device.operations(q.service).Has(op) {
		return OpLimits{}
	}
	limits := OpLimits{MaxLen: q.maxMessage(), MaxSGE: q.config.MaxSendSGE, MaxInline: max(q.config.MaxInline, 0)}
	if own, limited := q.service.Limits[op]; limited {
		limits = OpLimits{MaxLen: min(limits.MaxLen, own.MaxLen), MaxSGE: min(limits.MaxSGE, int(own.MaxSGE)), MaxInline: min(limits.MaxInline, int(own.MaxInline))}
	}
	if op == work.OpRead {
		limits.MaxInline = 0
	}
	return limits
}
