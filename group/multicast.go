package group

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Multicast delivers the messages of one member, the root, to other members, whole and in order. It cuts a message into
// blocks, which the receivers relay to each other from inside Recv. A message therefore moves only while they all call Recv.
//
// A message that lies in a region of the group's PD moves without a copy. Any other is copied through at most 12
// registered blocks. When a call returns, the device has finished with its slice. A message that fails or is canceled
// halfway ends the multicast for all its members, although some may have received it. The group carries on.
type Multicast struct {
	group    *Group
	config   MulticastConfig
	team     *mesh.Team
	schedule schedule
	position int // of this member in config.Members
	closing  func() error

	// turn is a lock that a context can give up on. The running call holds it, and it guards the fields down to mu.
	turn    chan struct{}
	copies  blockCopies
	plan    plan
	planned int // the number of blocks for which plan was made

	// mu guards the fields below. The engine's completers take it.
	mu        sync.Mutex
	changed   reactor.Cond
	peers     []castPeer // by position
	positions map[int]int
	finished  uint64 // how many messages this member has finished
	announced bool   // whether the root has begun the next message
	size      int    // of that message
	lagging   int    // at the root, how many receivers have not confirmed that message
	results   fifo.Queue[blockResult]
	quitter   *castPeer // of the members that have closed, the one that finished the fewest messages
	closed    bool
	aborted   bool
	err       error
	// stopConnecting ends NewMulticast when another member has given up.
	stopConnecting context.CancelFunc
}

// A castPeer is what a member of a multicast knows of another.
type castPeer struct {
	rank     int
	conn     *session.Conn // nil unless the two members exchange blocks
	connErr  error
	credits  int    // receives that it has posted for this member's blocks
	finished uint64 // how many messages it has said that it has finished
	closed   bool
	aborted  bool
}

var errMulticastClosed = fault.Explain(uverbs.ErrClosed, "the multicast is closed")

// NewMulticast sets up a multicast, and every member of it must make the call. If ctx ends while some have not called yet,
// repeating the call resumes it. If ctx ends after the members have begun to connect, the multicast fails for all.
func (g *Group) NewMulticast(ctx context.Context, config MulticastConfig) (*Multicast, error) {
	m, err := g.newMulticast(ctx, config)
	return m, g.callError(err, "create a multicast")
}

func (g *Group) newMulticast(ctx context.Context, config MulticastConfig) (*Multicast, error) {
	config, err := config.withDefaults(g)
	if err != nil {
		return nil, err
	}
	founders, err := g.mesh.Team("multicast "+config.Name, config.Members)
	if err != nil {
		return nil, err
	}
	team, err := agree(ctx, founders, config.terms())
	if err != nil {
		return nil, err
	}
	m := g.multicastOf(team, config)
	err = m.connect(ctx)
	if err == nil {
		err = g.adopt(m)
	}
	if err != nil {
		m.mu.Lock()
		ended := m.abort(err)
		m.mu.Unlock()
		// A peer may have echoed this member's own failure back, without its cause. In that case err says more.
		if blamed, is := errors.AsType[*MemberError](ended); !is || blamed.Rank != g.Rank() {
			err = ended
		}
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (g *Group) multicastOf(team *mesh.Team, config MulticastConfig) *Multicast {
	m := &Multicast{
		group: g, config: config, team: team, schedule: schedule{config.Algorithm, len(config.Members)},
		turn: make(chan struct{}, 1), peers: make([]castPeer, len(config.Members)), positions: map[int]int{},
	}
	m.copies.init(g.PD(), config.BlockSize)
	for position, rank := range config.Members {
		m.peers[position].rank, m.positions[rank] = rank, position
	}
	m.position, m.closing = m.positions[g.Rank()], sync.OnceValue(m.close)
	team.Subscribe(m.takeNotice)
	return m
}

// agree returns the team of a new multicast, or an error unless all its members have the same settings.
func agree(ctx context.Context, founders *mesh.Team, terms []byte) (*mesh.Team, error) {
	team, all, err := founders.Found(ctx, terms)
	if i := slices.IndexFunc(all, func(theirs []byte) bool { return !bytes.Equal(theirs, terms) }); i >= 0 {
		team.Release()
		return nil, &MemberError{Rank: team.Ranks()[i], Err: fault.Invalid("its MulticastConfig differs; give all the same, with Members in the same order")}
	}
	return team, err
}

// connect makes the links. Every member takes its peers in ascending order, so no cycle of members waits for each other.
func (m *Multicast) connect(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m.mu.Lock()
	ended := m.err
	m.stopConnecting = cancel
	m.mu.Unlock()
	if ended != nil {
		return ended
	}
	for _, position := range slices.Sorted(slices.Values(m.schedule.peers(m.position))) {
		peer := &m.peers[position]
		err := m.team.Pair(ctx, peer.rank, sendWindow+engineReserve, recvWindow, func(conn *session.Conn, _ *mesh.Team) error {
			peer.conn = conn
			conn.AgreeOnSizes()
			conn.Handle(endHandler(func(err error) {
				m.mu.Lock()
				defer m.mu.Unlock()
				peer.connErr = err
				m.changed.Broadcast()
			}))
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Root returns the rank of the member that sends.
func (m *Multicast) Root() int { return m.config.Members[0] }

// Send sends a message, and returns once every member has all of it. Only the root may call it.
func (m *Multicast) Send(ctx context.Context, message []byte) error {
	return m.group.callError(m.inTurn(ctx, true, func() error {
		if len(message) > m.config.MaxMessage {
			return fault.Invalid("MaxMessage is %d; split the message, or raise that for all members", m.config.MaxMessage)
		}
		if err := m.obstacle(); err != nil {
			return m.abort(err)
		}
		m.announced, m.lagging = true, len(m.peers)-1
		m.notifyAll(notice{noticeMessage, m.finished, uint64(len(message))})
		return m.relay(ctx, message)
	}), "multicast %d bytes", len(message))
}

// NextSize waits for the root's next Send, and returns the size of the message that Recv will get. After the
// root has closed the multicast, it returns io.EOF. If ctx ends first, the multicast carries on.
func (m *Multicast) NextSize(ctx context.Context) (size int, err error) {
	err = m.inTurn(ctx, false, func() (err error) {
		size, err = m.awaitMessage(ctx)
		return err
	})
	return size, m.recvError(err)
}

// Recv waits as NextSize does, and then receives the message into the start of buf, or into new memory if buf is nil.
// If buf is too short, the error matches io.ErrShortBuffer, and the next call can still receive the message.
func (m *Multicast) Recv(ctx context.Context, buf []byte) (message []byte, err error) {
	err = m.inTurn(ctx, false, func() error {
		size, err := m.awaitMessage(ctx)
		switch {
		case err != nil:
			return err
		case buf == nil:
			m.mu.Unlock()
			buf = make([]byte, size)
			m.mu.Lock()
		case len(buf) < size:
			return fault.Explain(io.ErrShortBuffer, "the message has %d bytes and the buffer only %d; receive it into a larger one", size, len(buf))
		}
		message = buf[:size]
		return m.relay(ctx, message)
	})
	if err != nil {
		return nil, m.recvError(err)
	}
	return message, nil
}

func (m *Multicast) recvError(err error) error {
	if errors.Is(err, io.EOF) {
		return io.EOF
	}
	return m.group.callError(err, "receive a multicast")
}

// inTurn runs one call at a time, with mu held.
func (m *Multicast) inTurn(ctx context.Context, sends bool, run func() error) error {
	if isRoot := m.position == 0; sends != isRoot {
		return fault.Invalid("the root, member %d, only sends, and the others only receive; this is member %d", m.Root(), m.group.Rank())
	}
	select {
	case m.turn <- struct{}{}:
		defer func() { <-m.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return errMulticastClosed
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return run()
}

func (m *Multicast) awaitMessage(ctx context.Context) (size int, err error) {
	for root := &m.peers[0]; ; {
		switch {
		case !m.announced && !m.closed && root.closed && root.finished == m.finished && !root.aborted:
			return 0, io.EOF
		// A receiver that has closed is no error by itself: it may only have heard of the root's Close before this member.
		case m.err != nil || m.closed || m.announced || root.closed:
			if err := m.obstacle(); err != nil {
				return 0, m.abort(err)
			}
			return m.size, nil
		}
		if err := m.changed.Wait(ctx, m.group.mesh.Set(), &m.mu); err != nil {
			return 0, err
		}
	}
}

// Close ends this member's part in the multicast. The other members can finish the messages that this one has finished.
// After those, they get io.EOF if this member is the root, and otherwise a *MemberError with ErrPeerClosed.
func (m *Multicast) Close() error { return m.closing() }

func (m *Multicast) close() error {
	m.mu.Lock()
	m.closed = true
	m.notifyAll(notice{kind: noticeClosed, first: m.finished})
	for i := range m.peers {
		m.hangUp(&m.peers[i])
	}
	m.changed.Broadcast()
	m.mu.Unlock()

	m.turn <- struct{}{}
	defer func() { <-m.turn }()
	err := atOnce(m.conns(), m.group.mesh.CloseConn)
	m.team.Release()
	err = errors.Join(err, m.copies.close())
	m.group.disown(m)
	return err
}

// hangUp ends a link at once when both its members have closed, so that Close need not wait for a goodbye. mu is held.
func (m *Multicast) hangUp(peer *castPeer) {
	if m.closed && peer.closed && peer.conn != nil {
		peer.conn.Fail(errMulticastClosed)
	}
}

func (m *Multicast) conns() (conns []*session.Conn) {
	for i := range m.peers {
		if conn := m.peers[i].conn; conn != nil {
			conns = append(conns, conn)
		}
	}
	return conns
}

// obstacle returns why the next message, or the one under way, cannot be finished. mu is held.
func (m *Multicast) obstacle() error {
	switch {
	case m.closed:
		return cmp.Or(m.err, errMulticastClosed)
	case m.err == nil && m.quitter != nil && m.quitter.finished <= m.finished:
		return &MemberError{Rank: m.quitter.rank, Err: abortReasons[reasonClosed]}
	}
	return m.err
}
