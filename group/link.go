package group

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
)

// LinkConfig configures a link. The zero value works.
type LinkConfig struct {
	_ struct{}

	// Name tells apart the links that two members make at the same time. Among calls with
	// the same name, each member's first call pairs with the other's first, and so on.
	Name string
	// Prepare, if set, runs before the other member's Connect can return, and so before that member can send.
	// It is the place to post receives. If it returns an error, both members' calls fail.
	Prepare func(*Link) error
	// Managed holds every send and write back until a task enables it.
	Managed bool
	// SendDepth is how many sends and writes may be pending, and RecvDepth how many
	// receives: 128 by default, and at most 8,000.
	SendDepth, RecvDepth int
}

const (
	defaultLinkDepth = 128
	maxLinkDepth     = 8000
	// engineReserve is the number of slots in a send queue that the engine keeps for its own requests.
	engineReserve = 2
)

// A Link is a queue pair between two members. Posting on it never waits. A post either returns an error, such as
// uverbs.ErrQueueFull, or leads to one call of the request's handler. Offsets, lengths and the remote range are checked
// before anything is posted. A request that fails ends the link at both members, but not the group or its other links.
type Link struct {
	group *Group
	rank  int
	conn  *session.Conn
	team  *mesh.Team
	done  chan struct{}
	// peerClosed is set if the other side has ended the link on purpose.
	peerClosed atomic.Bool

	// The group's lock guards these.
	sends, recvs Queue
	tasks        []*Task // the running tasks that have a step on the link
	closed       bool
	err          error
	lost         int  // sends and writes that have failed
	reported     bool // whether a handler, a task or a call has told the program of err
}

var (
	errLinkClosed     = fault.Explain(uverbs.ErrClosed, "the link is closed")
	errPeerClosedLink = fault.Explain(ErrPeerClosed, "it has closed the link")
	errPeerBrokeLink  = errors.New("a request failed at its end of the link; see its error")
)

// Connect makes a link to a member, which must call Connect too. If ctx ends first, the offer to connect is withdrawn,
// or else the other member's call fails too. A link to this member's own rank receives its own sends.
func (g *Group) Connect(ctx context.Context, rank int, config LinkConfig) (*Link, error) {
	l, err := g.connect(ctx, rank, config)
	return l, g.callError(err, "link to member %d", rank)
}

func (g *Group) connect(ctx context.Context, rank int, config LinkConfig) (*Link, error) {
	sendDepth, recvDepth := cmp.Or(config.SendDepth, defaultLinkDepth), cmp.Or(config.RecvDepth, defaultLinkDepth)
	if min(sendDepth, recvDepth) < 1 || max(sendDepth, recvDepth) > maxLinkDepth {
		field, value := "SendDepth", sendDepth
		if sendDepth >= 1 && sendDepth <= maxLinkDepth {
			field, value = "RecvDepth", recvDepth
		}
		return nil, fault.OutOfRange(field, value, maxLinkDepth, "SendDepth is %d and RecvDepth %d, but each must be between 1 and %d", sendDepth, recvDepth, maxLinkDepth)
	}
	team, err := g.mesh.Team("link "+config.Name, slices.Compact([]int{g.Rank(), rank}))
	if err != nil {
		return nil, err
	}
	l := &Link{group: g, rank: rank, done: make(chan struct{})}
	l.sends, l.recvs = Queue{link: l, depth: sendDepth, managed: config.Managed}, Queue{link: l, depth: recvDepth}
	err = team.Pair(ctx, rank, sendDepth+engineReserve, recvDepth, func(conn *session.Conn, notices *mesh.Team) error {
		l.conn, l.team = conn, notices
		notices.Subscribe(l.takeNotice)
		if err := g.adopt(l); err != nil {
			return err
		}
		conn.Handle(endHandler(l.connEnded))
		if config.Prepare == nil {
			return nil
		}
		if err := config.Prepare(l); err != nil {
			return err
		}
		return l.Err() // the peer may not be listening for notices yet
	})
	if err == nil {
		return l, nil
	}
	if l.conn != nil {
		return nil, errors.Join(err, l.Close())
	}
	if exceeded, is := errors.AsType[*uverbs.LimitError](err); is && exceeded.Field == "SendDepth" {
		most := int(exceeded.Limit) - engineReserve
		return nil, fault.Exceeded("SendDepth", sendDepth, most, "SendDepth is %d, but the device holds only %d requests of a link", sendDepth, most)
	}
	return nil, err
}

// An endHandler is the engine's Handler for a connection with DirectRecv. Such a connection reports only its end.
type endHandler func(error)

func (endHandler) Message(conn *session.Conn, message session.Message) { conn.Release(&message) }

func (h endHandler) Ended(_ *session.Conn, err error) { h(err) }

// Rank returns the rank of the member at the other end.
func (l *Link) Rank() int { return l.rank }

// SendQueue returns the queue of the link's sends and writes.
func (l *Link) SendQueue() *Queue { return &l.sends }

// RecvQueue returns the queue of the link's receives.
func (l *Link) RecvQueue() *Queue { return &l.recvs }

// PostSend posts a send.
func (l *Link) PostSend(send Send) error {
	l.group.mu.Lock()
	defer l.group.mu.Unlock()
	r, err := send.check(l.group)
	return l.sends.post("send", &r, err)
}

// PostRecv posts a receive.
func (l *Link) PostRecv(recv Recv) error {
	l.group.mu.Lock()
	defer l.group.mu.Unlock()
	r, err := recv.check(l.group)
	return l.recvs.post("receive", &r, err)
}

// PostWrite posts a write.
func (l *Link) PostWrite(write Write) error {
	l.group.mu.Lock()
	defer l.group.mu.Unlock()
	r, err := write.check(l.group)
	return l.sends.post("write", &r, err)
}

// Done returns a channel that is closed when the link has ended, and the memory of all its requests is free.
func (l *Link) Done() <-chan struct{} { return l.done }

// Err returns nil until Done is closed, and then why the link has ended.
func (l *Link) Err() error {
	l.group.mu.Lock()
	defer l.group.mu.Unlock()
	l.reported = l.err != nil
	return l.err
}

// Close ends the link at both members, and the requests that are still pending fail. Close returns an error if a
// send or write has failed and the program has not yet been told, by a handler, a task, a post or Err.
func (l *Link) Close() error {
	l.group.mu.Lock()
	l.closed = true
	l.group.mu.Unlock()
	err := l.group.mesh.CloseConn(l.conn)
	l.team.Notify(l.rank, []byte{linkClosed})
	l.finish(errLinkClosed)
	l.group.disown(l)
	return errors.Join(l.loss(), err)
}

func (l *Link) loss() error {
	l.group.mu.Lock()
	defer l.group.mu.Unlock()
	if l.lost == 0 || l.reported {
		return nil
	}
	return wrap(l.err, "%d of the sends and writes to member %d were not acknowledged, and may not have arrived", l.lost, l.rank)
}

func (l *Link) takeNotice(_ int, notice []byte) {
	l.peerClosed.CompareAndSwap(false, slices.Equal(notice, []byte{linkClosed}))
	cause := errPeerBrokeLink
	if l.peerClosed.Load() {
		cause = errPeerClosedLink
	}
	l.conn.Fail(&MemberError{Rank: l.rank, Err: cause})
}

func (l *Link) membersChanged() {
	if err := l.team.Gone(l.rank); err != nil {
		l.conn.Fail(err)
	}
}

// connEnded finds out why the connection has ended. The device reports much the same error whether the
// peer has died, closed the link or refused a request, so this asks the peer through the mesh.
func (l *Link) connEnded(cause error) {
	g := l.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if l.closed || g.closed {
		return
	}
	g.workers.Go(func() {
		l.team.Sound(l.rank)
		l.team.Notify(l.rank, []byte{linkBroken})
		if errors.Is(cause, uverbs.ErrClosed) {
			cause = &MemberError{Rank: l.rank, Err: errPeerBrokeLink} // the device has flushed the queues, and not said why
		}
		if l.peerClosed.Load() {
			cause = &MemberError{Rank: l.rank, Err: errPeerClosedLink}
		} else {
			cause = cmp.Or(l.team.Err(), l.team.Gone(l.rank), cause)
		}
		_ = g.mesh.CloseConn(l.conn) // the connection has ended, so this only frees it
		l.finish(cause)
	})
}

// finish fails the pending requests and the tasks that need the link. The device must have given back every buffer.
func (l *Link) finish(cause error) {
	g := l.group
	l.team.Release()
	g.mu.Lock()
	defer g.mu.Unlock()
	if l.err != nil {
		return
	}
	l.err = cause
	l.sends.flush()
	l.recvs.flush()
	for _, task := range slices.Clone(l.tasks) {
		task.linkEnded(l)
	}
	if l.lost == 0 || l.reported { // otherwise the link stays listed, so that Group.Close reports the loss
		delete(g.parts, l)
	}
	close(l.done)
}
