package transfer

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// An adapter is what a port has on one opening of its device.
type adapter struct {
	port     *port
	device   *uverbs.Device
	giveBack func() error
	attr     uverbs.DeviceAttr
	ctx      context.Context // ends when the device is lost
	lose     context.CancelCauseFunc

	pd      *uverbs.PD
	reactor *reactor.Reactor
	poller  *reactor.Poller
	set     *reactor.Set // of that poller alone
	idleCQ  *uverbs.CQ   // for targets, which post nothing
	scratch *uverbs.MR   // both ends of the requests that prove a rail

	mu sync.Mutex
	// On SRD, peers share these.
	senders []*sendQueue
	targets []*target
}

// probeSize fills the largest packet, so that a path with too small an MTU fails its proof.
const probeSize = 4096

// newAdapter gives the device back if it fails.
func (p *port) newAdapter(device *uverbs.Device, giveBack func() error) (*adapter, error) {
	a := &adapter{port: p, device: device, giveBack: giveBack}
	a.ctx, a.lose = context.WithCancelCause(p.engine.ctx)
	if err := a.build(); err != nil {
		return nil, errors.Join(err, a.close())
	}
	return a, nil
}

func (a *adapter) build() (err error) {
	if a.attr, err = a.device.Attr(); err != nil {
		return err
	}
	if a.pd, err = a.device.NewPD(); err != nil {
		return err
	}
	if a.reactor, err = reactor.New(a.device, reactor.Config{}); err != nil {
		return err
	}
	a.poller = a.reactor.NextPoller()
	a.set = reactor.NewSet(a.poller)
	if a.idleCQ, err = a.device.NewCQ(uverbs.CQConfig{Size: 2 * srdTargets}); err != nil {
		return err
	}
	a.scratch, err = a.pd.Alloc(2*probeSize, a.port.rights(uverbs.RemoteRead|uverbs.RemoteWrite))
	return err
}

func (a *adapter) survey() *portOffer {
	offer, err := session.OfferPort(a.device, a.port.number, a.port.engine.config.QP.Path.PKey)
	if err != nil {
		return &portOffer{err: err}
	}
	return &portOffer{Port: offer, advert: offer.Advert()}
}

// close fails the links that are left.
func (a *adapter) close() error {
	a.lose(errEngineClosed)
	var errs []error
	if a.reactor != nil {
		a.reactor.Fail(context.Cause(a.ctx))
		errs = append(errs, a.reactor.Close())
	}
	if a.idleCQ != nil {
		errs = append(errs, a.idleCQ.Close())
	}
	if a.pd != nil {
		errs = append(errs, a.pd.Close())
	}
	if err := errors.Join(append(errs, a.giveBack())...); err != nil {
		return fmt.Errorf("close %v: %w", a.port, err)
	}
	return nil
}
