package sim

import (
	"net/netip"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// Soft-RoCE has no DC, and its WQE no place for both a peer and a remote address. So a device
// with DC wraps the rxe provider, and hands each request's destination over beside the ring.

// The types of the two queue pairs are numbers that the kernel leaves unused.
const (
	dcInitiator = 5
	dcTarget    = 6
)

// NewDCDevice is NewDevice for a device that has DC as well.
func (f *Fabric) NewDCDevice(addr netip.Addr) (*Device, error) {
	return f.addDevice(addr, func(d *Device) { d.dc = true })
}

// Extend adds DC to the provider of a device that has it.
func (d *Device) Extend(rxe provider.Context) provider.Context {
	if !d.dc {
		return rxe
	}
	return &dcContext{rxe, d}
}

type dcContext struct {
	provider.Context
	device *Device
}

func (c *dcContext) Caps() provider.Caps {
	caps := c.Context.Caps()
	initiator, target := provider.DC()
	initiator.QPType, target.QPType = dcInitiator, dcTarget
	caps.Services[provider.DCI], caps.Services[provider.DCT] = initiator, target
	return caps
}

func (c *dcContext) NewQP(spec provider.QPSpec) (provider.QP, error) {
	qp, err := c.Context.NewQP(spec)
	if err != nil {
		return nil, err
	}
	c.device.fabric.mu.Lock()
	defer c.device.fabric.mu.Unlock()
	q := c.device.qps.items[qp.Number()]
	q.dcKey = spec.DCKey
	if q.transport == dcInitiator {
		return &initiator{qp, q}, nil
	}
	return qp, nil
}

// A dcDest is where one request of an initiator goes. As on hardware, it holds a copy of the address handle.
type dcDest struct {
	route  route
	target uint32
	key    uint64
}

// An initiator is the provider's side of a DC initiator.
type initiator struct {
	provider.QP
	device *queuePair
}

func (q *initiator) PostSend(reqs []work.Send) (int, error) {
	ledger := q.Sends()
	fit, err := ledger.Fit(reqs)
	for i := range reqs[:fit] {
		checked, refusal := ledger.Check(&reqs[i])
		if refusal != nil {
			return i, refusal
		}
		q.device.address(decode[uint32](checked.Vector[:]), token.Dest(reqs[i].Dest))
		if posted, err := q.QP.PostSend(provider.Lend(reqs[i : i+1])); err != nil {
			return i + posted, err
		}
	}
	return fit, err
}

// address notes the destination of the request that is written next.
func (q *queuePair) address(handle uint32, dest token.Dest) {
	q.device.fabric.mu.Lock()
	defer q.device.fabric.mu.Unlock()
	_, target, _ := dest.Fields()
	to := dcDest{route: route{domain: q.domain}, target: target, key: dest.Key()}
	if r := q.device.routes.items[handle]; r != nil {
		to.route = *r
	}
	q.dests[q.sends.producer()] = to
}

// target returns the DC target that answers the oldest request, or nil. A wrong key fails the request at once.
func (q *queuePair) target() (*queuePair, status) {
	to := &q.dests[q.sends.consumer()]
	q.route = to.route
	d := q.route.device()
	if d == nil {
		return nil, success
	}
	p := d.qps.items[to.target]
	switch {
	case p == nil || p.transport != dcTarget || !p.receiving():
		return nil, success
	case p.dcKey != to.key:
		return nil, abi.WCStatusRemAccessErr
	}
	p.attr.RQPSN = q.attr.SQPSN // connecting tells the target where the packets start
	return p, success
}
