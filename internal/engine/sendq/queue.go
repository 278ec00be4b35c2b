// Package sendq lets many goroutines share the send queue of a reliable connection.
//
// A request is posted at once if it can be. Otherwise it goes as far along this way as it can, and moves on with each completion or credit:
//
//	uncredited  waits for the peer's credits; requests that need none may overtake it
//	overflow    waits for a slot of the queue; these two lists are the backlog
//	staged      has its slot and its Ticket, and waits for the next doorbell
//	posted      is with the device
//
// So a submission never has to wait. Of the requests that share a doorbell, few ask for a completion.
package sendq

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/uverbs"
)

var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()

// A Completer learns that a request has ended, and that its memory is free. It runs as a reactor.Sink does.
type Completer interface {
	Complete(id uint64, err error)
}

// A Ticket is the number of requests up to and including one that is staged. Requests end in order,
// so one load tells whether a ticket's has succeeded. Its request's ID is one less.
type Ticket uint64

// A state only ever advances.
type state uint8

const (
	running state = iota
	stopped       // nothing more is posted, and what is submitted waits for End
	failed        // likewise, and no later completion counts
	ended         // every request has had its outcome
)

// A Queue is the sending half of a connection. Init must come first.
type Queue struct {
	qp     *uverbs.QP
	rules  *provider.SendRules
	set    *reactor.Set
	poller *reactor.Poller // the one of set
	broken func(error)
	// progress follows retired, once the Completers have been told. At the end it is the largest number.
	progress atomic.Uint64
	spinner  reactor.Spinner
	crowd

	mu    sync.Mutex
	state state
	err   error // why it has ended

	slots           []slot // by a request's ID
	capacity        Ticket // of the queue, less one slot for the escape that a request may need
	staged, retired Ticket // retired counts only successes
	hasLast         bool   // whether the end of the messages is submitted
	batch
	backlog
	flowControl
	notices  fifo.Queue[notice] // by ticket
	spareOps *Op
	traffic  [slotKinds]traffic
}

// Init prepares the queue for a queue pair. Its waiters poll set, which has one poller. broken is called, in a goroutine of its own, if a post fails for good.
func (q *Queue) Init(qp *uverbs.QP, depth int, set *reactor.Set, broken func(error)) error {
	queue, _, _, err := verbs.Queues(qp)
	if err != nil {
		return err
	}
	q.qp, q.rules, q.set, q.broken = qp, &queue.Sends().SendRules, set, broken
	q.slots, q.capacity = make([]slot, provider.RingSize(uint32(depth))), Ticket(depth-1)
	q.poller, q.maxUnsignaled = set.First(), min(longestUnsignaledRun, depth/2-1)
	q.holdsAtomics = verbs.Caps(qp.PD().Device()).FailsOnRepeats
	q.Agree(Terms{MaxMessage: math.MaxInt})
	return nil
}

// HasSucceeded reports whether a ticket's request is known to have succeeded. After the end it is always false.
func (q *Queue) HasSucceeded(t Ticket) bool { return q.progress.Load()+1 > uint64(t) }

// Status is a queue's state at one moment.
type Status struct {
	Staged, Retired Ticket
	HasRoom         bool
}

// Status returns the present state.
func (q *Queue) Status() Status {
	q.mu.Lock()
	defer q.mu.Unlock()
	return Status{Staged: q.staged, Retired: q.retired, HasRoom: q.hasRoom()}
}
