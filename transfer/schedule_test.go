package transfer

import (
	"math"
	"testing"

	"github.com/pureverbs/pureverbs/internal/numa"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestWindowsFollowTheRates(t *testing.T) {
	const window = 1 << 20
	p := &Peer{engine: &Engine{config: Config{Window: window}}}
	for range 3 {
		l := &link{peer: p, queue: &sendQueue{linkDepth: linkDepth}, sends: make([]work.Send, maxBurst), flying: 1}
		l.setShare(1)
		p.up, p.flights = append(p.up, l), p.flights+1
	}
	p.up[2].flying, p.flights = 0, 2 // it is too far to be asked
	for _, test := range []struct{ rates, shares [3]float64 }{
		{[3]float64{3, 1}, [3]float64{1, 1.25 / 3, 1}},
		{[3]float64{1, 100}, [3]float64{leastShare, 1, 1}},
		{[3]float64{1, 1}, [3]float64{1, 1, 1}},
	} {
		for moved := 0.0; moved < 50*window; moved += 1000 * (test.rates[0] + test.rates[1]) {
			for i, l := range p.up[:2] {
				p.rebalance(l, uint64(1000*test.rates[i]))
			}
		}
		for i, l := range p.up {
			if got := float64(l.window) / window; math.Abs(got-test.shares[i]) > 0.01 {
				t.Errorf("at the rates %v, link %d has %.3f of the window, want %.3f", test.rates, i, got, test.shares[i])
			}
		}
	}
}

func TestHostMemoryPrefersItsNode(t *testing.T) {
	memory := []byte{1}
	node := numa.NodeOf(memory)
	if node < 0 {
		t.Skip("this system does not tell where a page is")
	}
	e := &Engine{ports: []*port{{info: uverbs.DeviceInfo{NUMANode: node + 1}}, {info: uverbs.DeviceInfo{NUMANode: node}}}}
	if d := e.distancesTo(memory); d[0] <= d[1] {
		t.Errorf("the other node is at %d, and the memory's own at %d", d[0], d[1])
	}
}
