package connectx

import (
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// Start starts a model, for QEMU to attach to.
func Start(options Options) (*pci.Bus, error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	return pci.Start(func(signal pci.Signal) pci.Model {
		f := newFabric(options, signal)
		model := pci.Model{Name: "ConnectX", Lock: &f.mu, Log: &f.Log, Lockstep: options.Lockstep, Control: f.serveControl, PortName: control.PortName}
		for _, d := range f.cards {
			model.Cards = append(model.Cards, card{d})
		}
		return model
	})
}

// A card is a device as the bus calls it.
type card struct{ *device }

func (c card) Function() *pci.Function                 { return c.pci }
func (c card) Read(_ int, offset, size uint64) uint64  { return c.barRead(offset, size) }
func (c card) Write(_ int, offset uint64, data []byte) { c.barWrite(offset, data) }
func (c card) Settle()                                 { c.settle() }
func (c card) Reset()                                  { c.restart() }
func (c card) Halt()                                   { c.halt() }
