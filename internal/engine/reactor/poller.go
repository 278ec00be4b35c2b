package reactor

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A Poller delivers the completions of a set of queue pairs. It has one CQ, or several if the queue pairs need more
// entries than the device's largest CQ has.
//
// Only one goroutine polls at a time, and is said to have the turn. No goroutine on the data path waits for the turn. One
// that finds it taken either moves on, or asks the holder to poll once more.
type Poller struct {
	turn atomic.Uint32
	// Only the goroutine with the turn writes these.
	deliveries uint32 // the number of batches delivered so far
	batch      [batchSize]work.Completion
	recent     [recentSize]*Attachment // a cache of byNumber, indexed by the low bits of the queue pair's number
	byNumber   map[uint32]*Attachment
	attached   []*Attachment
	strays     Attachment
	polled     *sharedCQ                    // the head of the list of CQs; nil once the poller is broken
	cqs        atomic.Pointer[[]*uverbs.CQ] // the same CQs, for goroutines that arm them without the turn
	broken     atomic.Pointer[error]

	_ cpu.CacheLinePad
	wakeups

	reactor *Reactor
	mu      sync.Mutex // guards queues, and serializes their growth
	queues  []*sharedCQ
}

const (
	batchSize  = 32
	recentSize = 32
)

// The states of the turn.
const (
	turnFree = iota
	turnTaken
	turnOwed // taken, and another goroutine has asked the holder to poll once more
)

func newPoller(r *Reactor) *Poller {
	p := &Poller{reactor: r, byNumber: map[uint32]*Attachment{}}
	p.cqs.Store(new([]*uverbs.CQ))
	p.strays.sink = straySink(r.config.Stray)
	p.startArm, p.startStandIn = p.arm, p.standIn
	return p
}

// Poll delivers a batch of completions, unless another goroutine is polling. It reports whether there were any.
func (p *Poller) Poll() (found bool) {
	return p.turn.CompareAndSwap(turnFree, turnTaken) && p.deliver(true)
}

// deliver polls each CQ once, and passes each run of completions from one queue pair to that queue pair's Sink. The caller
// has the turn. If yieldTurn is set, deliver gives the turn up.
func (p *Poller) deliver(yieldTurn bool) (found bool) {
	for queue := p.polled; queue != nil; queue = queue.next {
		n, err := queue.cq.Poll(p.batch[:])
		if n == 0 {
			if err != nil {
				p.breakDown(err)
				break
			}
			continue
		}
		found = true
		memorder.StoreRelease(&p.deliveries, p.deliveries+1)
		for start, end := 0, 1; start < n; start, end = end, end+1 {
			number := p.batch[start%batchSize].QPN
			for end < n && p.batch[end%batchSize].QPN == number {
				end++
			}
			a := p.recent[number%recentSize]
			if a == nil || a.number != number {
				a = p.lookUp(number)
			}
			a.sink.Complete(p.batch[start:end])
		}
	}
	if yieldTurn && !p.turn.CompareAndSwap(turnTaken, turnFree) {
		p.payTurn()
	}
	return found
}

func (p *Poller) lookUp(number uint32) *Attachment {
	a := p.byNumber[number]
	if a == nil {
		return &p.strays
	}
	p.recent[number%recentSize] = a
	return a
}

// A straySink adapts Config.Stray, which may be nil, to be the Sink of all queue pairs that are not attached.
type straySink func(*work.Completion)

func (s straySink) Complete(completions []work.Completion) {
	for i := 0; i < len(completions) && s != nil; i++ {
		s(&completions[i])
	}
}

func (straySink) Fail(error) {}

func (straySink) Tick() int { return 0 }

// payTurn empties the CQs, and repeats that for as long as other goroutines ask for it meanwhile. It then gives up the
// turn.
func (p *Poller) payTurn() (found bool) {
	for owed := true; owed; owed = !p.turn.CompareAndSwap(turnTaken, turnFree) {
		p.turn.Store(turnTaken)
		found = p.deliverAll() || found
	}
	return found
}

// pollEmpty ensures that the CQs are emptied after the call began, either by this goroutine or by the one that has the
// turn.
func (p *Poller) pollEmpty() (found bool) {
	for {
		if p.turn.CompareAndSwap(turnFree, turnTaken) {
			return p.payTurn()
		}
		if p.turn.CompareAndSwap(turnTaken, turnOwed) || p.turn.Load() == turnOwed {
			return false
		}
	}
}

// Exclusively waits for the turn, and calls run under the rules for a Sink. A Sink must not call it.
func (p *Poller) Exclusively(run func()) {
	var pause spin.BackOff
	for !p.turn.CompareAndSwap(turnFree, turnTaken) {
		pause.Step()
	}
	run()
	if !p.turn.CompareAndSwap(turnTaken, turnFree) {
		p.payTurn()
	}
}

// Flush returns once every completion that was ready has been delivered. No Sink may call it.
func (p *Poller) Flush() { p.Exclusively(func() { p.deliverAll() }) }

// deliverAll polls until the CQs are empty. The caller has the turn. A short batch does not prove that a CQ is empty,
// because package uverbs returns the completions that it has set aside in a batch of their own.
func (p *Poller) deliverAll() (found bool) {
	// Under steady traffic a CQ is never empty. After this many batches, any completion that remains arrived after the call began.
	for batches := 2*p.reactor.maxCQSize/batchSize + 2; batches > 0 && p.deliver(false); batches-- {
		found = true
	}
	return found
}

// breakDown stops the poller for good, and passes cause to every Sink. The caller has the turn.
func (p *Poller) breakDown(cause error) {
	if !p.broken.CompareAndSwap(nil, &cause) {
		return
	}
	p.polled = nil
	p.cqs.Store(new([]*uverbs.CQ))
	for _, a := range p.attached {
		a.sink.Fail(cause)
	}
}
