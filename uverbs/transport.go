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
)

var transportNames = map[Transport]string{RC: "RC", UC: "UC", UD: "UD"}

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
	switch {
	case offered:
		return service, nil
	case transportNames[transport] == "":
		return service, fault.Invalid("%v is unknown; use RC, UC or UD", transport)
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

// reliablyConnected reports whether the queue pair has the timers, retries and read limits of RC.
func (q *QP) reliablyConnected() bool { return q.service.Reliable && !q.service.Addressed }
