package uverbs

import (
	"cmp"

	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/work"
)

// The parts of a provider's queues that the data path calls.
type (
	sender interface {
		PostSend([]work.Send) (int, error)
	}
	receiver interface {
		PostRecv([]work.Recv) (int, error)
	}
	poller interface {
		Poll([]work.Completion) (int, error)
	}
)

// A gate is the way from a post or a poll to one ring of a provider's queue. The ring is freed only after the gate
// has been killed, so Close cannot race with a post or a poll.
//
// While the gate is shut, its queue field points at a stand-in, the detour, which returns the right error or serves
// a backlog. The data path therefore has no state to test.
type gate[Queue any] struct {
	lock   spin.Biased
	queue  Queue
	detour Queue
	dead   error // why the gate will never open again
}

// init leaves the gate shut.
func (g *gate[Queue]) init(detour Queue) { g.queue, g.detour = detour, detour }

// open lets callers through to queue, unless the gate is dead. The lock is held.
func (g *gate[Queue]) open(queue Queue) {
	if g.dead == nil {
		g.queue = queue
	}
}

// shut sends callers to the detour. The lock is held.
func (g *gate[Queue]) shut() { g.queue = g.detour }

// A refusal is the detour for posts. It returns the error with which its gate was killed, or reason if the gate may
// yet open.
type refusal struct {
	dead   *error
	reason error
}

func (r refusal) PostSend([]work.Send) (int, error) { return 0, cmp.Or(*r.dead, r.reason) }
func (r refusal) PostRecv([]work.Recv) (int, error) { return 0, cmp.Or(*r.dead, r.reason) }

// set takes the lock, and opens or shuts the gate.
func (g *gate[Queue]) set(queue Queue, open bool) {
	g.lock.Lock()
	defer g.lock.Unlock()
	g.shut()
	if open {
		g.open(queue)
	}
}

// killLocked shuts the gate for good. The gate keeps the first reason, until closing the object replaces it with
// ErrClosed.
func (g *gate[Queue]) killLocked(reason error) {
	g.shut()
	if g.dead == nil || reason == ErrClosed { // only Close passes this very value
		g.dead = reason
	}
}

// kill is killLocked for a caller without the lock.
func (g *gate[Queue]) kill(reason error) {
	g.lock.Lock()
	defer g.lock.Unlock()
	g.killLocked(reason)
}
