package mesh

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tally"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// ErrLeft is the cause in a MemberError for a member that went on purpose.
var ErrLeft = tally.NewError("member_left", "it has left the group")

// A MemberError says which member made a call fail.
type MemberError struct {
	_ struct{}

	Rank int
	Err  error
}

func (e *MemberError) Error() string { return fmt.Sprintf("member %d: %v", e.Rank, e.Err) }

// Unwrap returns Err.
func (e *MemberError) Unwrap() error { return e.Err }

const (
	// partingTime bounds the wait for a member to take our last control messages.
	partingTime = 2 * time.Second
	// expulsionTime is the same for one that has failed, and most likely takes nothing.
	expulsionTime = 100 * time.Millisecond
)

// A peer is a member as this one sees it. The mesh's lock guards it.
type peer struct {
	mesh *Mesh
	rank int
	addr string
	// incarnation tells the member from an earlier or later one of the same rank. It is 0 until a lane is up.
	incarnation uint64
	lanes       []*session.Conn
	admitted    bool  // whether it has had all its lanes, and counts as a member
	obstacle    error // why the last attempt to connect failed
	err         error // a *MemberError, once it has failed, left or been removed

	partial  []byte
	mail     mailboxes
	unread   int
	pings    uint64
	answered uint64

	// These count frames. The member needs the promised ones to finish the collectives that this one has.
	queued, mailed, promised uint64 // mailed is what queued was after the last mail
	acknowledged             atomic.Uint64
	left                     bool // whether it has said that it leaves, even after this one has
}

func (m *Mesh) newPeer(rank int, addr string) *peer {
	p := &peer{mesh: m, rank: rank, addr: addr, lanes: make([]*session.Conn, m.lanes)}
	m.peers[rank] = p
	return p
}

func (p *peer) connected() bool { return !slices.Contains(p.lanes, nil) }

// send queues a message, in as many frames as it takes. It never waits, and drops
// what is for a member that has gone. mu is held.
func (p *peer) send(kind frameKind, channel Channel, payload []byte) {
	if p.err != nil || p.lanes[0] == nil || p.mesh.closed {
		return
	}
	for ; len(payload) > MaxNotice; payload = payload[MaxNotice:] {
		p.sendFrame(frame{framePart, channel, payload[:MaxNotice]})
	}
	p.sendFrame(frame{kind, channel, payload})
	if kind == frameMail {
		p.mailed = p.queued
	}
}

func (p *peer) sendFrame(f frame) {
	var space [session.MaxInline]byte
	p.queued++
	_ = p.lanes[0].Queue().Submit(&work.Send{Inline: f.appendTo(space[:0])}, p, 0, 0) // an error is the lane's, and comes to Ended
}

// Complete makes a peer the Completer of its frames.
func (p *peer) Complete(_ uint64, err error) {
	if err == nil {
		p.acknowledged.Add(1)
	}
}

// loss returns an error if the member, whose lanes have ended, may be unable to finish a collective that this one has. mu is held.
func (p *peer) loss() error {
	if p.acknowledged.Load() >= p.promised || p.left || p == p.mesh.self {
		return nil
	}
	return &MemberError{Rank: p.rank, Err: fmt.Errorf("it has not acknowledged this member's part in the last collective call: %w", p.lanes[0].Err())}
}

// Message makes a peer the Handler of its lanes.
func (p *peer) Message(lane *session.Conn, message session.Message) {
	p.receive(message.Data)
	lane.Release(&message)
}

func (p *peer) receive(b []byte) {
	m := p.mesh
	f, err := parseFrame(b)
	var subscriber func(int, []byte)
	m.mu.Lock()
	if err != nil {
		m.fail(p, err)
	} else if p.err == nil {
		subscriber = p.take(f)
	}
	m.mu.Unlock()
	if subscriber != nil {
		subscriber(p.rank, f.payload)
	}
}

// take acts on a frame, or returns the subscriber that is to. mu is held.
func (p *peer) take(f frame) (subscriber func(int, []byte)) {
	m := p.mesh
	switch f.kind {
	case framePart, frameMail, frameWithdraw, frameAnswer:
		p.takePiece(f)
	case frameNotice:
		subscriber = m.subscribers[f.channel]
		if subscriber == nil && m.ownChannels[f.channel] {
			p.keep(f.channel.earlyNotices(), slices.Clone(f.payload))
		}
	case frameFailure:
		m.takeReport(p, f.rank(), uint64(f.channel))
	case framePing:
		if p.queued-p.acknowledged.Load() > maxUnread {
			m.fail(p, Violation("it pings, but does not take the answers"))
		}
		p.send(framePong, f.channel, nil)
	case framePong:
		p.answered = uint64(f.channel)
		m.changed.Broadcast()
	}
	return subscriber
}

// Ended gets io.EOF from a member that leaves, before any of its lanes closes.
func (p *peer) Ended(_ *session.Conn, err error) {
	m := p.mesh
	m.mu.Lock()
	defer m.mu.Unlock()
	p.left = p.left || errors.Is(err, io.EOF)
	if !errors.Is(err, io.EOF) {
		m.fail(p, err)
	} else if p.err == nil && !m.closed {
		p.err = &MemberError{Rank: p.rank, Err: ErrLeft}
		m.announce()
	}
}

// fail records a member's failure, passes it on, and cuts the member off. mu is held.
func (m *Mesh) fail(p *peer, cause error) {
	if p.err != nil || m.closed {
		return
	}
	// A lane that this member has ended is not the fault of the one at its other end.
	if p != m.self && (errors.Is(cause, session.ErrInterrupted) || errors.Is(cause, uverbs.ErrDeviceLost)) {
		m.fail(m.self, cause)
	}
	// The member is told too. If it is alive, it then blames nobody for the lanes that close.
	if m.self.err == nil && p.incarnation != 0 {
		m.report(p)
	}
	p.err = &MemberError{Rank: p.rank, Err: cause}
	if p.admitted || m.roster != 0 {
		m.failed = append(m.failed, p)
		m.counters.failedMembers.Add(1)
	}
	m.announce()
	m.workers.Go(func() { m.part(p) })
}

func (m *Mesh) report(failed *peer) {
	for _, p := range m.peers {
		if p != m.self {
			p.send(frameFailure, Channel(failed.incarnation), appendRank(nil, failed.rank))
		}
	}
}

// takeReport acts on another member's word that one has failed, or with incarnation 0 that it never came.
func (m *Mesh) takeReport(reporter *peer, rank int, incarnation uint64) {
	switch p := m.peers[rank]; {
	case p == nil || p.incarnation != incarnation && (p.incarnation != 0 || m.roster == 0):
	case incarnation == 0:
		m.fail(p, fmt.Errorf("it has not joined, and member %d gave up waiting; check that it runs at %q", reporter.rank, p.addr))
	case p == m.self:
		m.fail(p, fmt.Errorf("member %d takes this member for failed, so the others have cut it off", reporter.rank))
	default:
		p.incarnation = incarnation // so that the report goes on to those whom the reporter has not met
		m.fail(p, fmt.Errorf("it has failed, as member %d reports: its process or machine has died, or a link to it is cut", reporter.rank))
	}
}

// part delivers what is queued for a member, says that this one leaves, and closes the lanes.
func (m *Mesh) part(p *peer) {
	m.mu.Lock()
	patience := partingTime
	if p.failed() {
		patience = expulsionTime
	}
	ctx, cancel := context.WithTimeout(background, patience)
	defer cancel()
	lanes := slices.Clone(p.lanes)
	m.mu.Unlock()

	// A member that cannot be told has failed, or will take this one to have.
	if lanes[0] != nil {
		_ = lanes[0].Shutdown(ctx)
	}
	var closers sync.WaitGroup
	for _, lane := range lanes {
		if lane != nil {
			closers.Go(func() { _ = m.CloseConn(lane) })
		}
	}
	closers.Wait()
}

func (p *peer) failed() bool { return p.err != nil && !errors.Is(p.err, ErrLeft) }

// Violation returns the error for a member that sent what no correct one would.
func Violation(format string, args ...any) error {
	return fault.Explain(session.ErrProtocol, "it broke the group's protocol: "+format, args...)
}
