package reactor

import (
	"runtime"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/spin"
)

// wakeups is a poller's account of who needs it polled, and who is polling it. Whenever there is
// demand and no spinner, the CQs are armed. Each side changes its own counter and then reads the other's.
type wakeups struct {
	demand   atomic.Int32 // parked waiters and holds
	spinners atomic.Int32 // waiters that spin, and standInWeight for a stand-in
	// armed says that an event is on order, or that takeEvent has yet to run for one.
	armed atomic.Bool
	// wastedEvents counts those in a row whose completions somebody else had polled.
	wastedEvents atomic.Int32
	// futileStandIns counts those in a row that saw next to no traffic. Each doubles the waste that is tolerated.
	futileStandIns atomic.Int32

	// Bound once, since a go statement on a method would allocate.
	startArm, startStandIn func()
}

const (
	standInWeight = 1 << 16
	// After so many wasted events, a busy caller is taken to be raising an interrupt with each of its requests.
	tolerableWaste = 4
	mostDoublings  = 8
	// A stand-in has paid if it has spared so many events.
	payingDeliveries = 16
)

// claimArming reports whether the caller is to call arm.
func (p *Poller) claimArming() bool {
	return p.demand.Load() > 0 && p.spinners.Load() == 0 && !p.armed.Load() && !p.armed.Swap(true)
}

func (p *Poller) armIfWanted() {
	if p.claimArming() {
		p.arm()
	}
}

// arm polls afterwards, because arming ignores the completions that are there already.
func (p *Poller) arm() {
	for _, cq := range *p.cqs.Load() {
		_ = verbs.Arm(cq) // the poll reports a dead CQ
	}
	p.pollEmpty()
}

// takeEvent runs in the goroutine that reads a CQ's events, which is thus the only one between the interrupt and a parked waiter.
func (p *Poller) takeEvent() {
	p.armed.Store(false)
	if p.pollEmpty() {
		p.wastedEvents.Store(0)
	} else {
		p.wastedEvents.Add(1)
	}
	if p.standInPays() && p.demand.Load() > 0 && p.spinners.CompareAndSwap(0, standInWeight) {
		go p.startStandIn()
		return
	}
	p.armIfWanted()
}

func (p *Poller) standInPays() bool {
	if configured := p.reactor.config.Spin; configured != 0 {
		return configured > 0
	}
	return p.wastedEvents.Load() >= tolerableWaste<<p.futileStandIns.Load() && procs.Load() > 1
}

// standIn spins for the parked waiters for as long as there is traffic, which spares an interrupt for each completion.
func (p *Poller) standIn() {
	r := p.reactor
	adaptive := r.config.Spin == 0
	if !adaptive || takeCPU() {
		pace, seen := spin.Pace{Hardware: !r.software}, memorder.LoadAcquire(&p.deliveries)
		atStart := seen
		for p.demand.Load() > 0 && p.broken.Load() == nil && pace.Again(r.spinLimit()) {
			before := wakes.Load()
			if p.Poll() && wakes.Load() != before {
				if adaptive {
					break // the traffic is no longer only that of callers who poll for themselves
				}
				runtime.Gosched()
			}
			if now := memorder.LoadAcquire(&p.deliveries); now != seen {
				seen = now
				pace.Restart()
			}
		}
		if adaptive {
			returnCPU()
		}
		if seen-atStart >= payingDeliveries {
			p.futileStandIns.Store(0)
		} else {
			p.futileStandIns.Store(min(p.futileStandIns.Load()+1, mostDoublings))
		}
	}
	p.wastedEvents.Store(0)
	p.spinners.Add(-standInWeight)
	p.armIfWanted()
}
