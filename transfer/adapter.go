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

// An adapter holds the verbs objects that a port has created on one opening of its device.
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
	scratch *uverbs.MR   // the source and the destination of the requests that test a link

	mu sync.Mutex
	// On SRD, the links of several peers share these queue pairs.
	senders []*sendQueue
	targets []*target
}

// probeSize fills the largest packet, so that a path with too small an MTU fails its proof.
const probeSize = 4096

// newAdapter takes over a borrowed device, and gives it back if it fails.
func (p *port) newAdapter(device *uverbs.Device, giveBack func() error) (*adapter, error) {
	a := &adapter{port: p, device: device, giveBack: giveBack}
	a.ctx, a.lose = context.WithCancelCause(p.engine.ctx)
	if err := a.build(); err != nil {
		return nil, errors.Join(err, a.close())
	}
	return a, nil
}

func (a *adapter) build() (err error) {
	a.attr, err = a.device.Attr()
	if err != nil {
		return err
	}
	a.pd, err = a.device.NewPD()
	if err != nil {
		return err
	}
	a.reactor, err = reactor.New(a.device, reactor.Config{})
	if err != nil {
		return err
	}
	a.poller = a.reactor.NextPoller()
	a.set = reactor.NewSet(a.poller)
	a.idleCQ, err = a.device.NewCQ(uverbs.CQConfig{Size: 2 * srdTargets})
	if err != nil {
		return err
	}
	a.scratch, err = a.pd.Alloc(2*probeSize, a.port.rights(uverbs.RemoteRead|uverbs.RemoteWrite))
	return err
}

// survey returns the port's present addresses, or why it has none.
func (a *adapter) survey() *portOffer {
	offer, err := session.OfferPort(a.device, a.port.number, a.port.engine.config.QP.Path.PKey)
	if err != nil {
		return &portOffer{err: err}
	}
	return &portOffer{Port: offer, advert: offer.Advert()}
}

// close fails the links that are left, and releases the device.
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
