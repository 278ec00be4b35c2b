package uverbs

import (
	"math"
	"slices"

	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// Poll moves the completions that are ready into dst, and returns their number. It never blocks and allocates
// nothing.
//
// An error means that the queue itself has failed or is closed. It comes with no completions, and every later call
// fails too. The failure of a request is in its completion: see [work.Completion.Err].
func (q *CQ) Poll(dst []work.Completion) (n int, err error) {
	g := &q.gate
	if !g.lock.Enter() {
		g.lock.Wait()
	}
	n, err = g.queue.Poll(provider.Lend(dst))
	g.lock.Leave()
	memorder.Polled()
	if err != nil {
		n, err = pollFailed(n, err, q)
	}
	return n, err
}

// pollFailed fails the queue for good with err. Completions that came with err are delivered first.
func pollFailed(n int, err error, q *CQ) (int, error) {
	q.kill(err)
	if n > 0 {
		return n, nil
	}
	return 0, q.node.wrap("poll", err)
}

// A backlogPoller serves Poll while the CQ's gate is shut: it returns the backlog, or the error of a dead queue.
type backlogPoller struct{ cq *CQ }

func (p backlogPoller) Poll(dst []work.Completion) (int, error) {
	q := p.cq
	if q.gate.dead != nil {
		return 0, q.gate.dead
	}
	n := copy(dst, q.backlog[q.served:])
	q.served += n
	q.routePolls()
	return n, nil
}

// routePolls sends pollers to the backlog if there is one, and else to the ring.
func (q *CQ) routePolls() {
	if q.served < len(q.backlog) {
		q.gate.shut()
		return
	}
	q.backlog, q.served = q.backlog[:0], 0
	q.gate.open(q.queue)
}

const allCompletions = math.MaxInt

// stashLocked moves up to limit completions from the ring to the backlog. It stops after as many as the ring holds,
// which covers all that were there when it began.
func (q *CQ) stashLocked(limit int) error {
	const step = 64
	g := &q.gate
	if g.dead != nil {
		return g.dead
	}
	defer q.routePolls()
	if q.served > len(q.backlog)/2 {
		q.backlog, q.served = slices.Delete(q.backlog, 0, q.served), 0
	}
	for limit = min(limit, q.config.Size+1); limit > 0; {
		want := min(limit, step)
		q.backlog = slices.Grow(q.backlog, want)
		n, err := q.queue.Poll(q.backlog[len(q.backlog):][:want])
		q.backlog, limit = q.backlog[:len(q.backlog)+n], limit-n
		if err != nil {
			q.killLocked(err)
			return err
		}
		if n < want {
			break
		}
	}
	return nil
}

// stash empties the ring, so that the ledgers of its queues are up to date.
func (q *CQ) stash() error {
	q.gate.lock.Lock()
	defer q.gate.lock.Unlock()
	return q.stashLocked(allCompletions)
}

// ready reports whether Poll would return a completion.
func (q *CQ) ready() (bool, error) {
	if !q.gate.lock.Enter() {
		q.gate.lock.Wait()
	}
	defer q.gate.lock.Leave()
	return q.readyLocked()
}

func (q *CQ) readyLocked() (bool, error) {
	if q.gate.dead == nil && q.served < len(q.backlog) {
		return true, nil
	}
	err := q.stashLocked(1)
	return err == nil && q.served < len(q.backlog), q.node.wrap("wait", err)
}

// clean drops the completions of a queue pair that was reset or destroyed, so
// that none outlives its ledger. Those for buffers of a shared receive queue stay,
// or the program would never get the buffers back.
func (q *CQ) clean(qp *QP) {
	q.gate.lock.Lock()
	defer q.gate.lock.Unlock()
	if q.stashLocked(allCompletions) != nil {
		return // a dead queue is never polled again
	}
	kept := slices.DeleteFunc(q.backlog[q.served:], func(c work.Completion) bool {
		return c.QPN == qp.number && (qp.config.SRQ == nil || !c.Op.IsRecv())
	})
	q.backlog = q.backlog[:q.served+len(kept)]
	q.routePolls()
}
