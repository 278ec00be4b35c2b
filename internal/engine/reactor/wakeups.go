package reactor

import (
	"runtime"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/spin"
)

// wakeups decides when a poller's CQs must be armed to raise an event: whenever there is demand and nobody spins. A
// goroutine that changes one of those two counters reads the other afterwards, so no wake-up is missed.
//
// An event is wasted if another goroutine has polled its completions already. That happens when a busy caller shares the
// poller with a parked one: each of its requests raises an interrupt. The poller then starts a stand-in, which is a
// goroutine that spins on behalf of the parked waiters, so that the CQs need not be armed.
type wakeups struct {
	demand   atomic.Int32 // parked waiters, and calls of Set.Hold that are not released
	spinners atomic.Int32 // spinning waiters, plus standInWeight while a stand-in runs
	// armed says that an event has been requested, or has come and takeEvent has not handled it yet.
	armed atomic.Bool
	// wastedEvents counts consecutive wasted events.
	wastedEvents atomic.Int32
	// futileStandIns counts consecutive stand-ins that saw almost no traffic. Each doubles the number of wasted events before
	// the next.
	futileStandIns atomic.Int32

	// These are the methods arm and standIn, bound once because a go statement on a method would allocate.
	startArm, startStandIn func()
}

const (
	standInWeight = 1 << 16
	// tolerableWaste is the number of wasted events after which a stand-in starts.
	tolerableWaste = 4
	mostDoublings  = 8
	// payingDeliveries is the number of events that a stand-in must save in order not to count as futile.
	payingDeliveries = 16
)

// claimArming reports whether the CQs need arming. If it returns true, the caller must call arm.
func (p *Poller) claimArming() bool {
	return p.demand.Load() > 0 && p.spinners.Load() == 0 && !p.armed.Load() && !p.armed.Swap(true)
}

func (p *Poller) armIfWanted() {
	if p.claimArming() {
		p.arm()
	}
}

// arm requests an event from each CQ. It polls afterwards, because completions that are there already raise no event.
func (p *Poller) arm() {
	for _, cq := range *p.cqs.Load() {
		_ = verbs.Arm(cq) // the poll reports a dead CQ
	}
	p.pollEmpty()
}

// takeEvent runs in the goroutine that reads a CQ's events. It delivers the completions itself, so only one goroutine
// stands between the interrupt and a parked waiter.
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

// standIn spins on behalf of the parked waiters for as long as there is traffic, which saves an interrupt for each
// completion.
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
					break // a parked waiter got traffic, so events are no longer wasted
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
