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

// ErrLeft is the cause in a MemberError for a member that closed its group or was removed.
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
	// expulsionTime is that bound for a member that has failed, and most likely takes nothing.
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

	partial  []byte // the frames so far of the mail that is arriving
	mail     mailboxes
	unread   int    // messages in mail
	pings    uint64 // the number of the last ping sent
	answered uint64 // and of the last one answered

	// These count the frames for this member: all that were queued, those up to the last mail, those that it
	// needs to finish the collective calls which have returned here, and those that its device has acknowledged.
	queued, mailed, promised uint64
	acknowledged             atomic.Uint64
	left                     bool // whether the member has said that it leaves; also set after Close
}

// newPeer adds a member that is not yet admitted. mu is held.
func (m *Mesh) newPeer(rank int, addr string) *peer {
	p := &peer{mesh: m, rank: rank, addr: addr, lanes: make([]*session.Conn, m.lanes)}
	m.peers[rank] = p
	return p
}

func (p *peer) connected() bool { return !slices.Contains(p.lanes, nil) }

// send queues a message, in as many frames as it takes. It never waits. If the
// member has failed or left, or the mesh is closed, it drops the message. mu is held.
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
	_ = p.lanes[0].Queue().Submit(&work.Send{Inline: f.appendTo(space[:0])}, p, 0, 0) // an error ends the lane, and Ended then gets it
}

// Complete is called by the engine when a frame has been acknowledged, or has failed.
func (p *peer) Complete(_ uint64, err error) {
	if err == nil {
		p.acknowledged.Add(1)
	}
}

// loss is for a member whose lanes have ended. It returns an error if the member has not acknowledged
// the frames that it needs to finish a collective call which has succeeded here. mu is held.
func (p *peer) loss() error {
	if p.acknowledged.Load() >= p.promised || p.left || p == p.mesh.self {
		return nil
	}
	return &MemberError{Rank: p.rank, Err: fmt.Errorf("it has not acknowledged this member's part in the last collective call: %w", p.lanes[0].Err())}
}

// Message is called by the engine with each control message from the member.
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

// take handles a frame. For a notice it returns the subscriber instead, to be called without the lock. mu is held.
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

// Ended is called by the engine when a lane ends. A member that leaves on purpose
// causes a call with io.EOF before any of its lanes closes. Any other error means that it has failed.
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

// fail records that a member has failed, reports that to the other members, and closes the member's lanes. mu is held.
func (m *Mesh) fail(p *peer, cause error) {
	if p.err != nil || m.closed {
		return
	}
	// If a canceled call or a lost device has ended the lane, this member is at fault, and not the peer.
	if p != m.self && (errors.Is(cause, session.ErrInterrupted) || errors.Is(cause, uverbs.ErrDeviceLost)) {
		m.fail(m.self, cause)
	}
	// The failed member gets the report too. If it is alive, it then does not blame the others when its lanes close.
	if m.self.err == nil && p.incarnation != 0 {
		m.report(p)
	}
	p.err = &MemberError{Rank: p.rank, Err: cause}
	if p.admitted || m.roster != 0 {
		m.failed = append(m.failed, p)
		m.counters.failedMembers.Add(1)
	}
	m.announce()
	m.workers.Go(func() { m.disconnect(p) })
}

func (m *Mesh) report(failed *peer) {
	for _, p := range m.peers {
		if p != m.self {
			p.send(frameFailure, Channel(failed.incarnation), appendRank(nil, failed.rank))
		}
	}
}

// takeReport handles a report that the member of a rank has failed. Incarnation 0 means that the member never joined.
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

// disconnect delivers the frames that are queued for a member, tells it that this one leaves, and closes the lanes.
func (m *Mesh) disconnect(p *peer) {
	m.mu.Lock()
	patience := partingTime
	if p.failed() {
		patience = expulsionTime
	}
	ctx, cancel := context.WithTimeout(background, patience)
	defer cancel()
	lanes := slices.Clone(p.lanes)
	m.mu.Unlock()

	// Shutdown's error needs no handling: either the member has failed, or it will take this one for failed.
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
