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

// A Poller delivers the completions of some queue pairs. It has one CQ, or more if they outgrow the largest.
//
// One goroutine at a time has the turn to poll. Nobody on the data path waits for the turn:
// a goroutine that finds it taken goes on, or asks the one that has it to poll once more.
type Poller struct {
	turn atomic.Uint32
	// Only the goroutine with the turn writes these.
	deliveries uint32 // counts the batches
	batch      [batchSize]work.Completion
	recent     [recentSize]*Attachment // by the low bits of their numbers
	byNumber   map[uint32]*Attachment
	attached   []*Attachment
	strays     Attachment
	polled     *sharedCQ                    // the first of a list; nil once it is broken
	cqs        atomic.Pointer[[]*uverbs.CQ] // the same, for arming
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
	turnOwed // taken, and to be followed by another poll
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

// deliver needs the turn, and may give it up. It polls each CQ once, and gives each run of one queue pair's completions to its Sink.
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

// A straySink is a Config.Stray, which may be nil, as the Sink of queue pairs that are not attached.
type straySink func(*work.Completion)

func (s straySink) Complete(completions []work.Completion) {
	for i := 0; i < len(completions) && s != nil; i++ {
		s(&completions[i])
	}
}

func (straySink) Fail(error) {}

func (straySink) Tick() int { return 0 }

// payTurn empties the CQs, for as long as others ask for that meanwhile, and gives up the turn.
func (p *Poller) payTurn() (found bool) {
	for owed := true; owed; owed = !p.turn.CompareAndSwap(turnTaken, turnFree) {
		p.turn.Store(turnTaken)
		found = p.deliverAll() || found
	}
	return found
}

// pollEmpty sees to it that the CQs are emptied after the call began, by this goroutine or by the one that has the turn.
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

// Exclusively waits for the turn, and calls run as it would a Sink. No Sink may call it.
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

// deliverAll needs the turn. A short batch proves nothing, since completions that package uverbs has set aside come in one of their own.
func (p *Poller) deliverAll() (found bool) {
	// Under steady traffic a CQ is never empty. After so many batches, all that is left in it is newer than the call.
	for batches := 2*p.reactor.maxCQSize/batchSize + 2; batches > 0 && p.deliver(false); batches-- {
		found = true
	}
	return found
}

// breakDown needs the turn.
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
