package transfer

import (
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A sendQueue is a queue pair that posts the requests of links: of one on RC, and of several on SRD.
// Each link has a fixed part of its depth, so that a silent peer cannot take the others' room.
type sendQueue struct {
	adapter    *adapter
	qp         *uverbs.QP
	attachment *reactor.Attachment
	linkDepth  int
	// links is indexed by the upper half of a request's ID.
	links  []atomic.Pointer[link]
	users  int // guarded by the adapter's mu
	broken atomic.Bool
	close  func() error // when it returns, the device has let go of every request
}

const (
	linkDepth        = 256
	linksPerSRDQueue = 16
)

// join gives l a seat on a queue pair, which is an index into its links and a fixed part of its depth.
func (a *adapter) join(l *link) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := slices.IndexFunc(a.senders, func(q *sendQueue) bool { return q.users < len(q.links) && !q.broken.Load() })
	if i < 0 {
		q, err := a.newSendQueue(l.way.Source)
		if err != nil {
			return err
		}
		i, a.senders = len(a.senders), append(a.senders, q)
	}
	q := a.senders[i]
	for q.links[l.seat].Load() != nil {
		l.seat++
	}
	l.queue = q
	q.users++
	q.links[l.seat].Store(l)
	return nil
}

// leave frees the seat of l. The device must be done with the link's requests.
func (a *adapter) leave(l *link) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	q := l.queue
	q.links[l.seat].Store(nil)
	q.users--
	if q.users > 0 {
		return nil
	}
	a.senders = slices.DeleteFunc(a.senders, func(other *sendQueue) bool { return other == q })
	return q.close()
}

func (a *adapter) newSendQueue(source uverbs.GID) (*sendQueue, error) {
	seats := 1
	if a.port.transport == uverbs.SRD {
		seats = linksPerSRDQueue
	}
	q := &sendQueue{adapter: a, links: make([]atomic.Pointer[link], seats), linkDepth: min(linkDepth, a.attr.MaxDepth/seats)}
	var err error
	q.attachment, err = a.poller.Reserve(seats*q.linkDepth + 1)
	if err != nil {
		return nil, err
	}
	q.qp, err = a.newQP(q.attachment.CQ(), seats*q.linkDepth, source)
	if err != nil {
		q.attachment.Detach(nil)
		return nil, err
	}
	q.close = sync.OnceValue(func() error {
		defer q.attachment.Detach(nil)
		return q.qp.Close()
	})
	if a.port.transport == uverbs.SRD {
		err = q.qp.Activate()
	} else {
		// Only a target serves the peer, since only a target is closed to stop its late writes.
		err = q.qp.Init(uverbs.InitAttr{Deny: uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic, PKey: a.port.engine.config.QP.Path.PKey})
	}
	if err == nil {
		err = q.attachment.Attach(q.qp.Number(), q)
	}
	if err != nil {
		return nil, errors.Join(err, q.close())
	}
	return q, nil
}

func (a *adapter) newQP(cq *uverbs.CQ, depth int, source uverbs.GID) (*uverbs.QP, error) {
	return a.pd.NewQP(uverbs.QPConfig{
		Transport: a.port.transport, SendCQ: cq, SendDepth: depth, RecvDepth: 1, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInline: -1,
		Port: a.port.number, Source: source,
	})
}

// Complete hands each run of completions to its link.
func (q *sendQueue) Complete(completions []work.Completion) {
	for len(completions) > 0 {
		seat, end := completions[0].ID>>32, 1
		for end < len(completions) && completions[end].ID>>32 == seat {
			end++
		}
		if l := q.links[seat].Load(); l != nil && l.complete(completions[:end]) {
			if cause := q.qp.Err(); cause != nil {
				q.breakDown(cause)
			}
		}
		completions = completions[end:]
	}
}

// Fail is called when the CQ has failed, and makes the port open its device again.
func (q *sendQueue) Fail(cause error) {
	q.adapter.lose(cause)
	q.breakDown(cause)
}

// Tick has nothing to do.
func (*sendQueue) Tick() int { return math.MaxInt32 }

// breakDown fails the links, which then close the queue pair instead of waiting for their completions.
func (q *sendQueue) breakDown(cause error) {
	wasBroken := q.broken.Swap(true)
	if wasBroken {
		return
	}
	for i := range q.links {
		if l := q.links[i].Load(); l != nil {
			l.peer.mu.Lock()
			l.fail(cause)
			l.quiet.Broadcast()
			l.peer.mu.Unlock()
		}
	}
}
