package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// greet returns this member's greeting. mu is held.
func (m *Mesh) greet(to, lane int) greeting {
	return greeting{from: m.rank, to: to, lane: lane, lanes: m.lanes, incarnation: m.self.incarnation, roster: m.roster}
}

// dial connects the lanes to a member, and keeps trying while that member is not there yet.
func (m *Mesh) dial(ctx context.Context, p *peer) {
	for lane, pause := 0, firstPause; lane < m.lanes && ctx.Err() == nil; {
		err := m.dialLane(ctx, p, lane)
		if err == nil {
			lane++
			continue
		}
		m.mu.Lock()
		if ctx.Err() != nil {
			p.obstacle = cmp.Or(p.obstacle, err) // an earlier attempt that ctx did not cut short says more
		} else {
			p.obstacle = err
			if isFinal(err) && p.err == nil {
				m.counters.failedHandshakes.Add(err)
				m.fail(p, err)
			}
		}
		m.mu.Unlock()
		if ctx.Err() != nil {
			return
		}
		pause = backOff(ctx, pause)
	}
}

// backOff waits between two attempts, and returns how long to wait the next time.
func backOff(ctx context.Context, pause time.Duration) time.Duration {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
	return min(2*pause, longestPause)
}

// isFinal reports whether a dial has failed for a reason that waiting for the member cannot cure.
func isFinal(err error) bool {
	return slices.ContainsFunc([]error{uverbs.ErrInvalid, uverbs.ErrMemlock, uverbs.ErrDeviceLost, session.ErrProtocol},
		func(final error) bool { return errors.Is(err, final) })
}

func (m *Mesh) dialLane(ctx context.Context, p *peer, lane int) error {
	ctx, cancel := context.WithTimeout(ctx, dialTime)
	defer cancel()
	config := m.conn
	config.Poller = pollerOf(lane)
	m.mu.Lock()
	config.UserData = m.greet(p.rank, lane).bytes()
	first := p.lanes[0]
	m.mu.Unlock()
	if first != nil && first.MetOverTCP() { // the pair of ports is known, and need not be sought again
		var err error
		config, err = first.SamePath(config)
		if err != nil {
			return err
		}
		config.Meeting = session.MeetAlways
	}
	conn, err := session.Dial(ctx, p.addr, config)
	if err != nil {
		return err
	}
	theirs, err := parseGreeting(conn.PeerData())
	if err == nil && theirs.from != p.rank {
		err = fault.Invalid("the member at %q has rank %d; give all members the same list", p.addr, theirs.from)
	}
	if err != nil {
		return errors.Join(err, conn.Close())
	}
	theirs.lane = lane
	return m.install(conn, theirs)
}

// answer is the listener's Accept hook. It rejects a dialer that should try again later. Every other dialer
// gets this member's greeting, from which it can tell whether the two agree on version, ranks and lanes.
func (m *Mesh) answer(_ context.Context, conn *session.Conn) ([]byte, error) {
	theirs, err := parseGreeting(conn.PeerData())
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		m.stranger = fmt.Errorf("a dialer at %v was turned away: %w", conn.RemoteAddr().Addr(), err)
	} else if theirs.to == m.rank {
		if _, err := m.vacancy(theirs); err != nil {
			return nil, err
		}
	}
	return m.greet(theirs.from, 0).bytes(), nil
}

func (m *Mesh) accept() {
	for {
		conn, err := m.listener.Accept(background)
		if err != nil {
			m.mu.Lock()
			m.listenErr = err
			m.changed.Broadcast()
			m.mu.Unlock()
			return
		}
		// A dialer that disagrees has this member's greeting, and reports the disagreement itself.
		if theirs, err := parseGreeting(conn.PeerData()); err != nil || theirs.to != m.rank {
			_ = conn.Close()
		} else {
			_ = m.install(conn, theirs)
		}
	}
}

// vacancy returns the peer that sent a greeting, or an error unless that peer still lacks the greeting's lane. mu is held.
func (m *Mesh) vacancy(theirs greeting) (*peer, error) {
	switch p := m.peers[theirs.from]; {
	case m.closed:
		return nil, errClosed
	case m.ofJob && theirs.roster != m.roster && theirs.roster != 0:
		return nil, fmt.Errorf("member %d belongs to another job", m.rank)
	case p == nil:
		return nil, fmt.Errorf("member %d does not expect rank %d: it must list that rank, or call Add", m.rank, theirs.from)
	case p.err != nil, p.incarnation != 0 && p.incarnation != theirs.incarnation, theirs.lane < m.lanes && p.lanes[theirs.lane] != nil:
		return nil, fmt.Errorf("member %d knows another member of rank %d: it must Remove that one first", m.rank, theirs.from)
	default:
		return p, nil
	}
}

func (m *Mesh) disagreement(theirs greeting) error {
	if theirs.lanes != m.lanes {
		return differentLanes(theirs.lanes, m.lanes)
	}
	if theirs.roster != 0 && m.roster != 0 && theirs.roster != m.roster {
		return fault.Invalid("it lists other ranks than this member does; give all members the same list")
	}
	return nil
}

func differentLanes(theirs, own int) error {
	return fault.Invalid("it has %d lanes and this member %d; give all members the same Lanes", theirs, own)
}

// LaneUp is the message that is logged for each new lane to another member.
const LaneUp = "group lane connected"

// install makes a new connection a lane of its peer. If the peer is unexpected or disagrees, it closes the connection.
func (m *Mesh) install(conn *session.Conn, theirs greeting) error {
	m.mu.Lock()
	p, err := m.vacancy(theirs)
	if err == nil {
		err = m.disagreement(theirs)
		if err != nil {
			m.counters.failedHandshakes.Add(err)
			m.fail(p, err)
		} else {
			p.incarnation, p.lanes[theirs.lane] = theirs.incarnation, conn
			m.countConn(conn)
			// The member has missed the failures that were reported so far. A job's members hear of them at their meeting.
			if m.roster != 0 && !m.ofJob && len(m.failed) > 0 && theirs.lane == 0 {
				p.send(frameFailure, Channel(m.failed[0].incarnation), appendRank(nil, m.failed[0].rank))
			}
			m.changed.Broadcast()
		}
	}
	m.mu.Unlock()
	if err != nil {
		return errors.Join(err, conn.Close())
	}
	conn.Handle(p)
	if log := m.conn.Logger; log != nil {
		log.Debug(LaneUp, slog.Int("member", p.rank), slog.Int("lane", theirs.lane))
	}
	return nil
}
