package group

import (
	"cmp"
	"errors"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Queue is one direction of a link, whose completions a task can wait for.
type Queue struct {
	link    *Link
	depth   int
	managed bool

	// The group's lock guards these, and is held in every method.
	pending   fifo.Queue[request]
	submitted int   // how many pending requests, from the front, the engine has
	enabled   int64 // how many more may be submitted, if managed
	unclaimed int64 // completions that no Wait has used up
}

var errQueueFull = fault.Explain(uverbs.ErrQueueFull, "the link's queue is full; wait for a handler, or raise the depth in LinkConfig")

// post queues a request of the program's. invalid is the error, if any, that checking the request gave.
func (q *Queue) post(what string, r *request, invalid error) error {
	q.link.reported = q.link.err != nil
	err := cmp.Or(q.link.err, invalid)
	if err == nil && q.pending.Len() >= q.depth {
		err = errQueueFull
	}
	if err != nil {
		return q.link.group.callError(err, "post a %s on the link to member %d", what, q.link.rank)
	}
	q.push(r)
	return nil
}

func (q *Queue) push(r *request) {
	q.pending.Push(*r)
	q.pump()
}

// pump submits pending requests to the engine, as far as there is room and, on a managed link, tasks have enabled them.
// Each completion calls it again.
func (q *Queue) pump() {
	for q.submitted < q.pending.Len() && (!q.managed || q.enabled > 0) {
		if err := q.pending.At(q.submitted).submit(q.link.conn, (*queueCompleter)(q)); err != nil {
			if !errors.Is(err, uverbs.ErrQueueFull) {
				q.link.conn.Fail(err)
			}
			return
		}
		q.submitted++
		q.enabled--
	}
}

// A queueCompleter is a Queue as the engine's completer. It is a separate type to keep those methods out of the API.
type queueCompleter Queue

func (c *queueCompleter) Complete(_ uint64, err error) { c.Received(session.Result{Err: err}) }

func (c *queueCompleter) Received(result session.Result) {
	if result.Err != nil {
		return // flush reports the failure once its cause is known
	}
	q, l := (*Queue)(c), c.link
	l.group.mu.Lock()
	defer l.group.mu.Unlock()
	r := q.pending.Pop()
	q.submitted--
	q.pump()
	if r.unsignaled {
		return
	}
	if r.op != opRecv {
		result.Imm, result.Len = r.imm, int(r.local.Len)
	} else {
		l.group.mesh.CountReceived(result.Len, false)
	}
	l.group.report(&r, Completion{Link: l, Rank: l.rank, Imm: result.Imm, Len: result.Len})
	q.unclaimed++
	for i := 0; i < len(l.tasks); {
		// A task that ends takes itself off the list.
		if task := l.tasks[i]; !task.advance() {
			i++
		}
	}
}

// flush fails every pending request with the link's error.
func (q *Queue) flush() {
	l := q.link
	if q == &l.sends {
		l.lost = q.pending.Len()
		if q.managed { // a request that no task has enabled is not lost
			l.lost = int(min(int64(l.lost), int64(q.submitted)+q.enabled))
		}
		for range l.lost {
			l.group.mesh.CountError(l.err)
		}
	}
	for q.submitted = 0; q.pending.Len() > 0; {
		r := q.pending.Pop()
		heard := l.group.report(&r, Completion{Link: l, Rank: l.rank, Err: l.err})
		l.reported = l.reported || heard && r.op != opRecv
	}
}
