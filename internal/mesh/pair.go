package mesh

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A pairing identifies the conversation in which two members make a connection. They make one at a time on each channel.
type pairing struct {
	rank    int
	channel Channel
}

// Each message of a pairing starts with a kind and the sender's number for its attempt.
const (
	pairOffer   = 1 // the sender's endpoint follows; without one, the offer is withdrawn
	pairReady   = 2 // the other side's number follows
	pairRefused = 3 // the other side's number follows

	pairHeaderSize = 9
)

type pairMessage struct {
	kind             byte
	attempt, partner uint64
	endpoint         uverbs.Endpoint
	withdrawn        bool
}

func pairHeader(kind byte, attempt uint64) []byte {
	return binary.BigEndian.AppendUint64([]byte{kind}, attempt)
}

func pairAnswer(kind byte, attempt, partner uint64) []byte {
	return binary.BigEndian.AppendUint64(pairHeader(kind, attempt), partner)
}

func parsePairMessage(b []byte) (pairMessage, error) {
	if len(b) >= pairHeaderSize {
		message, body := pairMessage{kind: b[0], attempt: binary.BigEndian.Uint64(b[1:])}, b[pairHeaderSize:]
		switch {
		case message.kind == pairOffer && len(body) == 0:
			message.withdrawn = true
			return message, nil
		case message.kind == pairOffer && message.endpoint.UnmarshalBinary(body) == nil:
			return message, nil
		case (message.kind == pairReady || message.kind == pairRefused) && len(body) == 8:
			message.partner = binary.BigEndian.Uint64(body)
			return message, nil
		}
	}
	return pairMessage{}, Violation("%d bytes are no message about a link", len(b))
}

var errPairAbandoned = errors.New("it gave up on the link while the two were connecting; see its error")

// Pair makes a connection with DirectRecv to a member, which calls Pair too. prepare runs once the connection is up, and
// before the other member's call can return. It gets the connection, and a team for notices about it. Close the
// connection with Mesh.CloseConn. After an error, Pair has closed it.
func (t *Team) Pair(ctx context.Context, rank, sendDepth, recvDepth int, prepare func(*session.Conn, *Team) error) error {
	leave, err := t.enterPairing(ctx, rank)
	if err != nil {
		return err
	}
	defer leave()
	conn, err := t.prepareConn(rank, sendDepth, recvDepth)
	if err != nil {
		return err
	}
	t.mesh.countConn(conn)
	if err := t.pair(ctx, rank, conn, prepare); err != nil {
		return errors.Join(err, t.mesh.CloseConn(conn))
	}
	return nil
}

func (t *Team) enterPairing(ctx context.Context, rank int) (leave func(), err error) {
	m, key := t.mesh, pairing{rank, t.channel}
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.pairing[key] {
		if err := m.changed.Wait(ctx, m.set, &m.mu); err != nil {
			return nil, err
		}
	}
	m.pairing[key] = true
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.pairing, key)
		// Keep only unread offers, which a later call can use. Other mail would stay for ever.
		t.peer(rank).dropMail(t.channel, func(b []byte) bool { return len(b) <= pairHeaderSize || b[0] != pairOffer })
		m.changed.Broadcast()
	}, nil
}

// prepareConn creates a queue pair that takes the path of the lanes to a member.
func (t *Team) prepareConn(rank, sendDepth, recvDepth int) (*session.Conn, error) {
	config, err := t.Lane(rank, 0).SamePath(session.Config{
		Foreign: true, DirectRecv: true, Domain: t.mesh.domain, QP: t.mesh.conn.QP, Logger: t.mesh.conn.Logger,
		SendDepth: sendDepth, RecvDepth: recvDepth, MaxSendSGE: 1, Poller: pollerOf(0),
	})
	if err != nil {
		return nil, t.Blame(rank, err)
	}
	return session.Prepare(config)
}

func (t *Team) pair(ctx context.Context, rank int, conn *session.Conn, prepare func(*session.Conn, *Team) error) (err error) {
	attempt := rand.Uint64()
	offer, err := conn.Endpoint().AppendBinary(pairHeader(pairOffer, attempt))
	if err != nil {
		return err
	}
	t.Send(rank, offer)
	defer func() {
		if err != nil {
			t.send(rank, frameWithdraw, pairHeader(pairOffer, attempt))
		}
	}()
	theirs, err := t.awaitOffer(ctx, rank, attempt)
	if err != nil {
		return err
	}
	err = conn.Connect(theirs.endpoint, uverbs.ConnectConfig{})
	if err == nil {
		err = prepare(conn, t.Sub("pair", min(attempt, theirs.attempt), max(attempt, theirs.attempt)))
	}
	if err == nil {
		t.send(rank, frameAnswer, pairAnswer(pairReady, attempt, theirs.attempt))
		err = t.awaitReady(ctx, rank, pairMessage{kind: pairReady, attempt: theirs.attempt, partner: attempt})
	}
	if err != nil {
		// The peer's offer has been taken, and the peer may never read ours before it is withdrawn, so refuse explicitly.
		t.send(rank, frameAnswer, pairAnswer(pairRefused, attempt, theirs.attempt))
	}
	return err
}

// awaitOffer waits for the peer's offer, and skips the mail that earlier, failed attempts have left.
func (t *Team) awaitOffer(ctx context.Context, rank int, attempt uint64) (pairMessage, error) {
	for {
		message, err := t.receivePairMessage(ctx, rank)
		if err != nil || message.kind == pairOffer && !message.withdrawn {
			return message, err
		}
		if message.kind == pairRefused && message.partner == attempt {
			return message, &MemberError{Rank: rank, Err: errPairAbandoned}
		}
	}
}

func (t *Team) awaitReady(ctx context.Context, rank int, want pairMessage) error {
	message, err := t.receivePairMessage(ctx, rank)
	if err == nil && message != want {
		return &MemberError{Rank: rank, Err: errPairAbandoned}
	}
	return err
}

func (t *Team) receivePairMessage(ctx context.Context, rank int) (pairMessage, error) {
	b, err := t.Receive(ctx, rank)
	if err != nil {
		return pairMessage{}, err
	}
	message, err := parsePairMessage(b)
	if err != nil {
		return message, t.Expel(rank, err)
	}
	return message, nil
}
