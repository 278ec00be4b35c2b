package efa

import (
	"cmp"
	"fmt"
	"log"
	"strings"
)

// Options choose a variant of the device. The zero value is two cards that have everything.
type Options struct {
	// Cards is the number of cards, 1 to 4. They are alike, and reach each other.
	Cards int
	// NoWrites makes them of the first generation, which also splits each CQ in two. NoReads implies it.
	NoWrites, NoReads bool
	// NoInterrupts withdraws the events of CQs, and their doorbells.
	NoInterrupts bool
	// Lockstep executes each request in order, while the guest waits at its doorbell,
	// so that a clock that counts instructions sees a device that takes no time.
	Lockstep bool
	// Trace, if set, receives every command, request, completion and misuse report.
	Trace *log.Logger
}

// CardCount returns Cards, or its default.
func (o *Options) CardCount() int { return cmp.Or(o.Cards, 2) }

// Withdraw takes away the features in a comma-separated list of writes, reads and interrupts.
func (o *Options) Withdraw(list string) error {
	for word := range strings.SplitSeq(list, ",") {
		lacks := map[string]*bool{"writes": &o.NoWrites, "reads": &o.NoReads, "interrupts": &o.NoInterrupts}[word]
		if lacks == nil {
			return fmt.Errorf("%q is not writes, reads or interrupts", word)
		}
		*lacks = true
	}
	return nil
}

func (o *Options) check() error {
	const maxCards = 4
	if o.Cards < 0 || o.Cards > maxCards {
		return fmt.Errorf("the EFA model has 1 to %d cards, not %d", maxCards, o.Cards)
	}
	return nil
}

func (o *Options) writes() bool { return !o.NoWrites && !o.NoReads }

// subCQs is the number of rings in a CQ. libfabric hangs if a device that writes has several.
func (o *Options) subCQs() uint16 {
	if o.writes() {
		return 1
	}
	return 2
}
