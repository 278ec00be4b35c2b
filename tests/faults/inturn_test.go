package faults

import (
	"cmp"
	"flag"
	"maps"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

var everyCall = flag.Bool("every-call", false, "on real devices, fail every call and not only the first and the last of each kind, and close in every order")

func TestMain(m *testing.M) { testbed.Main(m) }

// A scenario sets something up, uses it and closes it.
type scenario struct {
	name  string
	nodes int
	play  func(*trial)
}

func TestEachCallFailsUnderVerbs(t *testing.T) {
	inTurn(t, scenario{"device", 1, playDevice}, scenario{"memory", 1, playMemory}, scenario{"CQ", 1, playCQ}, scenario{"SRQ", 1, playSRQ},
		scenario{"reliable", 1, playReliable}, scenario{"window", 1, playWindow}, scenario{"datagram", 1, playDatagram})
}

func TestEachCallFailsUnderQP(t *testing.T) {
	inTurn(t, scenario{"loopback", 1, playLoopback}, scenario{"loopback in a domain", 1, playDomainLoopback})
	if !testbed.Real() {
		inTurn(t, scenario{"dial", 2, playDial}, scenario{"dial in domains", 2, playDomainDial}, scenario{"handshake", 2, playHandshake})
	}
}

func TestEachCallFailsUnderCM(t *testing.T) {
	inProcessInTurn(t, scenario{"connect", 2, playConnect}, scenario{"reject", 2, playReject}, scenario{"smaller MTU", 2, playSmallerMTU})
}

func TestEachCallFailsUnderSocket(t *testing.T) {
	inProcessInTurn(t, scenario{"stream", 2, playStream}, scenario{"messages", 2, playMessages})
}

func TestEachCallFailsUnderGroup(t *testing.T) {
	inProcessInTurn(t, scenario{"link", 2, playLink}, scenario{"multicast", 2, playMulticast})
}

func TestEachCallFailsUnderShmem(t *testing.T) { inProcessInTurn(t, scenario{"heap", 2, playHeap}) }

func needInProcess(t *testing.T) {
	if testbed.Real() {
		t.Skip("it takes a virtual clock, and so in-process devices")
	}
}

func inProcessInTurn(t *testing.T, scenarios ...scenario) {
	needInProcess(t)
	inTurn(t, scenarios...)
}

// inTurn runs each scenario once to learn its calls, and then once for each fault.
func inTurn(t *testing.T, scenarios ...scenario) {
	for _, s := range scenarios {
		t.Run(s.name, func(t *testing.T) {
			try := trier(t, s)
			sound := try(t, fault{})
			if errs := sound.reported(); len(errs) > 0 {
				t.Fatalf("without a fault: %v", errs)
			}
			var tried, struck, reported int
			for _, f := range faultsOf(sound) {
				t.Run(f.String(), func(t *testing.T) {
					r := try(t, f)
					if tried++; r.struck {
						struck++
						reported += min(len(r.reported()), 1)
					}
				})
			}
			runtime.GC() // memory that was dropped while pinned makes it panic
			// How often a waiter parks is a matter of timing, so a few faults miss. A few others do no harm.
			if t.Logf("%d faults, of which %d struck and %d caused an error", tried, struck, reported); tried > 10 && reported < tried/3 {
				t.Error("too few faults had an effect")
			}
		})
	}
}

// trier returns the way to run trials. In process each has a fabric and a clock of its own, which also shows a goroutine that stays.
func trier(t *testing.T, s scenario) func(*testing.T, fault) *trial {
	if testbed.Real() {
		nodes := testbed.Nodes(t, s.nodes)
		return func(t *testing.T, f fault) *trial { return runTrial(t, nodes, s, f) }
	}
	return func(t *testing.T, f fault) (r *trial) {
		synctest.Test(t, func(t *testing.T) { r = runTrial(t, testbed.InProcess(t, s.nodes), s, f) })
		return r
	}
}

func faultsOf(sound *trial) (faults []fault) {
	var counts map[call]int
	sound.locked(func() { counts = maps.Clone(sound.counts) })
	for _, c := range slices.SortedFunc(maps.Keys(counts), func(a, b call) int { return cmp.Compare(a.name, b.name) }) {
		for nth := 1; nth <= counts[c]; nth++ {
			switch {
			case !testbed.Real():
				faults = append(faults, fault{c, nth, false}, fault{c, nth, true})
			case *everyCall, nth == counts[c], nth == 1 && !testing.Short():
				faults = append(faults, fault{c, nth, false})
			}
		}
	}
	return faults
}
