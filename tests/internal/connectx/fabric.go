package connectx

import (
	"slices"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// A fabric is the whole model: the cards, and the switch between them. Its one
// lock covers every field and object of them all.
type fabric struct {
	mu      sync.Mutex
	options Options
	cards   []*device
	groups  map[gid]*multicastGroup // as the subnet manager knows them
	broken  []*qp                   // responders that the current request has failed

	delay    bool
	maxUARs  int
	recorder recorder
	paths    []control.Path // of the QPs connected since a test last asked
	counts   control.Counts
	pci.Log
}

// newFabric returns cards that raise interrupts by calling signal with an MSI-X message.
func newFabric(options Options, signal pci.Signal) *fabric {
	f := &fabric{Log: pci.Log{Trace: options.Trace}, options: options, delay: options.Delay, maxUARs: options.UARs, groups: map[gid]*multicastGroup{}}
	for index := range options.CardCount() {
		d := &device{fabric: f, index: index, born: time.Now()}
		d.plugIn(signal)
		if f.infiniBand() {
			d.partitions = slices.Clone(options.InfiniBand.PKeys)
		}
		d.restart()
		f.cards = append(f.cards, d)
	}
	return f
}

func (f *fabric) infiniBand() bool { return f.options.InfiniBand != nil }
