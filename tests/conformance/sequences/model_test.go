package sequences

import (
	"io"
	"slices"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// The limits of every queue, small enough to be hit.
const (
	depth     = 4
	maxSGE    = 2
	maxInline = 32
)

// A region has slots, so that requests in flight together never touch the same bytes.
const (
	slotSize      = 256
	sourceSlot    = 0 // never written
	firstSendSlot = 1
	longestBatch  = depth + 2
	firstRecvSlot = firstSendSlot + longestBatch
	wordSlot      = firstRecvSlot + depth
	regionSize    = (wordSlot + 1) * slotSize
)

// An object is the model of anything that can be closed. It counts as closed once one of its parents is.
type object struct {
	name    string
	closer  io.Closer
	parents []*object
	shut    bool
	// probe makes a call that changes nothing that outlives the object.
	probe func() error
}

func (o *object) closed() bool { return o.shut || slices.ContainsFunc(o.parents, (*object).closed) }

func (o *object) String() string { return o.name }

type pd struct {
	*object
	real *uverbs.PD
}

type cq struct {
	*object
	real *uverbs.CQ
	// due has the completions that must come, in order for each queue.
	due []work.Completion
}

type mr struct {
	*object
	real   *uverbs.MR
	pd     *pd
	access uverbs.Access
	bytes  []byte // what its memory must hold
}

func (m *mr) writable() bool {
	return m.access&(uverbs.LocalWrite|uverbs.RemoteWrite|uverbs.RemoteAtomic) != 0
}

type mw struct {
	*object
	real *uverbs.MW
	pd   *pd
	// The last binding that was posted and not revoked, if qp is not nil.
	qp     *qp
	region *mr
	remote work.Remote
}

func (w *mw) bound() bool { return w.qp != nil && !w.qp.closed() && !w.region.closed() }

type ah struct {
	*object
	real *uverbs.AH
	pd   *pd
}

// A receive is room that was posted, one slot of a region.
type receive struct {
	id     uint64
	region *mr
	offset int
}

type srq struct {
	*object
	real     *uverbs.SRQ
	pd       *pd
	receives []receive
}

type qp struct {
	*object
	real           *uverbs.QP
	pd             *pd
	sendCQ, recvCQ *cq
	srq            *srq // or nil
	transport      uverbs.Transport
	windows        bool
	state          uverbs.State
	peer           *qp
	own            []receive
}

// receives returns the queue from which q takes its buffers.
func (q *qp) receives() *[]receive {
	if q.srq != nil {
		return &q.srq.receives
	}
	return &q.own
}

// linked reports whether q's requests reach a peer.
func (q *qp) linked() bool {
	ready := func(q *qp) bool { return q != nil && !q.closed() && q.state == uverbs.StateReadyToSend }
	return ready(q) && ready(q.peer) && q.peer.peer == q && q.peer.transport == q.transport
}

// answered reports whether q's requests get an answer.
func (q *qp) answered() bool { return q.linked() && q.transport == uverbs.RC }

func (q *qp) completes(c work.Completion) {
	queue := q.sendCQ
	if c.QPN = q.real.Number(); c.Op.IsRecv() {
		queue = q.recvCQ
	}
	queue.due = append(queue.due, c)
}

// fail flushes the receives of q's own.
func (q *qp) fail() {
	if q.state == uverbs.StateReset {
		return
	}
	for _, r := range q.own {
		q.completes(work.Completion{ID: r.id, Op: work.OpRecv, Status: work.StatusFlushed})
	}
	q.state, q.own = uverbs.StateError, nil
}

// A refusal is a reason for which a call must fail. If several apply, any of them will do.
type refusal struct {
	applies bool
	err     error
}

func closed(objects ...*object) refusal {
	return refusal{slices.ContainsFunc(objects, (*object).closed), uverbs.ErrClosed}
}

func invalid(applies bool) refusal     { return refusal{applies, uverbs.ErrInvalid} }
func unsupported(applies bool) refusal { return refusal{applies, uverbs.ErrUnsupported} }
func full(applies bool) refusal        { return refusal{applies, uverbs.ErrQueueFull} }

func (q *qp) notIn(states ...uverbs.State) refusal {
	return refusal{!slices.Contains(states, q.state), uverbs.ErrState}
}

func refused(refusals []refusal) bool {
	return slices.ContainsFunc(refusals, func(r refusal) bool { return r.applies })
}
