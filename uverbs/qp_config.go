package uverbs

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
)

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

	// Target holds the settings of a DCT.
	Target TargetConfig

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

// TargetConfig holds the settings of a DC target, none of which can change later.
type TargetConfig struct {
	_ struct{}

	// Key is what every request must carry; see AH.DCDest. It is not part of the Endpoint.
	Key  uint64
	Deny Access // as in InitAttr
	// Path marks the target's answers, and selects its partition.
	Path Path
	// MTU and RNRDelay are as in ReceiveAttr. The initiators must have the same MTU, which by default is the port's.
	MTU      int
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
