package connectx

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
)

// A fabric is the whole model: the cards, and the switch between them. Its one
// lock covers every field and object of them all.
type fabric struct {
	mu      sync.Mutex
	options Options
	cards   []*device
	groups  map[gid]*multicastGroup // as the subnet manager knows them
	broken  []*qp                   // responders that the current request has failed

	delay     bool
	maxUARs   int
	recorder  recorder
	paths     []control.Path // of the QPs connected since a test last asked
	counts    control.Counts
	reports   []string
	unwritten int // reports beyond maxReports
}

// newFabric returns cards that raise interrupts by calling signal with an MSI-X message.
func newFabric(options Options, signal func(address uint64, data uint32)) *fabric {
	f := &fabric{options: options, delay: options.Delay, maxUARs: options.UARs, groups: map[gid]*multicastGroup{}}
	for index := range options.CardCount() {
		d := &device{fabric: f, index: index, born: time.Now(), pci: newPCIFunction(signal, options.InfiniBand != nil)}
		if f.infiniBand() {
			d.partitions = slices.Clone(options.InfiniBand.PKeys)
		}
		d.restart()
		f.cards = append(f.cards, d)
	}
	return f
}

func (f *fabric) infiniBand() bool { return f.options.InfiniBand != nil }

func (f *fabric) tracef(format string, args ...any) {
	if f.options.Trace != nil {
		f.options.Trace.Printf(format, args...)
	}
}

// maxReports bounds what a driver that misbehaves in a loop can pile up.
const maxReports = 50

// misusef reports that software has broken a rule of the device.
func (f *fabric) misusef(format string, args ...any) {
	f.tracef("misuse: "+format, args...)
	if len(f.reports) == maxReports {
		f.unwritten++
		return
	}
	f.reports = append(f.reports, fmt.Sprintf(format, args...))
}

func (f *fabric) takeMisuse() []string {
	reports := f.reports
	if f.unwritten > 0 {
		reports = append(reports, fmt.Sprintf("and %d more", f.unwritten))
	}
	f.reports, f.unwritten = nil, 0
	return reports
}
