package uverbs

import (
	"cmp"
	"errors"
	"net/netip"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// Transport is the kind of service that a queue pair gives.
type Transport uint8

const (
	// RC is a reliable connection. It has every operation.
	RC Transport = iota
	// UC is an unreliable connection. It sends and writes, and may lose whole messages.
	UC
	// UD is unreliable datagrams of at most one packet, to and from anybody.
	UD
)

var transportNames = map[Transport]string{RC: "RC", UC: "UC", UD: "UD"}

// String returns the transport's abbreviation.
func (t Transport) String() string { return nameOf(transportNames, t, "transport") }

// QPConfig configures a queue pair. Only a CQ is required. The queue pair holds a
// program to exactly these limits on every device, whatever its rings could take.
type QPConfig struct {
	_ struct{}

	Transport Transport
	// SendCQ and RecvCQ get the completions. If one is nil, the other serves both.
	SendCQ, RecvCQ *CQ
	// SRQ, if set, supplies the receive buffers.
	SRQ *SRQ

	SendDepth  int // requests posted and not yet polled; 128 by default
	RecvDepth  int // likewise
	MaxSendSGE int // 4 by default
	MaxRecvSGE int // 4 by default
	MaxInline  int // bytes; 64 by default, none if negative

	// Port is the port to use; by default the first active one.
	Port int
	// Source selects the local address. By default it is the one on the route to Peer. Without such a
	// route it is the one on the route to the endpoint that is connected to, unless Endpoint has been
	// called before and had to choose: an address of this network namespace, RoCE v2 before v1, and
	// IPv4 before IPv6, with link-local addresses last.
	Source GID
	// Peer is an address of the other side, if one is known beforehand. It is ignored unless a route
	// from the port leads to it, so it may be the address of a management connection.
	Peer netip.Addr

	// Windows allows requests that bind and invalidate windows. It enlarges the send ring of mlx5.
	Windows bool
	// PlainDoorbell keeps mlx5 from writing small requests straight to the device
	// (BlueFlame), which saves CPU time and costs latency.
	PlainDoorbell bool
	// SingleGoroutine promises that no two calls of PostSend or Reply overlap, nor two
	// of PostRecv, which saves each a lock; an overlap is a data race. Close and the
	// rest stay safe from any goroutine, and then take some microseconds longer.
	SingleGoroutine bool
}

const (
	defaultDepth     = 128
	defaultMaxSGE    = 4
	defaultMaxInline = 64
)

// completeQPConfig checks config and fills in its defaults.
func (p *PD) completeQPConfig(config QPConfig) (QPConfig, error) {
	d := p.Device()
	config.SendCQ, config.RecvCQ = cmp.Or(config.SendCQ, config.RecvCQ), cmp.Or(config.RecvCQ, config.SendCQ)
	switch {
	case config.Transport > UD:
		return config, fault.Invalid("%v is unknown; use RC, UC or UD", config.Transport)
	case config.SendCQ == nil:
		return config, fault.Invalid("the config has no CQ; set SendCQ, RecvCQ or both")
	case config.SendCQ.node.device != d || config.RecvCQ.node.device != d:
		return config, fault.Invalid("a CQ of the config belongs to another open device")
	case config.SRQ != nil && config.SRQ.pd != p:
		return config, fault.Invalid("the SRQ belongs to another PD")
	case config.SRQ != nil && config.Transport == UC:
		return config, fault.Unsupported("a UC queue pair cannot use an SRQ")
	case config.Windows && config.Transport == UD:
		return config, fault.Unsupported("a UD queue pair cannot use windows")
	case config.Windows && !d.features.Windows:
		return config, errNoWindows
	case config.Windows && config.Transport == UC && d.caps.Software:
		return config, fault.Unsupported("rxe cannot invalidate a window on a UC queue pair; use RC")
	}
	var errs []error
	limit := func(field string, value *int, fallback, most int) {
		granted, err := withinLimit(field, *value, fallback, most)
		*value, errs = int(granted), append(errs, err)
	}
	limit("SendDepth", &config.SendDepth, defaultDepth, d.attr.MaxDepth)
	limit("MaxSendSGE", &config.MaxSendSGE, defaultMaxSGE, d.attr.MaxSGE)
	if config.MaxInline >= 0 {
		limit("MaxInline", &config.MaxInline, defaultMaxInline, d.attr.MaxInline)
	}
	if config.SRQ == nil {
		limit("RecvDepth", &config.RecvDepth, defaultDepth, d.attr.MaxDepth)
		limit("MaxRecvSGE", &config.MaxRecvSGE, defaultMaxSGE, d.attr.MaxSGE)
	} else {
		config.RecvDepth, config.MaxRecvSGE = 0, 0
	}
	return config, errors.Join(errs...)
}

// spec returns the queue pair as its provider is to build it.
func (q *QP) spec() provider.QPSpec {
	config := &q.config
	spec := provider.QPSpec{
		PD: q.pd.id, SendCQ: config.SendCQ.queue, RecvCQ: config.RecvCQ.queue, UserHandle: q.handle, PlainDoorbell: config.PlainDoorbell,
		Send: provider.SendRules{
			Depth: uint32(config.SendDepth), MaxSGE: uint32(config.MaxSendSGE), MaxInline: uint32(max(config.MaxInline, 0)),
			MaxMessage: provider.MaxMessage, Ops: config.ops(q.node.device.features),
			Transport: [...]uint8{RC: abi.QPTRC, UC: abi.QPTUC, UD: abi.QPTUD}[config.Transport],
			Routes:    &q.pd.routes, Bind: q.postingBind,
		},
		Recv: provider.RecvRules{Depth: uint32(config.RecvDepth), MaxSGE: uint32(config.MaxRecvSGE)},
	}
	if config.SRQ != nil {
		spec.SRQ = config.SRQ.queue
	}
	if config.Transport == UD {
		spec.Recv.MinLen = provider.DatagramHeader
	}
	return spec
}

func (c *QPConfig) ops(features Features) provider.OpSet {
	set := provider.Ops(work.OpSend, work.OpSendImm)
	add := func(has bool, ops ...work.Op) {
		if has {
			set |= provider.Ops(ops...)
		}
	}
	reliable := c.Transport == RC
	add(c.Transport != UD, work.OpWrite, work.OpWriteImm)
	add(c.Windows, work.OpBind, work.OpInvalidate)
	add(reliable, work.OpRead)
	add(reliable && features.Atomics, work.OpFetchAdd, work.OpCompareSwap)
	add(reliable && features.Windows, work.OpSendInvalidate)
	add(reliable && features.Flush, work.OpFlush)
	add(reliable && features.AtomicWrite, work.OpAtomicWrite)
	return set
}
