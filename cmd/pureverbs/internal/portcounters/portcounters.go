// Package portcounters interprets the counters that the kernel keeps for an RDMA port:
// how much traffic passed between two readings, and which counters of trouble rose. A Monitor does that for a whole host.
//
// Each driver has names and units of its own. Some counters stop at their largest value,
// and any may start again from zero.
package portcounters

import (
	"maps"
	"math"
	"slices"
)

// A Reading holds a port's counters under the kernel's names, as uverbs.Device.Counters returns them.
// The kernel caches a driver's own counters for 10 ms, so a reading can miss what has only just happened.
type Reading map[string]uint64

// A Change is what happened to one counter of trouble between two readings.
type Change struct {
	Name     string   `json:"name"`
	Severity Severity `json:"severity"`
	Meaning  string   `json:"meaning"`
	Increase uint64   `json:"increase"`
	Total    uint64   `json:"total"`
	// Saturated says that the counter has stopped at its largest value, and hides further events until it is cleared.
	Saturated bool `json:"saturated,omitempty"`
	// Restarted says that the counter was cleared or has wrapped around. Increase is then what it has counted since.
	Restarted bool `json:"restarted,omitempty"`
}

// Troubles returns every error and notice that has ever been counted, in the order of the names.
// It leaves out a counter that either reading lacks, as when the kernel could not read it.
func Troubles(before, after Reading) (changes []Change) {
	for _, name := range slices.Sorted(maps.Keys(after)) {
		about, isTrouble := describe(name)
		old, known := before[name]
		if total := after[name]; isTrouble && known && total > 0 {
			changes = append(changes, Change{
				Name: name, Severity: about.severity, Meaning: about.meaning, Increase: increase(old, total), Total: total,
				Saturated: after.saturated(name), Restarted: total < old,
			})
		}
	}
	return changes
}

// RisenErrors returns those of Troubles that are errors, and that rose.
func RisenErrors(before, after Reading) []Change {
	return slices.DeleteFunc(Troubles(before, after), func(c Change) bool { return c.Severity != Error || c.Increase == 0 })
}

// increase cannot tell a counter that was cleared from one that wrapped around, so it returns the least that both allow.
func increase(before, after uint64) uint64 {
	if after < before {
		return after
	}
	return after - before
}

// saturated applies only to InfiniBand's standard counters, which come as a set. Soft-RoCE
// has none of them, but uses one of their names for a counter of 64 bits.
func (r Reading) saturated(name string) bool {
	_, standard := r["symbol_error"]
	bits, narrow := standardWidths[name]
	return standard && narrow && r[name] == math.MaxUint64>>(64-bits)
}

// Traffic is what a port has sent and received between two readings. A field is nil if the port
// has no such counter or that is saturated. Soft-RoCE, for one, counts no bytes.
type Traffic struct {
	SentBytes, ReceivedBytes, SentPackets, ReceivedPackets *uint64
}

// TrafficBetween converts the counters of any driver to bytes and packets.
func TrafficBetween(before, after Reading) Traffic {
	moved := func(sources []source) *uint64 {
		for _, s := range sources {
			old, had := before[s.name]
			total, has := after[s.name]
			if had && has && !after.saturated(s.name) {
				return new(increase(old, total) * s.unit)
			}
		}
		return nil
	}
	return Traffic{moved(sentBytes), moved(receivedBytes), moved(sentPackets), moved(receivedPackets)}
}
