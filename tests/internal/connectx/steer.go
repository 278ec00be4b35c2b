package connectx

import (
	"errors"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// serveControl answers requests of package control until the channel ends.
func (f *fabric) serveControl(channel io.ReadWriter) {
	pci.Serve(channel, &f.mu, func(request control.Request) (reply control.Reply, err error) {
		err = f.steer(request, &reply)
		return reply, err
	})
}

func (f *fabric) steer(request control.Request, reply *control.Reply) (err error) {
	if request.Card < 0 || request.Card >= len(f.cards) {
		return fmt.Errorf("there is no card %d", request.Card)
	}
	d, qpn := f.cards[request.Card], uint64(request.QPN)
	q, noQP := f.findQP(qpn), fmt.Errorf("there is no QP %#x", qpn)
	switch request.Verb {
	case control.VerbInject:
		if q == nil {
			return noQP
		} else if syndrome(request.Syndrome) == success {
			return errors.New("syndrome 0 is not an error")
		}
		q.injected = &injection{syndrome(request.Syndrome), request.Vendor}
	case control.VerbFatal:
		d.halt()
	case control.VerbHalted:
		reply.Halted = d.halted
	case control.VerbDelay:
		reply.WasOn, d.delay = d.delay, request.On
	case control.VerbRecord:
		if q == nil && qpn != control.AllQPs && request.On {
			return noQP
		}
		d.recorder.watch(qpn, request.On)
	case control.VerbRecorded:
		reply.Recording, err = d.recorder.take(qpn)
	case control.VerbCounters:
		if reply.Counts = d.counts; q != nil {
			reply.Counts = q.counts
		} else if qpn != control.AllQPs {
			return noQP
		}
	case control.VerbMisuse:
		reply.Misuse = d.TakeMisuse()
	case control.VerbPath:
		if q == nil {
			return noQP
		} else if !q.service.connected() || q.get(ifc.QPCMTU) == 0 || q.state() < stateReadyToReceive {
			return fmt.Errorf("QP %#x is not connected", qpn)
		}
		reply.Paths = []control.Path{q.path()}
	case control.VerbPaths:
		reply.Paths, f.paths = f.paths, nil
	case control.VerbRegions:
		reply.Regions = f.regions()
	case control.VerbUARs:
		reply.Number = len(d.uars)
	case control.VerbLimitUARs:
		reply.Number, f.maxUARs = f.maxUARs, request.Number
	case control.VerbPartitions:
		return d.setPartitions(request.PKeys)
	case control.VerbCorrupt:
		reply.WasOn = d.corruption.Arm(request.Number)
	case control.VerbLink:
		return d.setLink(request.On)
	default:
		return fmt.Errorf("unknown verb %q", request.Verb)
	}
	return err
}

func (f *fabric) findQP(qpn uint64) *qp {
	for _, card := range f.cards {
		if q := card.qps[qpn]; q != nil {
			return q
		}
	}
	return nil
}
