package uverbs

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// QPConfig configures a queue pair. Only a CQ is required. On every device, a post is held to exactly the limits
// that are set here, even if the device's rings could take more.
type QPConfig struct {
	_ struct{}

	// Transport is the kind of service; RC by default.
	Transport Transport
	// SendCQ and RecvCQ get the completions of the two queues. If one is nil, the other serves both.
	SendCQ, RecvCQ *CQ
	// SRQ, if set, supplies the receive buffers in place of a receive queue.
	SRQ *SRQ

	SendDepth  int // requests that can be posted and not yet polled; 128 by default
	RecvDepth  int // receives that can be posted and not yet polled; 128 by default
	MaxSendSGE int // ranges of memory in one work.Send; 4 by default
	MaxRecvSGE int // ranges of memory in one work.Recv; 4 by default
	MaxInline  int // bytes of inline data in one work.Send; 64 by default, and none if negative

	// Port is the port to use; by default the first active one.
	Port int
	// Source selects the local address. By default it is the one on the route to Peer, or without such a route the
	// one on the route to the endpoint that Connect is given.
	//
	// If QP.Endpoint is called before either is known, it has to choose without a route, and its choice stays. It
	// prefers an address of this network namespace, RoCE v2 to v1, and IPv4 to IPv6, and takes link-local addresses
	// last.
	Source GID
	// Peer is an IP address of the other side, if one is known beforehand. It only guides the choice of Source. It
	// is ignored unless a route from the port leads to it, so it may be the address of a management connection.
	Peer netip.Addr

	// Target holds the settings of a DC target, and may be set only if Transport is DCT.
	Target TargetConfig

	// Windows allows the requests that bind and invalidate memory windows. On mlx5 it enlarges the send ring.
	Windows bool
	// PlainDoorbell keeps mlx5 from writing small requests straight into the device (BlueFlame). Setting it saves
	// CPU time, adds latency, and leaves one of the device's few BlueFlame registers to another queue pair.
	PlainDoorbell bool
	// SingleGoroutine is the program's promise that no two calls of PostSend or Reply overlap, and no two calls of
	// PostRecv. Those calls then take no lock, and an overlap is a data race. Close and the other methods stay safe
	// from any goroutine, but take some microseconds longer.
	SingleGoroutine bool
}

// TargetConfig holds the settings of a DC target ([DCT]), none of which can change later. The zero value works.
type TargetConfig struct {
	_ struct{}

	// Key is the number that every request to the target must carry. It is not part of the target's Endpoint, so
	// give it to the initiators yourself, for AH.DCDest.
	Key uint64
	// Deny has the remote rights that the target refuses, even where a region grants them.
	Deny Access
	// Path marks the target's answers, and selects its partition.
	Path Path
	// MTU is the largest payload of a packet; by default the port's. The initiators must have the same MTU.
	MTU int
	// RNRDelay is how long an initiator waits before it repeats a send that found no receive posted, as in
	// ReceiveAttr.
	RNRDelay time.Duration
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
	service, err := d.service(config.Transport)
	switch {
	case err != nil:
		return config, err
	case config.SendCQ == nil:
		return config, fault.Invalid("the config has no CQ; set SendCQ, RecvCQ or both")
	case config.SendCQ.node.device != d || config.RecvCQ.node.device != d:
		return config, fault.Invalid("a CQ of the config belongs to another open device")
	case config.SRQ != nil && config.SRQ.pd != p:
		return config, fault.Invalid("the SRQ belongs to another PD")
	case config.SRQ != nil && !service.SRQ:
		return config, fault.Unsupported("a %v queue pair cannot use an SRQ", config.Transport)
	case config.SRQ == nil && service.Target:
		return config, fault.Invalid("a %v needs an SRQ, even if it is only read and written; make one with PD.NewSRQ", config.Transport)
	case config.Target != TargetConfig{} && !service.Target:
		return config, fault.Invalid("Target is set, but the Transport is %v; it is only for a DCT", config.Transport)
	case config.Windows && !d.features.Windows:
		return config, errNoWindows
	case config.Windows && service.Ops&provider.WindowOps == 0:
		return config, fault.Unsupported("a %v queue pair cannot use windows on this device; use RC", config.Transport)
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
	if service.Target {
		config.SendDepth, config.MaxSendSGE, config.MaxInline = 0, 0, -1
	}
	if config.SRQ == nil && !service.SendOnly {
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
		DCKey: config.Target.Key,
		Send: provider.SendRules{
			Depth: uint32(config.SendDepth), MaxSGE: uint32(config.MaxSendSGE), MaxInline: uint32(max(config.MaxInline, 0)),
			MaxMessage: provider.MaxMessage, Ops: q.node.device.operations(q.service), Service: q.service,
			Routes: &q.pd.routes, Windows: &q.pd.windows.Windows,
		},
		Recv: provider.RecvRules{Depth: uint32(config.RecvDepth), MaxSGE: uint32(config.MaxRecvSGE), MinLen: q.service.RecvHeader},
	}
	if config.SRQ != nil {
		spec.SRQ = config.SRQ.queue
	}
	if !config.Windows {
		spec.Send.Ops &^= provider.WindowOps
	}
	return spec
}
