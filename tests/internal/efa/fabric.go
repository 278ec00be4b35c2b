package efa

import (
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/efa/control"
	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// A fabric joins the cards. Its lock guards everything in them.
type fabric struct {
	mu sync.Mutex
	pci.Log
	Options
	cards  []*device
	random *rand.Rand
}

func newFabric(options Options, signal pci.Signal) *fabric {
	f := &fabric{Options: options, random: rand.New(rand.NewPCG(1, 2))}
	f.Log.Trace = options.Trace
	for i := range options.CardCount() {
		f.cards = append(f.cards, newDevice(f, i, signal))
	}
	return f
}

// Start starts a model, for QEMU to attach to.
func Start(options Options) (*pci.Bus, error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	return pci.Start(func(signal pci.Signal) pci.Model {
		f := newFabric(options, signal)
		model := pci.Model{Name: "EFA", Lock: &f.mu, Log: &f.Log, PortName: control.PortName}
		model.Control = func(channel io.ReadWriter) { pci.Serve(channel, &f.mu, f.steer) }
		for _, d := range f.cards {
			model.Cards = append(model.Cards, d)
		}
		return model
	})
}

func (f *fabric) after(delay time.Duration, step func()) {
	time.AfterFunc(delay, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		step()
	})
}

// hop runs step after a random delay, which is the only source of disorder.
func (f *fabric) hop(longest time.Duration, step func()) {
	if f.Lockstep {
		step()
		return
	}
	f.after(time.Duration(f.random.Int64N(int64(longest))), step)
}

// reach returns the card with an address, or nil if no packet of from's gets there.
func (f *fabric) reach(from *device, address gid) *device {
	for _, to := range f.cards {
		if to.gid == address && !to.blocked && !from.blocked {
			return to
		}
	}
	return nil
}
