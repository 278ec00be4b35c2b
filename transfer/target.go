package transfer

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A target is a queue pair that serves the links of peers, and posts nothing. Closing it is what stops a failed link's
// late packets: its successor expects another sequence number on RC, and another Q_Key on SRD.
//
// On SRD several links may share a target. When it is closed for one of them, the others fail and connect again. That
// does not spread further, because the peers send from other queue pairs than their own targets.
type target struct {
	qp    *uverbs.QP
	users int // guarded by the adapter's mu
}

// srdTargets is how many peers of a port have a target each, before they begin to share.
const srdTargets = 16

// An inbound is this side's end of a peer's link.
type inbound struct {
	adapter *adapter
	target  *target
	route   *uverbs.AH // without one for the peer, an EFA refuses its requests
}

// accept serves a connectMessage.
func (p *Peer) accept(m *connectMessage) (message, error) {
	port := p.engine.ports[m.port]
	a, offer := port.adapter.Load(), port.offer.Load()
	if offer.err != nil || a == nil {
		return nil, cmp.Or(offer.err, uverbs.ErrDeviceLost)
	}
	way, err := offer.WayBack(m.to, m.from.GID, m.pkey)
	if err != nil {
		return nil, err
	}
	in := &inbound{adapter: a}
	endpoint, err := in.open(p, way, m)
	if err == nil {
		err = p.addInbound(m.link, in)
	}
	if err != nil {
		return nil, errors.Join(err, in.close(true))
	}
	return &acceptMessage{endpoint: endpoint, scratch: a.scratch.Remote().Slice(probeSize, 2*probeSize)}, nil
}

func (p *Peer) addInbound(id uint32, in *inbound) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	// Each port of either side has one link, and may be trying a better one.
	if most := 2 * (len(p.engine.ports) + len(p.theirs)); len(p.inbound) >= most || p.inbound[id] != nil {
		return fmt.Errorf("link %d exists already, or is one more than the %d that are allowed", id, most)
	}
	if p.err == nil {
		p.inbound[id] = in
	}
	return p.err
}

func (in *inbound) open(p *Peer, way session.Way, m *connectMessage) (own uverbs.Endpoint, err error) {
	a := in.adapter
	if a.port.transport == uverbs.SRD {
		in.route, err = a.pd.NewAH(m.from, uverbs.AHConfig{Port: a.port.number})
		if err != nil {
			return own, err
		}
		in.target, err = a.shareTarget()
		if err != nil {
			return own, err
		}
		return in.target.qp.Endpoint(), nil
	}
	qp, err := a.newQP(a.idleCQ, 1, way.Source)
	if err != nil {
		return own, err
	}
	in.target = &target{qp: qp, users: 1}
	config := p.engine.config.QP
	config.Path.TrafficClass, config.Path.ServiceLevel = m.trafficClass, m.serviceLevel
	config = way.Complete(p.ctx, a.device, config)
	own = qp.Endpoint()
	own.MTU = tuning.Smaller(tuning.Smaller(own.MTU, m.from.MTU), config.MTU)
	own.MaxReads = min(cmp.Or(config.MaxReads, own.MaxReads), a.attr.MaxReadsServed)
	config.MTU, config.MaxReads = own.MTU, min(own.MaxReads, a.attr.MaxReadsIssued)
	own.MaxReads = config.MaxReads
	return own, qp.Connect(m.from, config)
}

func (a *adapter) shareTarget() (*target, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.targets) < srdTargets {
		qp, err := a.newQP(a.idleCQ, 1, uverbs.GID{})
		if err != nil {
			return nil, err
		}
		const unprivilegedQKeys = 1<<31 - 1
		if err := errors.Join(qp.Init(uverbs.InitAttr{QKey: 1 + rand.Uint32N(unprivilegedQKeys)}), qp.Activate()); err != nil {
			return nil, errors.Join(err, qp.Close())
		}
		a.targets = append(a.targets, &target{qp: qp})
	}
	t := slices.MinFunc(a.targets, func(a, b *target) int { return a.users - b.users })
	t.users++
	return t, nil
}

// close stops the link's requests. If idle is set, the peer has none in flight, so a shared target can stay.
func (in *inbound) close(idle bool) (err error) {
	if t, a := in.target, in.adapter; t != nil {
		a.mu.Lock()
		t.users--
		if !idle || t.users == 0 {
			a.targets = slices.DeleteFunc(a.targets, func(other *target) bool { return other == t })
			err = t.qp.Close()
		}
		a.mu.Unlock()
	}
	if in.route != nil {
		err = errors.Join(err, in.route.Close())
	}
	if _, lost := in.adapter.device.Attr(); lost != nil {
		return nil // such a device writes nothing
	}
	return err
}

// release serves a releaseMessage. Success promises that nothing of the link can land any more.
func (p *Peer) release(m *releaseMessage) error {
	p.closingInbound.Lock()
	defer p.closingInbound.Unlock()
	p.mu.Lock()
	in := p.inbound[m.link]
	delete(p.inbound, m.link)
	p.mu.Unlock()
	if in == nil {
		return nil
	}
	return in.close(m.idle)
}

// cutInbound closes all targets of the peer, which stops its requests. A peer that is alive connects again. If the
// reason is a segment that is being closed, revoked is that segment, and the peer is told of it after every link that
// is cut and before any new one.
func (p *Peer) cutInbound(idle bool, revoked *Segment) error {
	p.closingInbound.Lock()
	defer p.closingInbound.Unlock()
	p.mu.Lock()
	all := p.inbound
	p.inbound = map[uint32]*inbound{}
	if revoked != nil {
		p.out.send(kindKeys, &keysMessage{segment: revoked.id, size: uint64(revoked.size)})
	}
	p.mu.Unlock()
	var errs []error
	for _, in := range all {
		errs = append(errs, in.close(idle))
	}
	return errors.Join(errs...)
}
