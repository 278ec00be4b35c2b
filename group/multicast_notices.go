package group

import (
	"errors"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
)

var abortReasons = map[uint64]error{
	reasonFailed: errors.New("its part in the multicast failed or was cancelled; see its error"),
	reasonClosed: fault.Explain(ErrPeerClosed, "it has closed the multicast"),
	reasonLeft:   ErrLeft,
}

func (m *Multicast) notifyAll(n notice) {
	b := n.bytes()
	for position := range m.peers {
		if position != m.position {
			m.team.Notify(m.peers[position].rank, b)
		}
	}
}

func (m *Multicast) takeNotice(rank int, b []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	n, err := parseNotice(b)
	if err == nil && !m.apply(m.positions[rank], n) {
		err = mesh.Violation("notice %d of a multicast, with %d and %d, is out of turn or out of range", n.kind, n.first, n.second)
	}
	if err != nil {
		m.fail(&MemberError{Rank: rank, Err: err})
	}
	m.changed.Broadcast()
}

// apply acts on a notice, and reports whether a correct member could have sent it. mu is held, here and below.
func (m *Multicast) apply(position int, n notice) bool {
	switch peer := &m.peers[position]; n.kind {
	case noticeMessage:
		if position != 0 || m.announced || n.first != m.finished || n.second > uint64(m.config.MaxMessage) {
			return false
		}
		m.announced, m.size = true, int(n.second)
	case noticeCredit:
		if n.first > uint64(recvWindow-peer.credits) {
			return false
		}
		peer.credits += int(n.first)
	case noticeDone:
		if m.position != 0 || !m.announced || n.first != m.finished || peer.finished != m.finished {
			return false
		}
		peer.finished++
		m.lagging--
	case noticeClosed:
		// Refuse a count that is too high, or a call would wait for ever for a member that has closed.
		if peer.closed || m.position == 0 && n.first != peer.finished || position == 0 && n.first > m.finished || n.first > m.finished+1 {
			return false
		}
		peer.closed, peer.finished = true, n.first
		if m.quitter == nil || peer.finished < m.quitter.finished {
			m.quitter = peer
		}
		m.hangUp(peer)
	case noticeAborted:
		if _, isMember := m.positions[int(n.first)]; abortReasons[n.second] == nil || n.first > mesh.MaxRank || !isMember {
			return false
		}
		peer.aborted = true
		m.fail(&MemberError{Rank: int(n.first), Err: abortReasons[n.second]})
	}
	return true
}

// fail records why the multicast has ended. If a member has failed, that is taken for the cause of any other error.
func (m *Multicast) fail(cause error) {
	if m.err != nil {
		return
	}
	m.err = m.team.Err()
	if m.err == nil {
		m.err = cause
	}
	if m.stopConnecting != nil {
		m.stopConnecting()
	}
	m.changed.Broadcast()
}

func (m *Multicast) membersChanged() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.team.Err(); err != nil {
		m.fail(err)
	}
	for i := range m.peers {
		if err := m.team.Gone(m.peers[i].rank); err != nil && !m.peers[i].closed {
			m.fail(err)
		}
	}
}

// abort ends the multicast for all members, waits until the device has given back every buffer, and returns the error to report.
func (m *Multicast) abort(cause error) error {
	m.fail(cause)
	if m.aborted {
		return m.err
	}
	m.aborted = true
	n := notice{noticeAborted, uint64(m.group.Rank()), reasonFailed}
	if other, is := errors.AsType[*MemberError](m.err); is {
		n.first = uint64(other.Rank)
	}
	if errors.Is(m.err, ErrPeerClosed) {
		n.second = reasonClosed
	} else if errors.Is(m.err, ErrLeft) {
		n.second = reasonLeft
	}
	if !m.closed {
		m.notifyAll(n)
	}

	conns := m.conns()
	for _, conn := range conns {
		conn.Fail(m.err)
	}
	m.mu.Unlock()
	for _, conn := range conns {
		<-conn.Done()
	}
	m.mu.Lock()
	return m.err
}
