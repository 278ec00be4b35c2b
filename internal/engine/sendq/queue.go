// Package sendq lets many goroutines share the send queue of a reliable connection.
//
// A request is posted at once if nothing is in its way. Otherwise it passes through these stages, and advances whenever a
// completion or a credit arrives. A credit is the peer's permission to send one more message.
//
//	uncredited  waits for a credit; requests that need no credit may overtake it
//	overflow    waits for a free slot in the queue
//	staged      has a slot and a Ticket, and waits for the next doorbell
//	posted      belongs to the device
//
// The first two stages are called the backlog. Because of it, submitting a request never has to block. Of the requests
// that share a doorbell, only a few ask the device for a completion.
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

// A Completer is told when a request has ended, and so when the request's memory may be reused. It is called by whichever
// goroutine is polling, under the rules for a reactor.Sink.
type Completer interface {
	Complete(id uint64, err error)
}

// A Ticket identifies a staged request: it is the number of requests staged so far, including that one. Requests end in
// order, so one atomic load tells whether a ticket's request has succeeded. The request's work ID is its ticket minus one.
type Ticket uint64

// A state is a stage of the queue's life. It only ever advances.
type state uint8

const (
	running state = iota
	stopped       // nothing more is posted; requests that are submitted now wait for End
	failed        // as stopped, and later completions are ignored
	ended         // every request has been given its outcome
)

// A Queue is the sending half of a connection. Call Init before any other method.
type Queue struct {
	qp     *uverbs.QP
	rules  *provider.SendRules
	set    *reactor.Set
	poller *reactor.Poller // the only poller of set
	broken func(error)
	// progress is a copy of retired that can be read without the lock. It advances only after the Completers have been called.
	// End sets it to the largest uint64, which wakes every spinning waiter.
	progress atomic.Uint64
	spinner  reactor.Spinner
	crowd

	mu    sync.Mutex
	state state
	err   error // why the queue has ended

	slots           []slot // indexed by a request's ID
	capacity        Ticket // the queue's depth, minus one slot for the escape that a request may need
	staged, retired Ticket // requests staged so far, and how many of those have succeeded
	hasLast         bool   // whether the request with the mode Last was submitted
	batch
	backlog
	flowControl
	notices  fifo.Queue[notice] // in the order of their tickets
	spareOps *Op
	traffic  [slotKinds]traffic
}

// Init prepares the queue for a queue pair. Goroutines that wait for the queue poll set, which must have one poller. If a
// post fails in a way that ends the connection, broken is called in a new goroutine.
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

// HasSucceeded reports whether a ticket's request is known to have succeeded. After End it always returns false; use
// Outcome then.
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
