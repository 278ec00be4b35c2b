package uverbs

import (
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// Transport is the kind of service that a queue pair gives. [Device.Supports] says which ones a device has.
type Transport uint8

const (
	// RC is a reliable connection to one peer. It keeps requests in order, and has every operation.
	RC = Transport(provider.RC)
	// UC is an unreliable connection to one peer. It has sends and writes, and may lose whole messages.
	UC = Transport(provider.UC)
	// UD carries unreliable datagrams, to and from any number of peers. A datagram is a send of at most one packet.
	UD = Transport(provider.UD)
	// SRD is EFA's transport of scalable reliable datagrams, to and from any number of peers. It has sends, and on
	// most devices reads and writes. Requests arrive and complete in any order, as do the bytes of one write, so
	// only a completion proves arrival. A request that fails at its peer leaves the queue pair usable.
	SRD = Transport(provider.SRD)
	// DCI is an initiator of ConnectX's dynamically connected (DC) transport. It posts sends, writes, reads and
	// atomics to any number of DC targets, reliably and in order. A request that fails also fails the initiator,
	// until QP.Recover.
	DCI = Transport(provider.DCI)
	// DCT is a DC target, which serves any number of initiators. It posts no sends, and takes its receives from an
	// SRQ. It is ready when NewQP returns, and stays ready until Close, whatever an initiator does.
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

// OpLimits holds the limits on one request of one operation, as [QP.Limits] returns them.
type OpLimits struct {
	_ struct{}

	MaxLen    uint32 // bytes that the request moves
	MaxSGE    int    // ranges of memory in its Local
	MaxInline int    // bytes in its Inline
}

// Limits returns how much data one request of an operation may carry on this queue pair. On EFA, sends have other
// limits than reads and writes. An operation without data of its own, such as a flush, has only a MaxLen. The
// result is zero for an operation that the device or the transport lacks.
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
	switch op {
	case work.OpRead:
		limits.MaxInline = 0
	case work.OpFetchAdd, work.OpCompareSwap:
		limits = OpLimits{MaxLen: provider.WordSize, MaxSGE: 1}
	case work.OpAtomicWrite:
		limits = OpLimits{MaxLen: provider.WordSize, MaxInline: provider.WordSize}
	case work.OpBind, work.OpInvalidate, work.OpFlush:
		limits.MaxSGE, limits.MaxInline = 0, 0
	}
	return limits
}
